"""uvicorn's HTTP protocol, with fewer copies on the way in and less work on the way out.

It also enforces the two limits that an application cannot see: on headers, and on stalls.
The application runs without it too, under any ASGI server.
"""

import asyncio
import time
from collections.abc import Sequence
from typing import Any

import httptools
from uvicorn.protocols.http.httptools_impl import STATUS_LINE, HttpToolsProtocol

from paramserver._wire import Buffer

from ..engine.limits import past
from ..settings import Limits
from ..tables.refusals import Refusal
from .encoding import SHORTCUTS, Shortcuts
from .problems import problem

_FIRST_READ = 16_384
# A request that brings less than this in a period of --max-stall is as good as stalled.
_LEAST_PROGRESS = 4096


class ArrayProtocol(HttpToolsProtocol):
    def __init__(self, limits: Limits, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._limits = limits
        self.shortcuts = Shortcuts()
        self._header_size: int | None = 0  # so far; None once the headers are in
        self.progress = 0
        self._is_sending = self._was_sending = True  # now, and all through this period
        self._answered_at = time.monotonic()

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        transport.set_protocol(_Reader(self))
        self._watch = self.loop.call_later(self._limits.max_stall, self._look_in)

    def connection_lost(self, exc: Exception | None) -> None:
        self._watch.cancel()
        self.shortcuts.room = None
        super().connection_lost(exc)
        self.shortcuts = Shortcuts()

    def data_received(self, data: bytes) -> None:
        if self._header_size is not None:
            self._header_size += len(data)
        super().data_received(data)
        if (self._header_size or 0) > self._limits.max_header_size:
            self._refuse(past(self._limits, "max_header_size"))

    def send_400_response(self, msg: str) -> None:
        self._refuse(Refusal("malformed_request", "the request is not HTTP/1.1"))

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self._is_sending = True

    def on_headers_complete(self) -> None:
        self._header_size = None
        super().on_headers_complete()
        self.shortcuts = self.scope["state"][SHORTCUTS] = Shortcuts()
        if self.cycle.keep_alive and not self.pipeline:
            self.shortcuts.respond = self._respond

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
        self._is_sending = self._was_sending = False
        self._header_size = 0
        super().on_message_complete()

    def _respond(self, status: int, headers: bytes, pieces: Sequence[Buffer]) -> bool:
        """The whole response in one system call, unless something calls for the usual way."""
        cycle = self.cycle
        if self.pipeline or cycle.disconnected or not cycle.keep_alive or self.flow.write_paused:
            return False
        self.transport.writelines([STATUS_LINE[status] + headers, *pieces])
        cycle.response_started = cycle.response_complete = True
        self._answered_at = time.monotonic()  # in place of a timer for each request
        self.flow.resume_reading()
        return True

    def _look_in(self) -> None:
        is_idle = not self._is_sending and self.cycle.response_complete
        if self._was_sending and self.progress < _LEAST_PROGRESS and not self.flow.read_paused:
            self._refuse(past(self._limits, "max_stall"))
        elif (
            is_idle
            and not self.timeout_keep_alive_task
            and time.monotonic() > self._answered_at + self.timeout_keep_alive
        ):
            self.transport.close()
        else:
            self._was_sending, self.progress = self._is_sending, 0
            self._watch = self.loop.call_later(self._limits.max_stall, self._look_in)

    def _refuse(self, refusal: Refusal) -> None:
        """Answer, unless that would be a second answer or cut into one, and close."""
        if self._header_size is None:
            may_answer = not self.cycle or not self.cycle.response_started
        else:
            may_answer = not self.cycle or self.cycle.response_complete
        if may_answer and (self.scope or self._header_size):
            response = problem(refusal)
            headers = [b"%s: %s\r\n" % header for header in response.raw_headers]
            head = [STATUS_LINE[refusal.status], *headers, b"connection: close\r\n\r\n"]
            self.transport.write(b"".join([*head, response.body]))
        self.transport.close()


class _Reader(asyncio.BufferedProtocol):
    """Has the kernel put a body straight into its room, and hands all else to uvicorn."""

    def __init__(self, http: ArrayProtocol) -> None:
        self._http = http
        self._scratch = memoryview(bytearray(_FIRST_READ))

    def get_buffer(self, sizehint: int) -> memoryview:
        return self._http.shortcuts.room or self._scratch

    def buffer_updated(self, nbytes: int) -> None:
        shortcuts = self._http.shortcuts
        self._http.progress += nbytes
        if shortcuts.room is None:
            self._http.data_received(bytes(self._scratch[:nbytes]))
        elif nbytes < len(shortcuts.room):
            shortcuts.room = shortcuts.room[nbytes:]
        else:
            shortcuts.room = None
            self._http.on_room_full()

    def connection_lost(self, exc: Exception | None) -> None:
        self._http.connection_lost(exc)

    def pause_writing(self) -> None:
        self._http.pause_writing()

    def resume_writing(self) -> None:
        self._http.resume_writing()
