"""uvicorn's HTTP protocol, with fewer copies on the way in and fewer system calls on the way out.

It also enforces the two limits that an application cannot see: on headers, and on stalls.
The application also runs without this, under any ASGI server.
"""

import asyncio
from typing import Any, cast

import httptools
from uvicorn.protocols.http.httptools_impl import STATUS_LINE, HttpToolsProtocol

from ..engine.limits import past
from ..settings import Limits
from ..tables.refusals import Refusal
from .encoding import BODY_SINK, BodySink
from .problems import problem

_FIRST_READ = 16_384
_SMALL_WRITE = 4096
# A request that brings less than this in a period of --max-stall is as good as stalled.
_LEAST_PROGRESS = 4096


class ArrayProtocol(HttpToolsProtocol):
    def __init__(self, limits: Limits, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._limits = limits
        self._header_size: int | None = 0  # so far; None once the headers are in
        self.progress = 0
        self._is_sending = self._was_sending = True  # now, and all through this period

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        self.sink = BodySink()
        super().connection_made(cast(asyncio.Transport, _Gathering(transport)))
        transport.set_protocol(_Reader(self))
        self._watch = self.loop.call_later(self._limits.max_stall, self._check_progress)

    def connection_lost(self, exc: Exception | None) -> None:
        self._watch.cancel()
        self.sink.room = None
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        if self._header_size is not None:
            self._header_size += len(data)
        super().data_received(data)
        if (self._header_size or 0) > self._limits.max_header_size:
            self._refuse(past(self._limits, "max_header_size"))

    def send_400_response(self, msg: str) -> None:
        hint = "; if it was TLS, call http://, or give the server --tls-cert"
        self._refuse(Refusal("malformed_request", f"the request is not HTTP/1.1{hint}"))

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self._is_sending = True
        self.sink = self.scope["state"][BODY_SINK] = BodySink()

    def on_headers_complete(self) -> None:
        self._header_size = None
        super().on_headers_complete()

    def on_message_complete(self) -> None:
        self._is_sending = self._was_sending = False
        self._header_size = 0
        super().on_message_complete()

    def on_body(self, body: bytes) -> None:
        super().on_body(body)
        # Leave the rest in the socket until the application has accepted it and made room.
        if len(body) > _FIRST_READ // 2 and not self.cycle.response_complete:
            self.flow.pause_reading()

    def on_sink_full(self) -> None:
        # The parser did not see the body, and is still waiting for it.
        self.parser = httptools.HttpRequestParser(self)
        self.on_message_complete()

    def on_response_complete(self) -> None:
        cast(_Gathering, self.transport).flush()
        super().on_response_complete()

    def _check_progress(self) -> None:
        is_stalled = self._was_sending and self.progress < _LEAST_PROGRESS
        if is_stalled and not self.flow.read_paused:
            self._refuse(past(self._limits, "max_stall"))
            return
        self._was_sending, self.progress = self._is_sending, 0
        self._watch = self.loop.call_later(self._limits.max_stall, self._check_progress)

    def _refuse(self, refusal: Refusal) -> None:
        """Answer, unless that would be a second answer or cut into one, and close."""
        cycle, is_new = self.cycle, self._header_size is not None
        if self.scope is not None and (
            not cycle or (cycle.response_complete if is_new else not cycle.response_started)
        ):
            response = problem(refusal)
            headers = [b"%s: %s\r\n" % header for header in response.raw_headers]
            head = [STATUS_LINE[refusal.status], *headers, b"connection: close\r\n\r\n"]
            self.transport.write(b"".join([*head, response.body]))
        self.transport.close()


class _Reader(asyncio.BufferedProtocol):
    """Has the kernel put a body straight into its sink, and hands all else to uvicorn."""

    def __init__(self, http: ArrayProtocol) -> None:
        self._http = http
        self._scratch = memoryview(bytearray(_FIRST_READ))

    def get_buffer(self, sizehint: int) -> memoryview:
        return self._http.sink.room or self._scratch

    def buffer_updated(self, nbytes: int) -> None:
        sink = self._http.sink
        self._http.progress += nbytes
        if sink.room is None:
            self._http.data_received(bytes(self._scratch[:nbytes]))
        elif nbytes < len(sink.room):
            sink.room = sink.room[nbytes:]
        else:
            sink.room = None
            self._http.on_sink_full()

    def connection_lost(self, exc: Exception | None) -> None:
        self._http.connection_lost(exc)

    def pause_writing(self) -> None:
        self._http.pause_writing()

    def resume_writing(self) -> None:
        self._http.resume_writing()


class _Gathering:
    """A transport that holds small writes for a moment, so that headers leave with their body.

    Each write wakes the client, which costs more than the bytes do.
    """

    def __init__(self, transport: asyncio.Transport) -> None:
        self._transport = transport
        self._held: list[bytes] = []
        self._call_soon = asyncio.get_running_loop().call_soon
        self.is_closing = transport.is_closing
        self.pause_reading, self.resume_reading = transport.pause_reading, transport.resume_reading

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
