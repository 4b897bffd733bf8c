"""HTTP requests and responses as the built-in transports use them.

They are much cheaper to build than httpx's, which are made only for a caller's own transport.
"""

from collections.abc import AsyncIterator, Callable, Coroutine, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self, cast

import httpx

from ..protocol.wire import Buffer

Headers = list[tuple[bytes, bytes]]


class BufferStream(httpx.SyncByteStream, httpx.AsyncByteStream):
    """An httpx body made of buffers, which are not copied."""

    def __init__(self, buffers: Sequence[Buffer]) -> None:
        self._buffers = buffers

    def __iter__(self) -> Iterator[bytes]:
        return iter(cast(Sequence[bytes], self._buffers))

    async def __aiter__(self) -> AsyncIterator[bytes]:
        for buffer in self:
            yield buffer


@dataclass(slots=True)
class HttpRequest:
    method: str
    url: httpx.URL
    target: bytes  # `url.raw_path`, which is slow to compute
    headers: Headers  # Host comes first.
    body: Sequence[Buffer]
    connect_timeout: float = 0.0
    read_timeout: float = 0.0
    # If another server could take the request, this is asked while it waits.
    should_abandon: Callable[[], Coroutine[Any, Any, bool]] | None = None

    @property
    def origin(self) -> tuple[str, bytes]:
        """Requests may share a connection only if this is the same."""
        return self.url.scheme, self.headers[0][1]

    def serialize(self) -> list[Buffer]:
        """The request line and headers, followed by the body's buffers."""
        lines = [b"%s %s HTTP/1.1" % (self.method.encode(), self.target)]
        lines += [b"%s: %s" % header for header in self.headers]
        return [b"\r\n".join([*lines, b"", b""]), *self.body]

    @classmethod
    def from_httpx(cls, request: httpx.Request) -> Self:
        url, body = request.url, list(cast(httpx.SyncByteStream, request.stream))
        connect, read = (request.extensions["timeout"][name] for name in ("connect", "read"))
        return cls(request.method, url, url.raw_path, request.headers.raw, body, connect, read)

    def to_httpx(self) -> httpx.Request:
        read = self.read_timeout
        timeout = {"connect": self.connect_timeout, "read": read, "write": read}
        return httpx.Request(
            self.method,
            self.url,
            headers=self.headers,
            stream=BufferStream(self.body),
            extensions={"target": self.target, "timeout": timeout},
        )


class HttpResponse(NamedTuple):
    status: int
    headers: Headers
    body: memoryview

    def header(self, name: bytes) -> str | None:
        """The value of the first header with this lower-case name."""
        for key, value in self.headers:
            if key.lower() == name:
                return value.decode(errors="replace")
        return None

    @classmethod
    def from_httpx(cls, response: httpx.Response, body: bytes) -> Self:
        # A writable copy, since callers change the arrays they pull.
        return cls(response.status_code, response.headers.raw, memoryview(bytearray(body)))

    def to_httpx(self) -> httpx.Response:
        return httpx.Response(self.status, headers=self.headers, stream=BufferStream([self.body]))
