"""The primary's end of the link: sending a snapshot, then records, and counting what arrived."""

import asyncio
import itertools
import logging
import math
import secrets
import time
from collections.abc import Callable, Coroutine, Sequence
from contextlib import AsyncExitStack
from functools import partial
from typing import Any

import orjson

from paramserver.protocol.wire import Buffer, Message

from ..engine import Engine
from ..engine.pacing import pause_for_cut, write_paced
from ..storage.cuts import Cut
from ..storage.folder import Folder
from ..tables.refusals import Refusal
from . import builds
from .link import LEASE_SECONDS, TICK_SECONDS, Frame, Link

logger = logging.getLogger("paramserver")

# Below the standby's limit, so that a link that fails both ways does not change the primary.
_SILENT_SECONDS = 1.5
_STUCK_SECONDS = 10.0  # for a standby that sends heartbeats, but logs nothing
_MOST_UNSENT = 64 << 20


class Shipper:
    def __init__(self, engine: Engine, on_change: Callable[[], None]) -> None:
        self._engine, self._on_change = engine, on_change
        self.link = Link(self._receive, self._closed)
        self.id: str | None = None  # the standby's
        self.sent = self.acked = 0
        self.lease_until = 0.0
        # How many records replies may be ahead of the standby. It shrinks to 0, and stays there.
        self._slack = math.inf
        self._in_step_at = math.inf  # Replies from before the slack ended are ahead up to here.
        self._last_snapshot = self._last_sync = 0
        self._stuck = 0.0
        self._numbers = itertools.count()
        self._asked: dict[int, asyncio.Future[Message]] = {}
        self._catching_up: asyncio.Task[None] | None = None  # asyncio keeps no reference to it.

    @property
    def is_in_step(self) -> bool:
        return self.acked >= self._in_step_at

    @property
    def is_lost(self) -> bool:
        """A silent one may come back, which matters while the coordinator is down."""
        link = self.link
        return link.is_closed or link.silence > _SILENT_SECONDS or self._stuck > _STUCK_SECONDS

    def allows(self, position: int) -> bool:
        """Whether state up to this record may be shown."""
        if self._slack and self.link.unsent > _MOST_UNSENT:
            return False
        return self.acked + self._slack >= position

    def send(self, record: Sequence[Buffer]) -> None:
        if not self._last_snapshot:  # The snapshot will hold it.
            return
        self._send_numbered(Frame.RECORD, record)
        # Each write waits for two to be logged, so that even a slow standby catches up.
        self._narrow(self._slack - 1)

    def sync(self) -> None:
        if not self._slack and self._last_sync != self.sent:
            self._last_sync = self._send_numbered(Frame.SYNC)

    def note(self, note: Message) -> None:
        if self._last_snapshot:
            self.link.send(Frame.NOTE, 0, [orjson.dumps(note)])

    def ask(self, what: str) -> asyncio.Future[Message]:
        """The standby answers when it has come to this point of the log."""
        return self._ask(Frame.ASK, [what.encode()])

    def tick(self) -> None:
        self.link.tick()
        is_waited_for = self._last_snapshot <= self.acked < self.sent
        self._stuck = self._stuck + TICK_SECONDS if is_waited_for else 0.0
        self.ping()

    def ping(self) -> None:
        if self.id is not None:
            self.link.send(Frame.PING, time.monotonic_ns())

    def give_way(self) -> None:
        """A snapshot on its way would keep the tables in memory that a load replaces."""
        if self._last_snapshot and self._slack:
            self.link.close()

    async def send_tables(self) -> None:
        """Writes are paused, and stay so."""
        if self._last_snapshot and not self.link.is_closed:
            await self._send_snapshot(keeps_pause=True)

    async def _send_snapshot(self, keeps_pause: bool) -> None:
        engine = self._engine
        try:
            async with AsyncExitStack() if keeps_pause else await pause_for_cut(engine) as pause:
                number = self._last_snapshot = self._send_numbered(Frame.SNAPSHOT)
                folder = _StandbysFolder(partial(self._send_file, number))
                header = engine.beside_tables() | {"id": secrets.token_hex(8)}
                cut = Cut(engine.catalog.tables, None, with_open_round=True)
                await write_paced(engine, pause, cut, partial(cut.write, folder, 0, **header))
        except Exception as error:  # Whatever it is, the primary goes on without this standby.
            if not self.link.is_closed:
                logger.warning("the standby could not be sent a snapshot: %r", error)
            self.link.close()

    async def _send_file(self, snapshot: int, name: str, pieces: Sequence[Buffer]) -> None:
        await self._ask(Frame.FILE, [f"{snapshot} {name}\n".encode(), *pieces])

    def _send_numbered(self, kind: Frame, payload: Sequence[Buffer] = ()) -> int:
        self.sent += 1
        self.link.send(kind, self.sent, payload)
        return self.sent

    def _ask(self, kind: Frame, payload: Sequence[Buffer]) -> asyncio.Future[Message]:
        if self.link.is_closed:
            raise _gone()
        number = next(self._numbers)
        answer = self._asked[number] = asyncio.get_running_loop().create_future()
        self.link.send(kind, number, payload)
        return answer

    def _narrow(self, slack: float) -> None:
        if self._slack:
            self._slack = min(self._slack, slack)
            if not self._slack:
                self.sync()  # for the syncs that were left out
                self._in_step_at = self.sent

    def _receive(self, kind: Frame, number: int, payload: Buffer) -> None:
        if kind is Frame.ACK:
            self.acked, self._stuck = number, 0.0
            self._narrow(self.sent - number)
        elif kind is Frame.PONG:
            self.lease_until = number / 1e9 + LEASE_SECONDS
        elif kind is Frame.ANSWER and not (answer := self._asked.pop(number)).done():
            if "error" in (message := orjson.loads(payload)):
                answer.set_exception(Refusal("no_standby", f"the standby says: {message['error']}"))
            else:
                answer.set_result(message)
        elif kind is Frame.HELLO:
            hello = orjson.loads(payload)
            self.id = hello["id"]
            builds.compare(hello["build"])
            self._catching_up = asyncio.create_task(self._send_snapshot(keeps_pause=False))
        self._on_change()

    def _closed(self) -> None:
        asked, self._asked = self._asked, {}
        for answer in asked.values():
            if not answer.done():
                answer.set_exception(_gone())
        self._on_change()


def _gone() -> Refusal:
    return Refusal("no_standby", "the connection to the standby has ended")


class _StandbysFolder(Folder):
    """What a cut needs of a folder. The standby cleans up for itself."""

    def __init__(self, send: Callable[[str, Sequence[Buffer]], Coroutine[Any, Any, None]]) -> None:
        self._send, self._loop = send, asyncio.get_running_loop()

    def write(self, name: str, *pieces: Buffer) -> None:
        asyncio.run_coroutine_threadsafe(self._send(name, pieces), self._loop).result()

    def publish(self, name: str, content: bytes) -> None:
        self.write(name, content)

    def names(self) -> list[str]:
        return []

    def remove(self, names: list[str]) -> None:
        return None
