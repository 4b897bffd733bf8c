"""The transport of `Client`, on plain sockets."""

import socket
import ssl
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import cast

import httpx

from ..protocol.wire import Buffer
from .connections import KEEP_ALIVE_SECONDS, SOCKET_OPTIONS, Addresses, raise_as_httpx
from .framing import ResponseParser
from .idle import has_input
from .messages import HttpRequest, HttpResponse
from .watching import WATCH_SECONDS, Watch, in_thread, watch_of, watched

_MAX_BUFFERS_PER_CALL = 512
_NOTICEABLE_SECONDS = 0.1


class ArrayTransport(httpx.BaseTransport):
    """Sends a request in one system call, and reads its response into one aligned buffer."""

    def __init__(self, ca: str | Path | None = None) -> None:
        # Appending and popping are atomic, so threads share these lists without a lock.
        self._idle: dict[tuple[str, bytes], list[tuple[float, socket.socket]]] = {}
        self._addresses = Addresses(ca)

    def handle_request(self, request: httpx.Request) -> httpx.Response:
        exchange = self.exchange(HttpRequest.from_httpx(request))
        next(exchange)
        return cast(HttpResponse, next(exchange)).to_httpx()

    def exchange(self, request: HttpRequest) -> Iterator[HttpResponse | None]:
        """Yields None once the request is sent, so that others can be, then the response."""
        idle, watch = self._idle.setdefault(request.origin, []), watch_of(request)
        connection = _take_reusable(idle) or in_thread(
            partial(self._connect, request), watch, socket.socket.close
        )
        try:
            timeout = request.read_timeout
            if connection.gettimeout() != (step := WATCH_SECONDS if watch else timeout):
                connection.settimeout(step)
            _send(connection, request.serialize(), timeout, watch)
            sent_at, parser = time.monotonic(), ResponseParser()
            yield None
            if (spent := time.monotonic() - sent_at) > _NOTICEABLE_SECONDS:
                timeout = max(timeout - spent, _NOTICEABLE_SECONDS)
                connection.settimeout(min(step, timeout))
            while parser.buffer:
                parser.advance(watched(connection.recv_into, parser.buffer, timeout, watch))
        except BaseException as error:
            connection.close()
            raise_as_httpx(error)
            raise
        if parser.keep_alive:
            idle.append((time.monotonic(), connection))
        else:
            connection.close()
        yield parser.response()

    def close(self) -> None:
        for idle in list(self._idle.values()):
            while connection := _take_reusable(idle):
                connection.close()

    __del__ = close

    def _connect(self, request: HttpRequest) -> socket.socket:
        host, port, tls = self._addresses.of(request.url)
        try:
            connection = socket.create_connection((host, port), request.connect_timeout)
            for option in SOCKET_OPTIONS:
                connection.setsockopt(*option)
            return tls.wrap_socket(connection, server_hostname=host) if tls else connection
        except OSError as error:
            raise httpx.ConnectError(str(error)) from error


def _take_reusable(idle: list[tuple[float, socket.socket]]) -> socket.socket | None:
    while True:
        try:
            since, connection = idle.pop()
        except IndexError:
            return None
        is_buffered = isinstance(connection, ssl.SSLSocket) and connection.pending()
        has_unread = is_buffered or has_input(connection.fileno())
        if time.monotonic() - since < KEEP_ALIVE_SECONDS and not has_unread:
            return connection
        connection.close()


def _send(
    connection: socket.socket, buffers: list[Buffer], timeout: float, watch: Watch | None
) -> None:
    can_gather = not isinstance(connection, ssl.SSLSocket) and hasattr(connection, "sendmsg")
    while buffers:
        if can_gather:
            sent = watched(connection.sendmsg, buffers[:_MAX_BUFFERS_PER_CALL], timeout, watch)
        else:
            sent = watched(connection.send, buffers[0], timeout, watch)
        while buffers and sent >= len(buffers[0]):
            sent -= len(buffers.pop(0))
        if sent:
            buffers[0] = memoryview(buffers[0])[sent:]
