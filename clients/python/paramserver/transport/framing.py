"""A request as bytes, and bytes as a reply. There is no I/O here."""

from collections.abc import AsyncIterator, Iterator, Sequence
from typing import cast

import httptools
import httpx

from ..protocol import wire

_FIRST_READ = 8192
_BODILESS = (204, 304)  # whatever their Content-Length says


class Pieces(httpx.SyncByteStream, httpx.AsyncByteStream):
    """A body held as buffers, which can be sent more than once."""

    def __init__(self, buffers: Sequence[wire.Buffer]) -> None:
        self.buffers = buffers

    def __iter__(self) -> Iterator[bytes]:
        return iter(cast(Sequence[bytes], self.buffers))

    async def __aiter__(self) -> AsyncIterator[bytes]:
        for buffer in self:
            yield buffer


def framed(request: httpx.Request) -> tuple[bytes, list[wire.Buffer]]:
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
        self._status = 0  # until the final reply's headers are in
        self._headers: list[tuple[bytes, bytes]] = []
        self._chunks: list[bytes] = []
        self._length: int | None = None
        self._complete = False
        self._parser: httptools.HttpResponseParser | None = httptools.HttpResponseParser(self)

    def took(self, size: int) -> None:
        """A size of 0 means that the other side has closed the connection."""
        if size == 0:
            if not self._ends_by_closing():
                raise cut_off()
            self._complete = True
        elif self._parser is None:
            self.room = self.room[size:]
            return
        else:
            try:
                self._parser.feed_data(self.room[:size])
            except httptools.HttpParserUpgrade:
                raise ConnectionError("the other side switched to another protocol") from None
            except httptools.HttpParserError:
                if not self._complete:
                    raise
                self.keep_alive = False  # Stray bytes follow, which are no call's answer.
        if self._complete or (self._status and self._length is not None):
            self._parser = None  # It refers back to us, and the cycle would keep the body alive.
            start = b"".join(self._chunks)
            self._body = wire.allocate(len(start) if self._complete else self._length or 0)
            self._body[: len(start)] = start
            self.room = self._body[len(start) :]

    def response(self) -> httpx.Response:
        if self.room:  # That part of the buffer holds whatever was there before.
            raise cut_off()
        return httpx.Response(self._status, headers=self._headers, stream=Pieces([self._body]))

    def _ends_by_closing(self) -> bool:
        is_chunked = "chunked" in httpx.Headers(self._headers).get("transfer-encoding", "").lower()
        return bool(self._status) and self._length is None and not is_chunked

    def on_message_begin(self) -> None:
        if self._complete:
            raise httptools.HttpParserError("a second reply to one request")

    def on_header(self, name: bytes, value: bytes) -> None:
        if self._status:  # a trailer
            return
        self._headers.append((name, value))
        if name.lower() == b"content-length":
            self._length = int(value)

    def on_headers_complete(self) -> None:
        assert self._parser is not None
        if (status := self._parser.get_status_code()) < 200:  # The final reply is yet to come.
            self._headers, self._length = [], None
            return
        self._status, self.keep_alive = status, self._parser.should_keep_alive()
        self._complete = status in _BODILESS

    def on_body(self, chunk: bytes) -> None:
        self._chunks.append(chunk)

    def on_message_complete(self) -> None:
        self._complete = bool(self._status)


def cut_off() -> ConnectionError:
    return ConnectionError("the connection closed before the reply ended")
