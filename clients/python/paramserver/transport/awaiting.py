"""The transport of `AsyncClient`, and of servers that call each other."""

import asyncio
import time
from pathlib import Path
from typing import cast

import httptools
import httpx

from ..protocol.wire import Buffer
from .connections import KEEP_ALIVE_SECONDS, SOCKET_OPTIONS, Addresses, raise_as_httpx
from .framing import Reply, cut_off, framed
from .idle import has_input


class AsyncArrayTransport(httpx.AsyncBaseTransport):
    """It has no cap on connections: calls waiting at a barrier would starve those that end it."""

    def __init__(self, ca: str | Path | None = None) -> None:
        self._idle: dict[bytes, list[_Connection]] = {}
        self._addresses = Addresses(ca)

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        host, pieces = framed(request)
        idle = self._idle.setdefault(host, [])
        connection = _take_fresh(idle) or await self._connect(request)
        try:
            async with asyncio.timeout(request.extensions["timeout"]["read"]):
                reply = await connection.exchange(pieces)
        except BaseException as error:  # Also if cancelled, or the next call would get this reply.
            connection.close()
            raise_as_httpx(error)
            raise
        if reply.keep_alive:
            idle.append(connection)
        else:
            connection.close()
        return reply.response()

    async def aclose(self) -> None:
        for idle in self._idle.values():
            while connection := _take_fresh(idle):
                connection.close()
        await asyncio.sleep(0)  # The loop closes their sockets on its next turn.

    async def _connect(self, request: httpx.Request) -> "_Connection":
        host, port, tls = self._addresses.of(request.url)
        loop = asyncio.get_running_loop()
        try:
            async with asyncio.timeout(request.extensions["timeout"]["connect"]):
                transport, connection = await loop.create_connection(
                    _Connection, host, port, ssl=tls
                )
            for option in SOCKET_OPTIONS if connection.is_fresh() else ():
                transport.get_extra_info("socket").setsockopt(*option)
        except OSError as error:
            raise httpx.ConnectError(str(error) or "timed out") from error
        return connection


class _Connection(asyncio.BufferedProtocol):
    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._awaited: tuple[Reply, asyncio.Future[None]] | None = None
        self._used_at = time.monotonic()

    def is_fresh(self) -> bool:
        return (
            self._loop is asyncio.get_running_loop()
            and not self._transport.is_closing()
            and time.monotonic() - self._used_at < KEEP_ALIVE_SECONDS
        )

    def is_quiet(self) -> bool:
        """Asks the socket, since the loop may not have looked at it since the last reply."""
        return not has_input(self._transport.get_extra_info("socket").fileno())

    async def exchange(self, pieces: list[Buffer]) -> Reply:
        if self._transport.is_closing():
            raise cut_off()
        self._awaited = reply, done = Reply(), self._loop.create_future()
        self._transport.writelines(filter(len, pieces))  # asyncio can spin on an empty last one.
        await done
        self._used_at = time.monotonic()
        return reply

    def close(self) -> None:
        if not self._loop.is_closed():
            self._transport.abort()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def get_buffer(self, sizehint: int) -> memoryview:
        return self._awaited[0].room if self._awaited else memoryview(bytearray(1))

    def buffer_updated(self, nbytes: int) -> None:
        if self._awaited is None:  # No request asked for these bytes.
            self.close()
            return
        reply = self._awaited[0]
        try:
            reply.took(nbytes)
        except (httptools.HttpParserError, ConnectionError) as error:
            self._finish(error)
        if not reply.room:
            self._finish(None)

    def eof_received(self) -> None:
        self.buffer_updated(0)  # `connection_lost` would wait until our request has left.

    def connection_lost(self, exc: Exception | None) -> None:
        self._finish(exc or cut_off())

    def _finish(self, error: Exception | None) -> None:
        awaited, self._awaited = self._awaited, None
        if awaited is None or awaited[1].cancelled():
            return
        if error is None:
            awaited[1].set_result(None)
        else:
            awaited[1].set_exception(error)


def _take_fresh(idle: list[_Connection]) -> _Connection | None:
    while idle:
        if (connection := idle.pop()).is_fresh() and connection.is_quiet():
            return connection
        connection.close()
    return None
