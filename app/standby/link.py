"""The connection between two copies: an HTTP request that is upgraded to carry frames."""

import asyncio
import re
import struct
import time
from collections.abc import Callable, Sequence
from enum import IntEnum
from typing import cast

import httpx
import orjson

from paramserver.protocol import wire
from paramserver.protocol.wire import Buffer
from paramserver.transport.connections import Addresses
from paramserver.transport.messages import Headers, HttpRequest

PROTOCOL = "paramserver-link/1"
TICK_SECONDS = 0.05  # between heartbeats
# A standby does not take over for so long after a ping. So its primary may answer reads meanwhile.
LEASE_SECONDS = 0.3

_HEAD = struct.Struct("<BQQ")  # the kind, a number, and the payload's size
_CONNECT_SECONDS = 1.0


class Frame(IntEnum):
    # From the primary, and taken in order. The first three are numbered, and acknowledged.
    RECORD = 1
    SYNC = 2
    SNAPSHOT = 3  # stands for the state at this point; its files follow
    NOTE = 4
    ASK = 5
    # From the primary, and taken at once.
    FILE = 6
    PING = 7
    RESIGN = 8  # It answers nobody any more. The number is 1 if that was planned.
    # From the standby.
    HELLO = 9
    ACK = 10  # All up to this number are in its log.
    PONG = 11  # with the number of the latest ping
    ANSWER = 12  # to an ASK or a FILE


class LinkRefused(Exception):
    pass


class Link(asyncio.BufferedProtocol):
    def __init__(
        self, on_frame: Callable[[Frame, int, Buffer], None], on_close: Callable[[], None]
    ) -> None:
        self._on_frame, self._on_close = on_frame, on_close
        self.is_closed = False
        self.silence = 0.0
        self._ticked_at = time.monotonic()
        self._room = self._head = memoryview(bytearray(_HEAD.size))
        self._payload: memoryview | None = None
        self._transport: asyncio.Transport | None = None

    async def connect(self, url: httpx.URL, headers: Headers, addresses: Addresses) -> None:
        host, port, tls = addresses.of(url)
        upgrade = [(b"connection", b"upgrade"), (b"upgrade", PROTOCOL.encode())]
        lines = [(b"host", url.netloc), *upgrade, *headers]
        try:
            async with asyncio.timeout(_CONNECT_SECONDS):
                # The writer is kept, since it closes its transport when it is collected.
                reader, self._writer = await asyncio.open_connection(host, port, ssl=tls)
                try:
                    self._writer.writelines(
                        HttpRequest("GET", url, url.raw_path, lines, []).serialize()
                    )
                    await _read_upgrade(reader)
                except BaseException:
                    self._writer.transport.abort()
                    raise
        except (OSError, EOFError, asyncio.LimitOverrunError) as error:
            raise LinkRefused(str(error) or "no answer") from None
        self._writer.transport.set_protocol(self)
        self.connection_made(self._writer.transport)

    @property
    def unsent(self) -> int:
        return self._transport.get_write_buffer_size() if self._transport else 0

    def send(self, kind: Frame, number: int = 0, payload: Sequence[Buffer] = ()) -> None:
        if self._transport is not None and not self._transport.is_closing():
            head = _HEAD.pack(kind, number, sum(map(len, payload)))
            self._transport.writelines([head, *filter(len, payload)])

    def tick(self) -> None:
        """Count the silence. Time for which this process stood still is not the other's fault."""
        now = time.monotonic()
        self.silence += min(now - self._ticked_at, 3 * TICK_SECONDS)
        self._ticked_at = now

    def close(self) -> None:
        transport, self._transport = self._transport, None
        if transport is not None:
            transport.abort()
        if not self.is_closed:
            self.is_closed = True
            self._on_close()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._ticked_at = time.monotonic()
        # Otherwise uvloop holds a small frame back until this turn's other work is done.
        self._transport.set_write_buffer_limits(0)
        if self._transport.is_closing():
            self.close()

    def connection_lost(self, exc: Exception | None) -> None:
        self.close()

    def get_buffer(self, sizehint: int) -> memoryview:
        return self._room

    def buffer_updated(self, nbytes: int) -> None:
        self.silence, self._room = 0.0, self._room[nbytes:]
        if self._room:
            return
        kind, number, size = _HEAD.unpack(self._head)
        if size and self._payload is None:
            self._room = self._payload = wire.allocate(size)
            return
        payload, self._payload, self._room = self._payload, None, self._head
        if not self.is_closed:
            self._on_frame(Frame(kind), number, payload or b"")


async def _read_upgrade(reader: asyncio.StreamReader) -> None:
    """No frame follows until the standby has sent one."""
    head = await reader.readuntil(b"\r\n\r\n")
    if head.startswith(b"HTTP/1.1 101"):
        return
    size = re.search(rb"(?i)\ncontent-length: *([0-9]{1,5})\r", head)
    try:
        detail = orjson.loads(await reader.readexactly(int(size[1]) if size else 0))["detail"]
    except (ValueError, LookupError, TypeError):
        detail = f"it answered {head.splitlines()[0][:80]!r}"
    raise LinkRefused(detail)
