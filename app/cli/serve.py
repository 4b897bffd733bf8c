"""`paramserver serve`, whose flags are the fields of the settings."""

import inspect
from typing import Annotated, Any

import typer
from pydantic import ValidationError
from pydantic.fields import FieldInfo

from ..settings import GROUPS, Settings
from . import tuning
from .failure import Failure

_COPY = "PARAMSERVER_COPY"  # the alias of the field `copy_`


def serve(**given: Any) -> None:
    """Run a server. Each flag is also a variable: --max-body-size is PARAMSERVER_MAX_BODY_SIZE."""
    until_stdin_closes = given.pop("until_stdin_closes")
    settings = _settings({name: value for name, value in given.items() if value is not None})

    tuning.start_without_collecting()
    from .server import run

    tuning.limit_threads()
    run(settings, until_stdin_closes)


def _settings(flags: dict[str, Any]) -> Settings:
    # Under its name, an older pydantic-settings refuses the flag when the variable is set too.
    aliased = {_COPY if name == "copy_" else name: value for name, value in flags.items()}
    try:
        return Settings(**aliased)
    except ValidationError as error:
        fault = error.errors()[0]
        reason = fault["msg"].removeprefix("Value error, ")
        for place in fault["loc"][:1]:
            name = "copy_" if place == _COPY else str(place)
            variable = name.rstrip("_").upper()
            reason = f"{_flag(name) if name in flags else f'PARAMSERVER_{variable}'}: {reason}"
        raise Failure(reason) from None


def _flag(name: str) -> str:
    return f"--{name.rstrip('_').replace('_', '-')}"


def _parameter(name: str, kind: Any, default: Any, **option: Any) -> inspect.Parameter:
    annotation = Annotated[kind, typer.Option(_flag(name), **option)]
    return inspect.Parameter(
        name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=annotation
    )


def _for_field(name: str, field: FieldInfo, group: str) -> inspect.Parameter:
    """As text and without a default, so that the settings do the checking and see the variables."""
    has_default = field.default_factory is None and field.default
    choices = getattr(field.annotation, "__args__", ())
    return _parameter(
        name,
        (bool if field.annotation is bool else str) | None,
        None,
        help=field.description,
        show_default=str(field.default) if has_default else False,
        metavar="|".join(choices) if field.default in choices else "",
        rich_help_panel=group,
    )


serve.__signature__ = inspect.Signature(  # type: ignore[attr-defined]
    [
        *(
            _for_field(name, field, group.__name__)
            for group in GROUPS
            for name, field in group.model_fields.items()
        ),
        _parameter("until_stdin_closes", bool, False, hidden=True),
    ]
)
