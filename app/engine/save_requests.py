"""What a request about a checkpoint may say."""

from typing import Annotated, Any

import orjson
from pydantic import Field, field_validator

from ..tables.model import Model, Name

_MAX_META_SIZE = 1 << 20

Patterns = Annotated[
    list[Annotated[str, Field(min_length=1, max_length=256)]] | None,
    Field(
        min_length=1,
        max_length=1024,
        description="Names, or patterns such as `ads.*`. Their barriers and steps go along.",
    ),
]


class Named(Model):
    name: Name


class Pin(Model):
    pin: bool = Field(description="Whether --keep-checkpoints must leave it alone.")


class LoadOptions(Model):
    tables: Patterns = None
    rename: dict[Name, Name] | None = Field(None, description="New names, by the saved ones.")
    weights_only: bool = Field(False, description="Start the optimizers' state afresh.")


class Save(Named):
    base: Name | None = Field(None, description="Save only what changed since this checkpoint.")
    meta: Any = Field(None, description="Any JSON, such as the trainers' place in their data.")
    tables: Patterns = None
    pin: bool = Field(False, description="Never let --keep-checkpoints delete it.")

    @field_validator("meta")
    @classmethod
    def _comes_back_unchanged(cls, meta: Any) -> Any:
        try:
            text = orjson.dumps(meta)
        except orjson.JSONEncodeError as error:
            raise ValueError(f"it cannot be kept as JSON: {error}") from None
        if len(text) > _MAX_META_SIZE or orjson.loads(text) != meta:
            raise ValueError(f"send at most {_MAX_META_SIZE:,} bytes, with no NaN or infinity")
        return meta
