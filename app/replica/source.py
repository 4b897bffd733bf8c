"""Reading from the server that a replica follows, by the routes that any client uses."""

import asyncio

from paramserver.protocol.errors import Error
from paramserver.protocol.wire import Message
from paramserver.transport.io import Awaiting
from paramserver.transport.sender import PreparedRequest, RetryingSender, encoded
from paramserver.transport.tokens import credentials

from ..settings import Settings

# The follower tries again by itself, so a request is retried only briefly.
_RETRY_SECONDS, _REPLY_SECONDS = 1.0, 20.0
_READS_AT_ONCE = 4


class Source:
    def __init__(self, url: str, settings: Settings) -> None:
        token = settings.follow_token.get_secret_value() if settings.follow_token else ""
        self.url = url
        self.max_values = 0  # that one reply may hold; known once it is connected
        # Held from asking for a page until it is stored, which bounds the memory of pages.
        self.turns = asyncio.Semaphore(_READS_AT_ONCE)
        io = Awaiting(None, settings.tls_ca)
        self._sender = RetryingSender(io, credentials(token), _RETRY_SECONDS)

    async def connect(self) -> None:
        info = await self._send(PreparedRequest(self.url, "GET", "/v1/info"))
        if "limits" not in info:
            raise Error(f"{self.url} answers, but it is not a paramserver")
        if info.get("role") == "replica":
            raise Error(f"{self.url} is a replica itself; --follow its source, {info['follows']}")
        self.max_values = info["limits"]["max_reply_size"] // 4

    async def tables(self) -> list[Message]:
        listing = await self._send(PreparedRequest(self.url, "GET", "/v1/tables"))
        return list(listing["tables"])

    async def read(self, table: str, op: str, **fields: object) -> Message:
        body = encoded({name: each for name, each in fields.items() if each is not None}, True)
        path = f"/v1/tables/{table}/{op}"
        return await self._send(PreparedRequest(self.url, "POST", path, body, True))

    async def close(self) -> None:
        await self._sender.io.close()

    async def _send(self, request: PreparedRequest) -> Message:
        (answer,) = await self._sender.send([request], [], _RETRY_SECONDS, _REPLY_SECONDS)
        if not isinstance(answer, Error):
            return answer
        if answer.code == "unauthorized":
            raise Error(f"{self.url} needs another token; give its read token as --follow-token")
        raise answer
