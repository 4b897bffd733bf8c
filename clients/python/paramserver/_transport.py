"""An httpx transport that moves arrays between socket and numpy without copying them."""

import http.client
import socket
import ssl
import time
from collections.abc import AsyncIterator, Iterator, Sequence
from typing import cast

import httpx

from . import _wire

# Well under the server's keep-alive, so that it never closes a connection we are about to use.
KEEP_ALIVE_SECONDS = 30.0

# A host that vanishes sends nothing. Probes turn that silence into an error we can retry.
SOCKET_OPTIONS = [(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)] + [
    (socket.IPPROTO_TCP, getattr(socket, name), value)
    for name, value in [("TCP_KEEPIDLE", 5), ("TCP_KEEPINTVL", 2), ("TCP_KEEPCNT", 5)]
    if hasattr(socket, name)
]


class Pieces(httpx.SyncByteStream, httpx.AsyncByteStream):
    """A body held as buffers, which can be sent more than once."""

    def __init__(self, buffers: Sequence[_wire.Buffer]) -> None:
        self.buffers = buffers

    def __iter__(self) -> Iterator[bytes]:
        return iter(cast(Sequence[bytes], self.buffers))

    async def __aiter__(self) -> AsyncIterator[bytes]:
        for buffer in self:
            yield buffer


class ArrayTransport(httpx.BaseTransport):
    """Keeps `http.client` connections alive, and reads each reply into one aligned buffer."""

    def __init__(self) -> None:
        # Appending and popping are atomic, so threads share these lists without a lock.
        self._idle: dict[bytes, list[tuple[float, http.client.HTTPConnection]]] = {}
        self._tls: ssl.SSLContext | None = None

    def handle_request(self, request: httpx.Request) -> httpx.Response:
        idle = self._idle.setdefault(request.url.netloc, [])
        connection = _take_fresh(idle) or self._connect(request)
        try:
            response = _exchange(connection, request)
        except BaseException as error:
            connection.close()
            if isinstance(error, TimeoutError):
                raise httpx.ReadTimeout("timed out") from error
            if isinstance(error, OSError | http.client.HTTPException):
                raise httpx.ReadError(str(error)) from error
            raise
        if connection.sock is not None:
            idle.append((time.monotonic(), connection))
        return response

    def close(self) -> None:
        for idle in list(self._idle.values()):
            while connection := _take_fresh(idle):
                connection.close()

    __del__ = close

    def _connect(self, request: httpx.Request) -> http.client.HTTPConnection:
        url, timeout = request.url, request.extensions["timeout"]["connect"]
        connection: http.client.HTTPConnection
        if url.scheme == "https":
            self._tls = self._tls or httpx.create_ssl_context()
            connection = http.client.HTTPSConnection(
                url.host, url.port or 443, timeout=timeout, context=self._tls
            )
        else:
            connection = http.client.HTTPConnection(url.host, url.port or 80, timeout=timeout)
        try:
            connection.connect()
            for option in SOCKET_OPTIONS:
                connection.sock.setsockopt(*option)
        except OSError as error:
            connection.close()
            raise httpx.ConnectError(str(error)) from error
        return connection


def _take_fresh(
    idle: list[tuple[float, http.client.HTTPConnection]],
) -> http.client.HTTPConnection | None:
    while True:
        try:
            since, connection = idle.pop()
        except IndexError:
            return None
        if time.monotonic() - since < KEEP_ALIVE_SECONDS:
            return connection
        connection.close()


def _exchange(connection: http.client.HTTPConnection, request: httpx.Request) -> httpx.Response:
    connection.sock.settimeout(request.extensions["timeout"]["read"])
    connection.putrequest(
        request.method, request.url.raw_path.decode(), skip_host=True, skip_accept_encoding=True
    )
    for name, value in request.headers.raw:
        connection.putheader(name, value)
    connection.endheaders()
    for piece in cast(httpx.SyncByteStream, request.stream):
        connection.sock.sendall(piece)

    with connection.getresponse() as reply:
        body: _wire.Buffer
        if reply.length is None:
            body = reply.read()
        else:
            body = _wire.allocate(reply.length)
            if reply.readinto(body) != len(body):
                raise ConnectionError("the reply was cut off")
        return httpx.Response(reply.status, headers=reply.getheaders(), stream=Pieces([body]))
