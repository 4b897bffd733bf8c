"""What a request about a checkpoint may say."""

from typing import Any

import orjson
from pydantic import Field, field_validator

from ..tables.model import Model, Name

_MAX_META_SIZE = 1 << 20


class Named(Model):
    name: Name


class Save(Named):
    base: Name | None = Field(None, description="Save only what changed since this checkpoint.")
    meta: Any = Field(None, description="Any JSON, such as the trainers' place in their data.")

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
