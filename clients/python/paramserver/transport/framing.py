"""Parsing an HTTP response from the bytes that a transport reads. There is no I/O here."""

import httptools
import httpx

from ..protocol import wire
from .messages import HttpResponse

_FIRST_READ = 8192
_BODILESS = (204, 304)  # whatever their Content-Length says


class ResponseParser:
    """Read into `buffer` and call `advance`, until `buffer` is empty.

    httptools parses the reply, but a body of known length goes straight to one aligned buffer.
    """

    def __init__(self) -> None:
        self.buffer = self._body = memoryview(bytearray(_FIRST_READ))
        self.keep_alive = False
        self._status = 0  # until the final reply's headers are in
        self._headers: list[tuple[bytes, bytes]] = []
        self._chunks: list[bytes] = []
        self._length: int | None = None
        self._complete = False
        self._parser: httptools.HttpResponseParser | None = httptools.HttpResponseParser(self)

    def advance(self, size: int) -> None:
        """A size of 0 means that the other side has closed the connection."""
        if size == 0:
            if not self._ends_by_closing():
                raise closed_early()
            self._complete = True
        elif self._parser is None:
            self.buffer = self.buffer[size:]
            return
        else:
            try:
                self._parser.feed_data(self.buffer[:size])
            except httptools.HttpParserUpgrade:
                raise ConnectionError("the other side switched to another protocol") from None
            except httptools.HttpParserError:
                if not self._complete:
                    raise
                self.keep_alive = False  # Unexpected bytes follow the response.
        if self._complete or (self._status and self._length is not None):
            self._parser = None  # It refers back to us, and the cycle would keep the body alive.
            start = b"".join(self._chunks)
            self._body = wire.allocate(len(start) if self._complete else self._length or 0)
            self._body[: len(start)] = start
            self.buffer = self._body[len(start) :]

    def response(self) -> HttpResponse:
        if self.buffer:  # The rest of the body is uninitialized memory.
            raise closed_early()
        return HttpResponse(self._status, self._headers, self._body)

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


def closed_early() -> ConnectionError:
    return ConnectionError("the connection closed before the reply ended")
