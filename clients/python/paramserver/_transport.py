"""An httpx transport that moves arrays between socket and numpy without copying them."""

import socket
import ssl
import time
from collections.abc import AsyncIterator, Iterator, Sequence
from pathlib import Path
from typing import NoReturn, cast

import httptools
import httpx

from . import _wire
from ._errors import InvalidInput

# Well under the server's keep-alive, so that it never closes a connection we are about to use.
KEEP_ALIVE_SECONDS = 30.0


def probing(seconds: float) -> list[tuple[int, int, int]]:
    """Socket options that turn so long a silence, as of a host that vanished, into an error."""
    wanted = {"TCP_KEEPIDLE": 5, "TCP_KEEPINTVL": 2, "TCP_USER_TIMEOUT": int(1000 * seconds)}
    known = [
        (getattr(socket, name), value) for name, value in wanted.items() if hasattr(socket, name)
    ]
    return [
        (socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1),
        *((socket.IPPROTO_TCP, *each) for each in known),
    ]


def tls_context(ca: str | Path | None) -> ssl.SSLContext:
    try:
        return httpx.create_ssl_context() if ca is None else ssl.create_default_context(cafile=ca)
    except OSError as error:
        raise InvalidInput(f"{ca} is not a readable file of PEM certificates: {error}") from None


SOCKET_OPTIONS = [(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1), *probing(15)]

_MOST_PIECES_A_CALL = 512
_FIRST_READ = 8192
_NOTICEABLE_SECONDS = 0.1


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
    """Sends a request in one system call, and reads its reply into one aligned buffer."""

    def __init__(self, ca: str | Path | None = None) -> None:
        # Appending and popping are atomic, so threads share these lists without a lock.
        self._idle: dict[bytes, list[tuple[float, socket.socket]]] = {}
        self._tls = None if ca is None else tls_context(ca)

    def handle_request(self, request: httpx.Request) -> httpx.Response:
        exchange = self.exchange(request)
        next(exchange)
        return cast(httpx.Response, next(exchange))

    def exchange(self, request: httpx.Request) -> Iterator[httpx.Response | None]:
        """Yields once the request is sent, so that others can be, and then yields the response."""
        headers = request.headers.raw
        idle = self._idle.setdefault(headers[0][1], [])  # by Host, which httpx puts first
        connection = _take_fresh(idle) or self._connect(request)
        try:
            if connection.gettimeout() != (timeout := request.extensions["timeout"]["read"]):
                connection.settimeout(timeout)
            _send(connection, request, headers)
            sent_at = time.monotonic()
            yield None
            if (spent := time.monotonic() - sent_at) > _NOTICEABLE_SECONDS:
                connection.settimeout(max(timeout - spent, _NOTICEABLE_SECONDS))
            reply = _Reply(connection)
        except BaseException as error:
            connection.close()
            if isinstance(error, TimeoutError):
                raise httpx.ReadTimeout("timed out") from error
            if isinstance(error, OSError | httptools.HttpParserError):
                raise httpx.ReadError(str(error)) from error
            raise
        if reply.keep_alive:
            idle.append((time.monotonic(), connection))
        else:
            connection.close()
        yield httpx.Response(reply.status, headers=reply.headers, stream=Pieces([reply.body]))

    def close(self) -> None:
        for idle in list(self._idle.values()):
            while connection := _take_fresh(idle):
                connection.close()

    __del__ = close

    def _connect(self, request: httpx.Request) -> socket.socket:
        url, secure = request.url, request.url.scheme == "https"
        try:
            connection = socket.create_connection(
                (url.host, url.port or (443 if secure else 80)),
                request.extensions["timeout"]["connect"],
            )
            for option in SOCKET_OPTIONS:
                connection.setsockopt(*option)
            if secure:
                self._tls = self._tls or tls_context(None)
                connection = self._tls.wrap_socket(connection, server_hostname=url.host)
        except OSError as error:
            raise httpx.ConnectError(str(error)) from error
        return connection


def _take_fresh(idle: list[tuple[float, socket.socket]]) -> socket.socket | None:
    while True:
        try:
            since, connection = idle.pop()
        except IndexError:
            return None
        if time.monotonic() - since < KEEP_ALIVE_SECONDS:
            return connection
        connection.close()


def _send(
    connection: socket.socket, request: httpx.Request, headers: list[tuple[bytes, bytes]]
) -> None:
    target = request.extensions.get("target") or request.url.raw_path
    lines = [b"%s %s HTTP/1.1" % (request.method.encode(), target)]
    lines += [b"%s: %s" % header for header in headers]
    pieces: list[_wire.Buffer] = [b"\r\n".join([*lines, b"", b""])]
    pieces += cast(httpx.SyncByteStream, request.stream)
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


class _Reply:
    """Reads one reply. httptools parses it, but a body of known length goes straight to memory."""

    def __init__(self, connection: socket.socket) -> None:
        self.status = 0
        self.keep_alive = False
        self.headers: list[tuple[bytes, bytes]] = []
        self._chunks: list[bytes] = []
        self._length: int | None = None
        self._complete = False
        self._parser = httptools.HttpResponseParser(self)
        try:
            while not self._complete and not (self.status and self._length is not None):
                self._parser.feed_data(connection.recv(_FIRST_READ) or _cut_off())
        finally:
            del self._parser  # It refers back to us, and the cycle would keep the body alive.

        start = b"".join(self._chunks)
        self.body = _wire.allocate(self._length or len(start))
        self.body[: len(start)] = start
        rest = self.body[len(start) :]
        while len(rest):
            rest = rest[connection.recv_into(rest) or _cut_off() :]

    def on_header(self, name: bytes, value: bytes) -> None:
        self.headers.append((name, value))
        if name.lower() == b"content-length":
            self._length = int(value)

    def on_headers_complete(self) -> None:
        self.status = self._parser.get_status_code()
        self.keep_alive = self._parser.should_keep_alive()

    def on_body(self, chunk: bytes) -> None:
        self._chunks.append(chunk)

    def on_message_complete(self) -> None:
        self._complete = True


def _cut_off() -> NoReturn:
    raise ConnectionError("the connection closed before the reply ended")
