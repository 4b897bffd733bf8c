"""The limits on requests: their size, their number, and the memory that they hold together."""

import re

import numpy as np

from paramserver.protocol import wire
from paramserver.protocol.wire import JSON, Buffer, Message

from ..engine.limits import over_limit
from ..settings import Limits
from ..tables.refusals import Refusal
from . import encoding
from .context import RequestContext
from .stalls import LargeRequests

# Requests this small are bounded by their number, and go on while large ones are turned away.
_SMALL = 16 << 10
_JSON_BLOWUP = 10
_ESCAPE = re.compile(rb"\\.", re.DOTALL)
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{}'))
_DEPTH_CHANGES = np.array([(byte in b"[{") - (byte in b"]}") for byte in range(256)], np.int8)


class RequestLimiter:
    def __init__(self, limits: Limits) -> None:
        self.limits = limits
        self.requests = 0
        self.in_flight = 0
        self._large = LargeRequests(period=limits.max_stall / 4)

    def enter(self, request: RequestContext) -> None:
        if self.requests >= self.limits.max_requests and not request.is_control:
            raise over_limit(self.limits, "max_requests")
        self.requests += 1
        request.entered = True

    def leave(self, request: RequestContext) -> None:
        self.requests -= request.entered
        self.release(request)

    def reserve(self, request: RequestContext, size: int) -> None:
        """Count bytes until the request leaves. The only large request is never turned away."""
        if request.reserved + size > _SMALL:
            if not self._fits(request, size):
                self._make_room(request, size)
            self._large.add(request)
        self.in_flight += size
        request.reserved += size

    def _fits(self, request: RequestContext, size: int) -> bool:
        return (
            self.in_flight + size <= self.limits.max_in_flight
            or request.is_control
            or not self._large.any_besides(request)
        )

    def _make_room(self, request: RequestContext, size: int) -> None:
        """Stalled callers lose their room only now, when another needs it. They can retry."""
        for stalled in self._large.stalled():
            if stalled is not request and stalled.hooks.connection:
                stalled.hooks.connection.cut_off()
                self.release(stalled)
                if self._fits(request, size):
                    return
        raise over_limit(self.limits, "max_in_flight")

    def release(self, request: RequestContext) -> None:
        if request.reserved > _SMALL:
            self._large.discard(request)
        self.in_flight -= request.reserved
        request.reserved = 0

    async def read_body(self, request: RequestContext, media_type: str, limit: int = 0) -> Buffer:
        """The body in one aligned buffer, so that its tensors can be used where they lie.

        `limit` replaces the one on callers' bodies.
        """
        limits, weight = self.limits, _JSON_BLOWUP if media_type == JSON else 1
        is_lower = media_type == JSON and limits.max_json_size < limits.max_body_size
        name = "max_json_size" if is_lower else "max_body_size"
        limit, declared = limit or getattr(limits, name), request.headers.get("content-length")
        body: bytearray | memoryview = bytearray()
        if declared is not None:
            if int(declared) > limit:
                raise over_limit(limits, name)
            self.reserve(request, weight * int(declared))
            body = wire.allocate(int(declared))
        size, more = 0, True
        while more:
            event = await request.receive()
            if event["type"] == "http.disconnect":
                raise Refusal("malformed_body", "the connection closed before the body ended")
            chunk, more = event.get("body", b""), event.get("more_body", False)
            if size + len(chunk) > limit:
                raise over_limit(limits, name)
            if declared is None:
                self.reserve(request, weight * len(chunk))
            elif size + len(chunk) > len(body):
                raise _not_as_declared(size + len(chunk), len(body))
            body[size : size + len(chunk)] = chunk
            size += len(chunk)
            if more and isinstance(body, memoryview) and size < len(body):
                request.hooks.room = body[size:]
        # The buffer is not cleared, so a part that was never filled holds an earlier request.
        if (arrived := size + request.hooks.filled) != len(body):
            raise _not_as_declared(arrived, len(body))
        request.size = len(body)
        return memoryview(body)

    def decode(self, body: Buffer, media_type: str) -> Message:
        return encoding.decode(body, media_type, self._check_nesting)

    def _check_nesting(self, text: bytes) -> None:
        if text.count(b"[") + text.count(b"{") <= self.limits.max_nesting:
            return
        marks = np.frombuffer(_ESCAPE.sub(b"", text).translate(None, _NOT_STRUCTURE), np.uint8)
        in_text = np.logical_xor.accumulate(marks == ord('"'))
        # A narrow sum cannot wrap around before it has passed the limit.
        depths = _DEPTH_CHANGES[marks[~in_text]].cumsum(dtype=np.int16)
        if depths.max(initial=0) > self.limits.max_nesting:
            raise over_limit(self.limits, "max_nesting")


def _not_as_declared(arrived: int, declared: int) -> Refusal:
    detail = f"{arrived:,} bytes of the body arrived, but its Content-Length is {declared:,}"
    return Refusal("malformed_body", detail)
