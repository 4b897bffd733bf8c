"""The transport of `Client`, on plain sockets."""

import socket
import ssl
import time
from collections.abc import Iterator
from pathlib import Path
from typing import cast

import httpx

from ..protocol.wire import Buffer
from .connections import KEEP_ALIVE_SECONDS, SOCKET_OPTIONS, Addresses, raise_as_httpx
from .framing import Reply, framed
from .idle import has_input

_MOST_PIECES_A_CALL = 512
_NOTICEABLE_SECONDS = 0.1


class ArrayTransport(httpx.BaseTransport):
    """Sends a request in one system call, and reads its reply into one aligned buffer."""

    def __init__(self, ca: str | Path | None = None) -> None:
        # Appending and popping are atomic, so threads share these lists without a lock.
        self._idle: dict[bytes, list[tuple[float, socket.socket]]] = {}
        self._addresses = Addresses(ca)

    def handle_request(self, request: httpx.Request) -> httpx.Response:
        exchange = self.exchange(request)
        next(exchange)
        return cast(httpx.Response, next(exchange))

    def exchange(self, request: httpx.Request) -> Iterator[httpx.Response | None]:
        """Yields once the request is sent, so that others can be, and then yields the response."""
        host, pieces = framed(request)
        idle = self._idle.setdefault(host, [])
        connection = _take_fresh(idle) or self._connect(request)
        try:
            if connection.gettimeout() != (timeout := request.extensions["timeout"]["read"]):
                connection.settimeout(timeout)
            _send(connection, pieces)
            sent_at, reply = time.monotonic(), Reply()
            yield None
            if (spent := time.monotonic() - sent_at) > _NOTICEABLE_SECONDS:
                connection.settimeout(max(timeout - spent, _NOTICEABLE_SECONDS))
            while reply.room:
                reply.took(connection.recv_into(reply.room))
        except BaseException as error:
            connection.close()
            raise_as_httpx(error)
            raise
        if reply.keep_alive:
            idle.append((time.monotonic(), connection))
        else:
            connection.close()
        yield reply.response()

    def close(self) -> None:
        for idle in list(self._idle.values()):
            while connection := _take_fresh(idle):
                connection.close()

    __del__ = close

    def _connect(self, request: httpx.Request) -> socket.socket:
        host, port, tls = self._addresses.of(request.url)
        timeout = request.extensions["timeout"]["connect"]
        try:
            connection = socket.create_connection((host, port), timeout)
            for option in SOCKET_OPTIONS:
                connection.setsockopt(*option)
            return tls.wrap_socket(connection, server_hostname=host) if tls else connection
        except OSError as error:
            raise httpx.ConnectError(str(error)) from error


def _take_fresh(idle: list[tuple[float, socket.socket]]) -> socket.socket | None:
    while True:
        try:
            since, connection = idle.pop()
        except IndexError:
            return None
        is_buffered = isinstance(connection, ssl.SSLSocket) and connection.pending()
        has_strays = is_buffered or has_input(connection.fileno())
        if time.monotonic() - since < KEEP_ALIVE_SECONDS and not has_strays:
            return connection
        connection.close()


def _send(connection: socket.socket, pieces: list[Buffer]) -> None:
    if isinstance(connection, ssl.SSLSocket) or not hasattr(connection, "sendmsg"):
        for piece in pieces:
            connection.sendall(piece)
        return
    while pieces:
        sent = connection.sendmsg(pieces[:_MOST_PIECES_A_CALL])
        while pieces and sent >= len(pieces[0]):
            sent -= len(pieces.pop(0))
        if sent:
            pieces[0] = memoryview(pieces[0])[sent:]
