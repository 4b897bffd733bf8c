"""Reading from the server that a replica follows, by the routes that any client uses."""

import asyncio

from paramserver.protocol.errors import Error, Unavailable
from paramserver.protocol.wire import Message
from paramserver.transport.io import Awaiting
from paramserver.transport.routes import INFO_PATH, primary_in
from paramserver.transport.sender import PreparedRequest, RetryingSender, encoded
from paramserver.transport.tokens import credentials

from ..settings import Settings

# The follower tries again by itself, so a request is retried only briefly.
_RETRY_SECONDS, _REPLY_SECONDS = 1.0, 20.0
_READS_AT_ONCE = 32


class Source:
    def __init__(self, url: str, settings: Settings) -> None:
        token = settings.follow_token.get_secret_value() if settings.follow_token else ""
        self.url = url
        self.max_values = 0  # that one reply may hold; known once it is connected
        # Held from asking for a page until it is stored, which bounds the memory of pages.
        self.turns = asyncio.Semaphore(_READS_AT_ONCE)
        self._next_batch: tuple[list[Message], asyncio.Task[list[Message] | None]] | None = None
        io = Awaiting(None, settings.tls_ca)
        self._sender = RetryingSender(io, credentials(token), _RETRY_SECONDS)

    async def connect(self) -> None:
        info = await self._send(PreparedRequest(self.url, "GET", INFO_PATH))
        if "limits" not in info:
            raise Error(f"{self.url} answers, but it is not a paramserver")
        if info.get("role") == "replica":
            raise Error(f"{self.url} is a replica itself; --follow its source, {info['follows']}")
        self.max_values = info["limits"]["max_reply_size"] // 4
        self._sender.routes.learn(info.get("copies", ()), primary_in(info))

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
        await self._sender.io.close()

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
        raise answer
