"""JSON messages between workers, kept in a tensor table that lasts for one checkpoint."""

from contextlib import suppress
from typing import Any

import numpy as np
import orjson
import xxhash

from .._session import Session
from .._tables.catalog import path_of
from ..protocol.errors import NotFound
from ..protocol.wire import Message


class Mailbox:
    """It has no handle, since the table may be dropped and made again between any two calls."""

    def __init__(self, session: Session[Any], checkpoint: str) -> None:
        self._session = session
        self._name = f"checkpoint.{xxhash.xxh64_hexdigest(checkpoint.encode(errors='replace'))}"
        self._path = path_of("tables", self._name)

    async def create(self) -> None:
        config = {"name": self._name, "kind": "tensor"}
        await self._session.request("POST", "/v1/tables", config, writes=True)

    async def drop(self) -> None:
        await self._session.request("DELETE", self._path, writes=True)

    async def send(self, name: str, message: Message) -> None:
        text = orjson.dumps(message)
        values = np.frombuffer(text + b" " * (-len(text) % 4), "<i4")
        fields = {"name": name, "values": values}
        await self._session.request("POST", f"{self._path}/send", fields, writes=True, binary=True)

    async def read(self, name: str) -> Message:
        """Empty if there is no such message, or no table."""
        with suppress(NotFound):
            path, fields = f"{self._path}/recv", {"name": name}
            reply = await self._session.request("POST", path, fields, binary=True)
            return dict(orjson.loads(reply["values"].tobytes()))
        return {}

    async def names(self) -> set[str]:
        return set((await self._session.request("GET", self._path))["stats"]["variables"])
