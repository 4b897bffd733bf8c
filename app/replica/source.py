"""Reading from the server that a replica follows, by the routes that any client uses."""

import asyncio
from contextlib import suppress

from paramserver.protocol.errors import Error, Unavailable
from paramserver.protocol.wire import Message
from paramserver.transport.io import Awaiting
from paramserver.transport.routes import INFO_PATH
from paramserver.transport.sender import PreparedRequest, RetryingSender, encoded
from paramserver.transport.servers import Servers
from paramserver.transport.tokens import credentials

from ..settings import Settings

# The follower tries again by itself, so a request is retried only briefly.
_RETRY_SECONDS, _REPLY_SECONDS = 1.0, 20.0
_READS_AT_ONCE = 32
_RESIZE_POLL_SECONDS = 0.3


class Source:
    def __init__(self, url: str, settings: Settings) -> None:
        token = settings.follow_token.get_secret_value() if settings.follow_token else ""
        self._servers = Servers(url, direct=True)
        self.max_values = 0  # that one reply may hold; known once it is connected
        # Held from asking for a page until it is stored, which bounds the memory of pages.
        self.turns = asyncio.Semaphore(_READS_AT_ONCE)
        self._next_batch: tuple[list[Message], asyncio.Task[list[Message] | None]] | None = None
        self._resize: asyncio.Task[None] | None = None
        io = Awaiting(None, settings.tls_ca)
        self._sender = RetryingSender(io, credentials(token), _RETRY_SECONDS)

    @property
    def url(self) -> str:
        """The one that was given, or the lead's once that server has left its cluster."""
        return self._servers.address

    async def connect(self) -> None:
        info = await self._send(PreparedRequest(self.url, "GET", INFO_PATH))
        if "limits" not in info:
            raise Error(f"{self.url} answers, but it is not a paramserver")
        if info.get("role") == "replica":
            raise Error(f"{self.url} is a replica itself; --follow its source, {info['follows']}")
        self.max_values = info["limits"]["max_reply_size"] // 4
        if info["rank"] is not None or info.get("placement"):  # A new spare knows no cluster.
            self._servers.meet(info, self._sender)

    async def until_resized(self) -> None:
        """Wait while a resize runs. All tables that wait share the requests."""
        if self._resize is None or self._resize.done():
            self._resize = asyncio.create_task(self._watch_resize())
        await asyncio.shield(self._resize)

    async def tables(self) -> list[Message]:
        listing = await self._send(PreparedRequest(self.url, "GET", "/v1/tables"))
        return list(listing["tables"])

    async def read(self, table: str, op: str, fields: Message) -> Message:
        return await self._post(f"/v1/tables/{table}/{op}", fields)

    async def read_in_batch(self, table: str, op: str, fields: Message) -> Message:
        """With the reads that other tables ask for now, which costs the source a third less."""
        if self._next_batch is None:
            ops: list[Message] = []
            self._next_batch = ops, asyncio.create_task(self._send_batch(ops))
        ops, batch = self._next_batch
        place = len(ops)
        ops.append({"table": table, "op": op, **fields})
        results = await asyncio.shield(batch)
        return await self.read(table, op, fields) if results is None else results[place]

    async def close(self) -> None:
        if self._resize is not None:
            self._resize.cancel()
        await self._sender.io.close()

    async def _watch_resize(self) -> None:
        with suppress(Error):  # Release 0.1.0 has no such route, and other reads report failures.
            while (await self._send(PreparedRequest(self.url, "GET", "/v1/resize")))["running"]:  # noqa: ASYNC110
                await asyncio.sleep(_RESIZE_POLL_SECONDS)

    async def _send_batch(self, ops: list[Message]) -> list[Message] | None:
        """None if it is refused. Then each table must ask alone, to learn whose fault that is."""
        self._next_batch = None
        try:
            return list((await self._post("/v1/batch", {"ops": ops}))["results"])
        except Unavailable:
            raise
        except Error:
            return None

    async def _post(self, path: str, message: Message) -> Message:
        body = encoded(message, True)
        return await self._send(PreparedRequest(self.url, "POST", path, body, True))

    async def _send(self, request: PreparedRequest) -> Message:
        (answer,) = await self._sender.send([request], [], _RETRY_SECONDS, _REPLY_SECONDS)
        if not isinstance(answer, Error):
            return answer
        if answer.code == "unauthorized":
            raise Error(f"{self.url} needs another token; give its read token as --follow-token")
        if isinstance(answer, Unavailable) or answer.code == "wrong_server":
            await self._servers.ask_others([request.server], self._sender)
        raise answer
