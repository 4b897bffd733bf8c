"""uvicorn's HTTP protocol, with fewer copies on the way in and less work on the way out.

It also enforces the two limits that an application cannot see: on headers, and on stalls.
The application runs without it too, under any ASGI server.
"""

import asyncio
import socket
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import httptools
from uvicorn.protocols.http.httptools_impl import STATUS_LINE, HttpToolsProtocol

from paramserver.protocol.wire import Buffer

from ..engine.limits import over_limit
from ..settings import Limits
from ..tables.refusals import Refusal
from .context import HOOKS, ConnectionHooks, TransferProgress
from .problems import problem
from .stalls import LEAST_PROGRESS

_FIRST_READ = 16_384
_BYTES_ACKED = slice(120, 128)  # in Linux's struct tcp_info


class ArrayProtocol(HttpToolsProtocol):
    def __init__(self, limits: Limits, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._limits = limits
        self.hooks = ConnectionHooks()
        self._header_size: int | None = 0  # so far; None once the headers are in
        self.received = self._received_before = 0  # in all, and before this period
        self._is_sending = self._was_sending = True  # now, and all through this period
        self._answered_at = time.monotonic()
        self._has_last_request = False  # Bytes after it are ignored, and do not cost its answer.

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        transport.set_protocol(_Reader(self))
        self._watch = self.loop.call_later(self._limits.max_stall, self._check_progress)

    def connection_lost(self, exc: Exception | None) -> None:
        self._watch.cancel()
        self.hooks.room = None
        super().connection_lost(exc)
        self.hooks = ConnectionHooks()

    def data_received(self, data: bytes) -> None:
        if self._has_last_request:
            return
        if self._header_size is not None:
            self._header_size += len(data)
        self._unset_keepalive_if_required()
        while data:
            data = self._parse(data)
        if (self._header_size or 0) > self._limits.max_header_size:
            self._refuse(over_limit(self._limits, "max_header_size"))

    def _parse(self, data: bytes) -> bytes:
        """Gives what is still to be parsed."""
        try:
            self.parser.feed_data(data)
        except httptools.HttpParserError:
            if not self._has_last_request:
                self._refuse(Refusal("malformed_request", "the request is not HTTP/1.1"))
        except httptools.HttpParserUpgrade as stop:
            if self.parser.get_method() == b"CONNECT":
                self._refuse(Refusal("malformed_request", "this server is not a proxy"))
                return b""
            # The parser takes an offer to upgrade as accepted, and skips the body. Only a route
            # may accept one, so parse the request again without it.
            version = self.parser.get_http_version().encode()
            line = b"%s %s HTTP/%s\r\n" % (self.parser.get_method(), self.url, version)
            headers = _lines([header for header in self.headers if header[0] != b"upgrade"])
            self.parser = httptools.HttpRequestParser(self)
            return b"".join([line, headers, b"\r\n", data[stop.args[0] :]])
        return b""

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self._is_sending = True

    def on_headers_complete(self) -> None:
        if self.parser.should_upgrade():
            return
        super().on_headers_complete()
        self._header_size = None
        self.headers = []  # Otherwise a chunked body's trailers would join the request's headers.
        self.hooks = self.scope["state"][HOOKS] = ConnectionHooks()
        self.hooks.connection = self
        if self.cycle.keep_alive and not self.pipeline:
            self.hooks.respond = self._respond

    def on_body(self, body: bytes) -> None:
        super().on_body(body)
        # Leave the rest in the socket until the application has accepted it and made room.
        if len(body) > _FIRST_READ // 2 and not self.cycle.response_complete:
            self.flow.pause_reading()

    def on_room_full(self) -> None:
        # The parser did not see the body, and is still waiting for it.
        self.parser = httptools.HttpRequestParser(self)
        self.on_message_complete()

    def on_message_complete(self) -> None:
        if self.parser.should_upgrade():
            return
        self._is_sending = self._was_sending = False
        self._header_size = 0
        self._has_last_request = not self.cycle.keep_alive
        super().on_message_complete()

    def progress(self) -> TransferProgress | None:
        if self.flow.write_paused:
            return TransferProgress(is_upload=False, position=_delivered(self.transport))
        if self._header_size is None and not self.flow.read_paused and not self.pipeline:
            return TransferProgress(is_upload=True, position=self.received)
        return None

    def cut_off(self) -> None:
        if self.flow.write_paused:
            self.transport.abort()  # `close` would wait until the reply has been read.
        else:
            detail = "the body came too slowly while other requests needed its room; send it again"
            limit = self._limits.max_in_flight
            self._refuse(Refusal("upload_stalled", detail, limit=limit, flag="--max-in-flight"))

    def upgrade(self, name: str, protocol: asyncio.BaseProtocol) -> None:
        self._watch.cancel()
        self.connections.discard(self)
        self.cycle.disconnected = self.cycle.response_started = self.cycle.response_complete = True
        if not self.transport.is_closing():
            self.flow.resume_reading()
            headers = _lines([(b"connection", b"upgrade"), (b"upgrade", name.encode())])
            self.transport.write(STATUS_LINE[101] + headers + b"\r\n")
            self.transport.set_protocol(protocol)
        protocol.connection_made(self.transport)

    def _respond(self, status: int, headers: bytes, pieces: Sequence[Buffer]) -> bool:
        """The whole response in one system call, unless something calls for the usual way."""
        cycle = self.cycle
        if self.pipeline or cycle.disconnected or not cycle.keep_alive or self.flow.write_paused:
            return False
        date = _lines(self.server_state.default_headers)
        self.transport.writelines([STATUS_LINE[status] + date + headers, *pieces])
        cycle.response_started = cycle.response_complete = True
        self._answered_at = time.monotonic()  # in place of a timer for each request
        self.flow.resume_reading()
        return True

    def _check_progress(self) -> None:
        is_idle = not self._is_sending and self.cycle.response_complete
        is_slow = self.received - self._received_before < LEAST_PROGRESS
        if self._was_sending and is_slow and not self.flow.read_paused:
            self._refuse(over_limit(self._limits, "max_stall"))
        elif (
            is_idle
            and not self.timeout_keep_alive_task
            and time.monotonic() > self._answered_at + self.timeout_keep_alive
        ):
            self.transport.close()
        else:
            self._was_sending, self._received_before = self._is_sending, self.received
            self._watch = self.loop.call_later(self._limits.max_stall, self._check_progress)

    def _refuse(self, refusal: Refusal) -> None:
        """Answer, unless that would be a second answer or cut into one, and close."""
        if self.transport.is_closing():
            return
        if self._header_size is None:
            may_answer = not self.cycle.response_started and not self.pipeline
        else:
            may_answer = not self.cycle or self.cycle.response_complete
        if may_answer and (self.scope or self._header_size):
            response = problem(refusal)
            headers = _lines([*self.server_state.default_headers, *response.raw_headers])
            head = [STATUS_LINE[refusal.status], headers, b"connection: close\r\n\r\n"]
            self.transport.write(b"".join([*head, response.body]))
        # Closing TLS takes a while, in which a refused request must not go on.
        if self.cycle:
            self.cycle.disconnected = True
            self.cycle.message_event.set()
        self.hooks.room = None
        self.transport.close()


def _lines(headers: list[tuple[bytes, bytes]]) -> bytes:
    return b"".join([b"%s: %s\r\n" % header for header in headers])


def _delivered(transport: asyncio.Transport) -> int:
    """A count that moves as the caller reads. The transport's own moves by megabytes at a time."""
    count = -transport.get_write_buffer_size()
    if sys.platform == "linux":
        with suppress(OSError, AttributeError):  # The connection has just ended.
            connection = transport.get_extra_info("socket")
            info = connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _BYTES_ACKED.stop)
            count = int.from_bytes(info[_BYTES_ACKED], sys.byteorder) or count
    return count


class _Reader(asyncio.BufferedProtocol):
    """Reads a body straight into the request's buffer, and passes all else to uvicorn."""

    def __init__(self, http: ArrayProtocol) -> None:
        self._http = http
        self._scratch = memoryview(bytearray(_FIRST_READ))

    def get_buffer(self, sizehint: int) -> memoryview:
        return self._http.hooks.room or self._scratch

    def buffer_updated(self, nbytes: int) -> None:
        hooks = self._http.hooks
        self._http.received += nbytes
        if hooks.room is None:
            self._http.data_received(bytes(self._scratch[:nbytes]))
            return
        hooks.filled += nbytes
        if nbytes < len(hooks.room):
            hooks.room = hooks.room[nbytes:]
        else:
            hooks.room = None
            self._http.on_room_full()

    def connection_lost(self, exc: Exception | None) -> None:
        self._http.connection_lost(exc)

    def pause_writing(self) -> None:
        self._http.pause_writing()

    def resume_writing(self) -> None:
        self._http.resume_writing()
