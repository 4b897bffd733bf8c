"""The JSON file that says what a checkpoint or a snapshot holds, and vouches for its files."""

import re
import secrets
from datetime import UTC, datetime
from typing import Any, Self

import orjson
import xxhash
from pydantic import BaseModel, Field

from paramserver.protocol.layout import Share

from . import FORMAT, Damaged

NAME = "manifest.json"
PART_NAME = r"[0-9]{6,}\.safetensors"

_CHECKSUM = re.compile(rb'"checksum": "([0-9a-f]{16})"')
_BLANK = "0" * 16


class PartFile(BaseModel):
    name: str = Field(pattern=f"^{PART_NAME}$")
    size: int
    xxh3: str


class SavedTable(BaseModel):
    created_with: dict[str, Any]
    config: dict[str, Any]
    state: dict[str, Any]
    rows: int
    bytes: int
    whole: bool  # Otherwise its files go on top of the base's.
    files: list[PartFile]


class BaseReference(BaseModel):
    name: str
    id: str


class SavedShare(BaseModel):
    id: str
    bytes: int


class Manifest(BaseModel):
    id: str
    created: str
    base: BaseReference | None = None
    meta: Any = None
    selection: list[str] | None = None  # the `tables` of the request, unless it saved them all
    pinned: bool = False
    key: str | None = None  # the retry key of the request that saved it
    retries: list[list[Any]] = []
    transactions: dict[str, Any] = {}
    log_start: int = 0  # the bytes of its log that the snapshot holds already
    placement: dict[str, Any] | None = None  # of a checkpoint, once its cluster has been resized
    tables: dict[str, SavedTable]
    # Of a cluster, by rank. Each is a snapshot in a folder of its own.
    shares: list[SavedShare] = []

    @classmethod
    def new(cls, **fields: Any) -> Self:
        created = datetime.now(UTC).isoformat(timespec="microseconds")
        return cls(**{"id": secrets.token_hex(8), "created": created, **fields})

    @property
    def servers(self) -> int:
        return len(self.shares) or 1

    def share(self, rank: int) -> Share:
        return Share.placed(rank, self.servers, self.placement)

    @property
    def size(self) -> int:
        files = (file for table in self.tables.values() for file in table.files)
        return sum(file.size for file in files) + sum(share.bytes for share in self.shares)

    def to_bytes(self) -> bytes:
        document = {"format": FORMAT, "checksum": _BLANK, **self.model_dump()}
        blank = orjson.dumps(document, option=orjson.OPT_INDENT_2 | orjson.OPT_APPEND_NEWLINE)
        return blank.replace(_BLANK.encode(), xxhash.xxh3_64_hexdigest(blank).encode(), 1)

    @classmethod
    def from_bytes(cls, content: bytes, label: str) -> Self:
        document = read_versioned(content, label)
        match = _CHECKSUM.search(content)
        blank = content.replace(match[1], _BLANK.encode(), 1) if match else b""
        if not match or xxhash.xxh3_64_hexdigest(blank) != match[1].decode():
            raise Damaged(f"{label} does not match its checksum: it was changed or damaged")
        return cls.model_validate(document)


def read_versioned(content: bytes, label: str) -> dict[str, Any]:
    """A JSON file of ours, unless a later release wrote it."""
    try:
        document: dict[str, Any] = orjson.loads(content)
        version = document["format"]
        newer = version > FORMAT
    except (orjson.JSONDecodeError, KeyError, TypeError):
        raise Damaged(f"{label} is damaged or cut short: it is not JSON with a format") from None
    if newer:
        raise Damaged(
            f"{label} has format {version}, and this release reads up to {FORMAT}; "
            "upgrade paramserver"
        )
    return document
