"""uvicorn's HTTP protocol, with fewer copies on the way in and fewer system calls on the way out.

The application also runs without this, under any ASGI server.
"""

import asyncio
from typing import Any, cast

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from .encoding import BODY_SINK, BodySink

_SMALL_WRITE = 4096


class ArrayProtocol(HttpToolsProtocol):
    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(cast(asyncio.Transport, _Gathering(transport)))

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self._sink = self.scope["state"][BODY_SINK] = BodySink()

    def on_body(self, body: bytes) -> None:
        # Until the application has accepted the body and made room, uvicorn buffers as usual.
        if self._sink.buffer is None:
            super().on_body(body)
        else:
            self._sink.add(body)

    def on_response_complete(self) -> None:
        cast(_Gathering, self.transport).flush()
        super().on_response_complete()  # type: ignore[no-untyped-call]


class _Gathering:
    """A transport that holds small writes for a moment, so that headers leave with their body.

    Each write wakes the client, which costs more than the bytes do.
    """

    def __init__(self, transport: asyncio.Transport) -> None:
        self._transport = transport
        self._held: list[bytes] = []
        self._call_soon = asyncio.get_running_loop().call_soon
        self.is_closing = transport.is_closing

    def __getattr__(self, name: str) -> Any:
        return getattr(self._transport, name)

    def write(self, data: bytes) -> None:
        self._held.append(data)
        if len(data) > _SMALL_WRITE:
            self.flush()
        elif len(self._held) == 1:
            self._call_soon(self.flush)

    def flush(self) -> None:
        held, self._held = self._held, []
        if held and not self.is_closing():
            self._transport.writelines(held)

    def close(self) -> None:
        self.flush()
        self._transport.close()
