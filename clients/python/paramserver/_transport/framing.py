"""A request as bytes, and bytes as a reply. There is no I/O here."""

from collections.abc import AsyncIterator, Iterator, Sequence
from typing import cast

import httptools
import httpx

from .. import _wire

_FIRST_READ = 8192


class Pieces(httpx.SyncByteStream, httpx.AsyncByteStream):
    """A body held as buffers, which can be sent more than once."""

    def __init__(self, buffers: Sequence[_wire.Buffer]) -> None:
        self.buffers = buffers

    def __iter__(self) -> Iterator[bytes]:
        return iter(cast(Sequence[bytes], self.buffers))

    async def __aiter__(self) -> AsyncIterator[bytes]:
        for buffer in self:
            yield buffer


def framed(request: httpx.Request) -> tuple[bytes, list[_wire.Buffer]]:
    """The request's Host, which httpx puts first, and all that there is to send."""
    headers, target = request.headers.raw, request.extensions.get("target") or request.url.raw_path
    lines = [b"%s %s HTTP/1.1" % (request.method.encode(), target)]
    lines += [b"%s: %s" % header for header in headers]
    head = b"\r\n".join([*lines, b"", b""])
    return headers[0][1], [head, *cast(httpx.SyncByteStream, request.stream)]


class Reply:
    """Read into `room`, and call `took`, until there is no room left.

    httptools parses the reply, but a body of known length goes straight to one aligned buffer.
    """

    def __init__(self) -> None:
        self.room = self._body = memoryview(bytearray(_FIRST_READ))
        self.keep_alive = False
        self._status = 0
        self._headers: list[tuple[bytes, bytes]] = []
        self._chunks: list[bytes] = []
        self._length: int | None = None
        self._complete = False
        self._parser: httptools.HttpResponseParser | None = httptools.HttpResponseParser(self)

    def took(self, size: int) -> None:
        if size == 0:
            raise cut_off()
        if self._parser is None:
            self.room = self.room[size:]
            return
        self._parser.feed_data(self.room[:size])
        if self._complete or (self._status and self._length is not None):
            self._parser = None  # It refers back to us, and the cycle would keep the body alive.
            start = b"".join(self._chunks)
            self._body = _wire.allocate(max(self._length or 0, len(start)))
            self._body[: len(start)] = start
            self.room = self._body[len(start) :]

    def response(self) -> httpx.Response:
        return httpx.Response(self._status, headers=self._headers, stream=Pieces([self._body]))

    def on_header(self, name: bytes, value: bytes) -> None:
        self._headers.append((name, value))
        if name.lower() == b"content-length":
            self._length = int(value)

    def on_headers_complete(self) -> None:
        assert self._parser is not None
        self._status = self._parser.get_status_code()
        self.keep_alive = self._parser.should_keep_alive()

    def on_body(self, chunk: bytes) -> None:
        self._chunks.append(chunk)

    def on_message_complete(self) -> None:
        self._complete = True


def cut_off() -> ConnectionError:
    return ConnectionError("the connection closed before the reply ended")
