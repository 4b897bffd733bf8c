"""The transport of `AsyncClient`, and of servers that call each other."""

import asyncio
import time
from pathlib import Path
from typing import cast

import httptools
import httpx

from ..protocol.wire import Buffer
from .connections import KEEP_ALIVE_SECONDS, SOCKET_OPTIONS, Addresses, raise_as_httpx
from .framing import ResponseParser, closed_early
from .idle import has_input
from .messages import HttpRequest, HttpResponse


class AsyncArrayTransport(httpx.AsyncBaseTransport):
    """Connections are not limited, or calls waiting at a barrier could block the last arrival."""

    def __init__(self, ca: str | Path | None = None) -> None:
        self._idle: dict[tuple[str, bytes], list[_Connection]] = {}
        self._addresses = Addresses(ca)

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        return (await self.exchange(HttpRequest.from_httpx(request))).to_httpx()

    async def exchange(self, request: HttpRequest) -> HttpResponse:
        idle = self._idle.setdefault(request.origin, [])
        connection = _take_reusable(idle) or await self._connect(request)
        try:
            async with asyncio.timeout(request.read_timeout):
                parser = await connection.exchange(request.serialize())
        except BaseException as error:  # Also if cancelled, or the next call would get this reply.
            connection.close()
            raise_as_httpx(error)
            raise
        if parser.keep_alive:
            idle.append(connection)
        else:
            connection.close()
        return parser.response()

    async def aclose(self) -> None:
        for idle in self._idle.values():
            while connection := _take_reusable(idle):
                connection.close()
        await asyncio.sleep(0)  # The loop closes their sockets on its next turn.

    async def _connect(self, request: HttpRequest) -> "_Connection":
        host, port, tls = self._addresses.of(request.url)
        loop = asyncio.get_running_loop()
        try:
            async with asyncio.timeout(request.connect_timeout):
                transport, connection = await loop.create_connection(
                    _Connection, host, port, ssl=tls
                )
            for option in SOCKET_OPTIONS if connection.is_reusable() else ():
                transport.get_extra_info("socket").setsockopt(*option)
        except OSError as error:
            raise httpx.ConnectError(str(error) or "timed out") from error
        return connection


class _Connection(asyncio.BufferedProtocol):
    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._in_flight: tuple[ResponseParser, asyncio.Future[None]] | None = None
        self._used_at = time.monotonic()

    def is_reusable(self) -> bool:
        return (
            self._loop is asyncio.get_running_loop()
            and not self._transport.is_closing()
            and time.monotonic() - self._used_at < KEEP_ALIVE_SECONDS
        )

    def is_quiet(self) -> bool:
        """Asks the socket, since the loop may not have looked at it since the last reply."""
        return not has_input(self._transport.get_extra_info("socket").fileno())

    async def exchange(self, buffers: list[Buffer]) -> ResponseParser:
        if self._transport.is_closing():
            raise closed_early()
        self._in_flight = parser, done = ResponseParser(), self._loop.create_future()
        self._transport.writelines(filter(len, buffers))  # asyncio can spin on an empty last one.
        await done
        self._used_at = time.monotonic()
        return parser

    def close(self) -> None:
        if not self._loop.is_closed():
            self._transport.abort()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def get_buffer(self, sizehint: int) -> memoryview:
        return self._in_flight[0].buffer if self._in_flight else memoryview(bytearray(1))

    def buffer_updated(self, nbytes: int) -> None:
        if self._in_flight is None:  # No request asked for these bytes.
            self.close()
            return
        parser = self._in_flight[0]
        try:
            parser.advance(nbytes)
        except (httptools.HttpParserError, ConnectionError) as error:
            self._finish(error)
        if not parser.buffer:
            self._finish(None)

    def eof_received(self) -> None:
        self.buffer_updated(0)  # `connection_lost` would wait until our request has left.

    def connection_lost(self, exc: Exception | None) -> None:
        self._finish(exc or closed_early())

    def _finish(self, error: Exception | None) -> None:
        in_flight, self._in_flight = self._in_flight, None
        if in_flight is None or in_flight[1].cancelled():
            return
        if error is None:
            in_flight[1].set_result(None)
        else:
            in_flight[1].set_exception(error)


def _take_reusable(idle: list[_Connection]) -> _Connection | None:
    while idle:
        if (connection := idle.pop()).is_reusable() and connection.is_quiet():
            return connection
        connection.close()
    return None
