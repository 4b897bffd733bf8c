"""The lead's work for barriers: making sure that every server follows each decision."""

import asyncio
import time
from collections.abc import Collection

from paramserver.protocol.wire import Message

from ..engine import Call, Engine
from ..engine.calls import to_record
from ..tables.barrier import BarrierTable
from ..tables.barrier.operations import Follow
from ..tables.barrier.table import Decision
from ..tables.refusals import Refusal
from .peers import Peers

_BYTES_A_REQUEST = 1 << 20
_WATCH_SECONDS, _TICK_SECONDS = 0.25, 0.05
_POUR_SECONDS, _PING_SECONDS = 20.0, 1.0


class RoundBroadcaster:
    def __init__(self, engine: Engine, peers: Peers) -> None:
        self._engine = engine
        self._peers = peers
        self._attempts: dict[BarrierTable, asyncio.Task[Refusal | None]] = {}

    async def broadcast(self, barrier: BarrierTable) -> None:
        """Return once every server has followed its decisions so far. Callers share requests."""
        latest = barrier.decided
        while barrier.unsent and barrier.unsent[0].number <= latest:
            if barrier not in self._attempts:
                self._attempts[barrier] = asyncio.create_task(self._attempt(barrier))
            if refusal := await asyncio.shield(self._attempts[barrier]):
                raise refusal.within(f"barrier {barrier.name!r}")

    async def broadcast_all(self, names: Collection[str] | None) -> None:
        for barrier in self._barriers():
            if names is None or barrier.name in names:
                await self.broadcast(barrier)

    async def resend(self) -> None:
        """Resend unacknowledged decisions."""
        while True:
            await asyncio.sleep(_WATCH_SECONDS)
            for barrier in self._barriers():
                try:
                    await self.broadcast(barrier)
                except Refusal:  # Workers that are held up by this are not late.
                    barrier.restart_clock()

    async def watch_servers(self) -> None:
        """Stop barriers timing out while a server is down, silent or failing over."""
        while True:
            await asyncio.sleep(_WATCH_SECONDS)
            for barrier in self._barriers():
                if self._engine.catalog.is_locked(barrier.name):
                    barrier.restart_clock()
            if any(barrier.waited_seconds() > _WATCH_SECONDS for barrier in self._barriers()):
                try:
                    if any(reply.get("waits_for_store") for reply in await self._ping()):
                        for barrier in self._barriers():
                            barrier.restart_clock()
                except Refusal as refusal:
                    for barrier in self._barriers():
                        barrier.interrupt(refusal)  # They call again, and the clock starts afresh.

    async def _ping(self) -> list[Message]:
        """A server that keeps this waiting keeps the workers waiting too, so their clocks stop."""
        ping = asyncio.create_task(self._peers.ask_others("ping", {}, _PING_SECONDS))
        try:
            while True:
                start = time.monotonic()
                await asyncio.wait([ping], timeout=_TICK_SECONDS)
                for barrier in self._barriers():
                    barrier.extend_deadlines(time.monotonic() - start)
                if ping.done():
                    return ping.result()
        finally:
            ping.cancel()

    async def _attempt(self, barrier: BarrierTable) -> Refusal | None:
        decisions = _first_request(barrier.unsent)
        follows = [Follow.model_construct(epoch=barrier.epoch, decision=d) for d in decisions]
        message = {"ops": to_record([Call(barrier.name, follow) for follow in follows])}
        try:
            if self._engine.log_writer.always_sync:
                await self._engine.log_writer.sync()
            await self._peers.ask_others("follow", message, _POUR_SECONDS)
        except Refusal as refusal:
            return refusal
        finally:
            del self._attempts[barrier]
        del barrier.unsent[: len(decisions)]
        return None

    def _barriers(self) -> list[BarrierTable]:
        tables = self._engine.catalog.tables.values()
        return [table for table in tables if isinstance(table, BarrierTable)]


def _first_request(decisions: list[Decision]) -> list[Decision]:
    """As many as are sure to fit in a message's header, and at least one."""
    size = 0
    for count, decision in enumerate(decisions):
        workers = len(decision.discarded) + len(decision.members or ())
        size += 512 + 6 * workers + 192 * len(decision.factors or ())
        if count and size > _BYTES_A_REQUEST:
            return decisions[:count]
    return decisions[:]
