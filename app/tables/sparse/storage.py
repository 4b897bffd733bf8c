"""Where a sparse table keeps its rows."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, ByteSize, Field, TypeAdapter

from ..model import Model
from ..refusals import quoted
from ..registry import Registry


class Storage(Model):
    type: str


STORAGES: Registry[Storage] = Registry("storage")


def _in_bytes(size: Any) -> Any:
    try:
        return int(TypeAdapter(ByteSize).validate_python(size)) if isinstance(size, str) else size
    except ValueError:
        raise ValueError(f'{quoted(size)} is not a size; write it like "256MiB"') from None


@STORAGES.register
class InMemory(Storage):
    type: Literal["memory"] = "memory"


@STORAGES.register
class OnDisk(Storage):
    """Rows are in files of the data directory, and the most used ones in memory."""

    type: Literal["disk"] = "disk"
    memory: Annotated[
        int, Field(ge=1024, le=2**53), BeforeValidator(_in_bytes, json_schema_input_type=int | str)
    ] = Field(256 << 20, description='For rows, on each server: bytes, or such as "256MiB".')
