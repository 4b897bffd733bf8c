"""Classes found by name: table kinds, operations, optimizers, initializers."""

import functools
import operator
from collections.abc import Callable, Mapping
from typing import Any, Generic, TypeVar

from pydantic import BeforeValidator

from .model import Model
from .refusals import quoted

M = TypeVar("M", bound=Model)
C = TypeVar("C", bound=type)


class Registry(Generic[M]):
    """Models that are told apart by one field, whose default is the model's name."""

    def __init__(
        self,
        noun: str,
        tag: str = "type",
        aliases: Mapping[str, str] | None = None,
        from_text: Callable[[str], dict[str, Any]] | None = None,
    ) -> None:
        self.noun = noun
        self.tag = tag
        self.classes: dict[str, type[M]] = {}
        self._aliases = aliases or {}
        self._from_text = from_text

    def register(self, cls: C) -> C:
        name = cls.model_fields[self.tag].default  # type: ignore[attr-defined]
        if name in self.classes:
            raise ValueError(f"two {self.noun}s are named {name!r}")
        self.classes[name] = cls
        return cls

    def canonical(self, name: object) -> object:
        return self._aliases.get(name, name) if isinstance(name, str) else name

    def choose(self, fields: object) -> M:
        """Validate `fields` with the class they name."""
        if isinstance(fields, str) and self._from_text:
            fields = self._from_text(fields)
        if not isinstance(fields, dict):
            raise ValueError(f'give an object such as {{"{self.tag}": "{min(self.classes)}"}}')
        name = self.canonical(fields.get(self.tag))
        if not isinstance(name, str) or name not in self.classes:
            fault = f"unknown {self.noun} {quoted(name)}" if name else f"`{self.tag}` is missing"
            raise ValueError(f"{fault}; the known ones are {', '.join(sorted(self.classes))}")
        return self.classes[name].model_validate(fields | {self.tag: name})

    def validator(self) -> BeforeValidator:
        """For a field that holds any of the classes registered so far."""
        forms = [*self.classes.values(), *([str] if self._from_text else [])]
        union = functools.reduce(operator.or_, forms)
        return BeforeValidator(self.choose, json_schema_input_type=union)
