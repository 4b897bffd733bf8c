"""The base of everything that callers send."""

import re
from typing import Annotated, Any, ClassVar, Self

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationError, model_validator
from pydantic.json_schema import WithJsonSchema

from paramserver.protocol.arrays import MAX_MAGNITUDE

from .refusals import Refusal, invalid, quoted

Number = Annotated[float, Field(ge=-MAX_MAGNITUDE, le=MAX_MAGNITUDE)]
NonNegative = Annotated[float, Field(ge=0, le=MAX_MAGNITUDE)]
Index = Annotated[int, Field(ge=0, le=2**53)]
Count = Annotated[int, Field(ge=1, le=2**53)]

_NAME = r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,127}"


def _safe_as_a_path(name: str) -> str:
    if not re.fullmatch(_NAME, name):
        raise ValueError(
            f"{quoted(name)} is not a safe name; use 1 to 128 ASCII letters, digits, '_', '-' "
            "and '.', and do not start with '-' or '.'"
        )
    return name


Name = Annotated[
    str,
    AfterValidator(_safe_as_a_path),
    WithJsonSchema({"type": "string", "pattern": f"^{_NAME}$"}),
]


class Model(BaseModel):
    """Immutable and strict: no unknown field, and no string taken for a number."""

    model_config = ConfigDict(extra="forbid", frozen=True, strict=True, allow_inf_nan=False)
    newer_fields: ClassVar[tuple[str, ...]] = ()  # those that release 0.1.0 would refuse

    def to_send(self) -> dict[str, Any]:
        """As JSON for another server. In a rolling upgrade, that may not know the newer fields."""
        fields = self.__pydantic_fields__
        unused = {name for name in self.newer_fields if getattr(self, name) == fields[name].default}
        return self.model_dump(mode="json", exclude=unused)

    @classmethod
    def parse(cls, fields: object) -> Self:
        try:
            parsed: Self = cls.__pydantic_validator__.validate_python(fields)
            return parsed
        except ValidationError as error:
            raise explain(error) from None

    @model_validator(mode="before")
    @classmethod
    def _list_known_fields(cls, fields: Any) -> Any:
        known = cls.__pydantic_fields__
        if isinstance(fields, dict) and not fields.keys() <= known.keys():
            unknown = next(name for name in fields if name not in known)
            choices = f"the fields are {', '.join(known)}" if known else "it takes none"
            raise ValueError(f"unknown field {quoted(unknown)}; {choices}")
        return fields


def explain(error: ValidationError) -> Refusal:
    reasons = []
    for fault in error.errors(include_url=False)[:5]:
        path = ".".join(map(str, fault["loc"]))
        if fault["type"] == "missing":
            reason = "this field is required"
        elif fault["type"] == "value_error":
            reason = str(fault["ctx"]["error"])
        else:
            reason = f"{fault['msg']}, not {quoted(fault['input'])}"
        reasons.append(f"{path}: {reason}" if path else reason)
    return invalid("; ".join(reasons))
