"""Being primary: holding replies until they are safe, and keeping the record true."""

import asyncio
import logging
import time
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import NamedTuple

from paramserver.protocol.wire import Buffer, Message

from ..engine import Engine
from ..engine.pacing import pause_for_cut
from ..engine.replication import Replication
from ..tables.barrier import BarrierTable
from ..tables.refusals import Refusal
from .coordinators.base import Unreachable
from .digesting import start_digests
from .link import TICK_SECONDS, Frame, Link
from .record import Reading, Record, Register
from .shipper import Shipper

logger = logging.getLogger("paramserver")

_POLL_SECONDS, _RETRY_SECONDS = 0.5, 0.1
_ALONE_SECONDS = 3.0  # for which a copy without a standby goes on after it has read the record
_DRAIN_SECONDS, _FAREWELL_SECONDS = 0.1, 1.0


class _Waiter(NamedTuple):
    position: int
    began_at: float
    is_confirmed: asyncio.Future[bool]


class Primary(Replication):
    def __init__(self, engine: Engine, register: Register, claim: Reading) -> None:
        assert claim.record is not None
        self._engine, self._register, self._record = engine, register, claim.record
        self.term = claim.record.term
        self._shipper: Shipper | None = None
        # From before the swap that lists the standby until after the one that takes it out.
        self._may_be_listed = False
        self._alone_until = claim.asked_at + _ALONE_SECONDS
        self._waiters: deque[_Waiter] = deque()
        self._requests = 0
        self._record_is_due = asyncio.Event()
        self._has_resigned = False
        self.expects_loss = False  # of its standby

    @property
    def is_in_sync(self) -> bool:
        shipper, listed = self._shipper, self._record.ids[self._register.other]
        return bool(listed and shipper and shipper.id == listed and not shipper.is_lost)

    @property
    def behind(self) -> int | None:
        return self._shipper.sent - self._shipper.acked if self._shipper else None

    def stranded(self) -> str | None:
        """Why it cannot answer, if it cannot."""
        if (trouble := self._register.trouble) is None:
            return None
        if self._may_be_listed and self._shipper is not None:
            is_alone = self._shipper.is_lost
        else:
            is_alone = time.monotonic() > self._alone_until
        if not is_alone:
            return None
        return (
            "this copy has no standby in step and cannot reach the coordinator, so it cannot tell "
            f"whether it is still primary: {trouble}"
        )

    def reason(self) -> str | None:
        """Why the pair is not in step."""
        if self.is_in_sync:
            return None
        if self._shipper is None or self._shipper.is_lost:
            return self.stranded() or "no standby is connected"
        return self.stranded() or "the standby is catching up"

    async def run(self) -> None:
        """Return when another copy is primary."""
        ticking = asyncio.create_task(self._tick())
        try:
            while True:
                self._record_is_due.clear()
                try:
                    if not await self._update_record():
                        return
                except Unreachable:
                    await asyncio.sleep(_RETRY_SECONDS)
                    continue
                self._review()
                with suppress(TimeoutError):
                    async with asyncio.timeout(_POLL_SECONDS):
                        await self._record_is_due.wait()
        finally:
            ticking.cancel()

    def accept(self, job: str) -> Link:
        """A standby gives up its data for a snapshot, so it must be out of the record by now."""
        if job != self._record.job:
            raise Refusal("wrong_server", "the copies have different --coordinator records")
        if self._shipper is not None or self.stranded():
            raise Refusal("not_ready", "the primary has not yet given up its last standby")
        self._shipper = Shipper(self._engine, self._review)
        return self._shipper.link

    @contextmanager
    def answering(self) -> Iterator[None]:
        self._requests += 1
        try:
            yield
        finally:
            self._requests -= 1

    async def resign(self, planned: bool) -> None:
        """Let the requests under way finish if that is quick, then confirm nothing more."""
        deadline = time.monotonic() + _DRAIN_SECONDS
        try:
            while planned and self._requests and time.monotonic() < deadline:  # noqa: ASYNC110
                await asyncio.sleep(0.002)
            self._has_resigned = True
            self._review()
            if (shipper := self._shipper) is not None and not shipper.is_lost:
                shipper.link.send(Frame.RESIGN, planned)
                # The standby closes. Closing here could reset the link before it has read that.
                deadline = time.monotonic() + _FAREWELL_SECONDS
                while not shipper.is_lost and time.monotonic() < deadline:  # noqa: ASYNC110
                    await asyncio.sleep(0.01)
        finally:
            self._has_resigned = True
            self._drop_standby()

    def send(self, record: Sequence[Buffer], may_change: bool) -> None:
        if self._shipper is not None and not self._has_resigned:
            self._shipper.send([b"".join(record)] if may_change else record)

    def sync(self) -> None:
        if self._shipper is not None:
            self._shipper.sync()

    async def confirm(self, began_at: float | None = None) -> None:
        """A read is not stale if the lease covers the time at which its request `began_at`."""
        shipper, began_at = self._shipper, began_at or time.monotonic()
        position = shipper.sent if shipper else 0
        if self._allows(position, began_at):
            return
        waiter = _Waiter(position, began_at, asyncio.get_running_loop().create_future())
        self._waiters.append(waiter)
        if shipper is not None and began_at >= self._lease_until():
            shipper.ping()
        self._review()
        if not await waiter.is_confirmed:
            why = self.stranded() or "this copy has stopped being primary"
            detail = f"{why}. A write may have been applied; send it again with the same key"
            raise Refusal("unconfirmed", detail)

    def before_load(self) -> None:
        if self._shipper is not None:
            self._shipper.give_way()

    async def after_load(self) -> None:
        self.before_load()
        if self._shipper is not None:
            await self._shipper.send_tables()

    async def erase_history(self) -> None:
        await self._in_sync().ask("erase")

    async def check_standby(self) -> None:
        """Refuse unless the standby could take over now."""
        await self._in_sync().ask("coordinator")

    async def digests(self) -> list[Message]:
        """This copy's and the standby's, at one point of the log."""
        async with await pause_for_cut(self._engine) as pause:
            theirs = self._in_sync().ask("digests")
            return list(await asyncio.gather(start_digests(self._engine, pause), theirs))

    def _in_sync(self) -> Shipper:
        if self._shipper is None or not self.is_in_sync:
            raise Refusal("no_standby", f"there is no standby in step: {self.reason()}")
        return self._shipper

    def _lease_until(self) -> float:
        if self._may_be_listed and self._shipper is not None:
            return self._shipper.lease_until
        return self._alone_until

    def _allows(self, position: int, began_at: float) -> bool:
        if self._has_resigned or began_at >= self._lease_until():
            return False
        return self._shipper is None or self._shipper.allows(position)

    def _review(self) -> None:
        """Act on whatever has changed: the link, the lease or the record."""
        shipper, waiters = self._shipper, self._waiters
        if shipper is not None and shipper.is_lost and not self._may_be_listed:
            self._drop_standby()
            return
        if shipper is not None and (shipper.is_lost or shipper.is_in_step > self._may_be_listed):
            self._record_is_due.set()
        is_hopeless = bool(waiters) and (self._has_resigned or self.stranded() is not None)
        while waiters:
            is_confirmed = self._allows(waiters[0].position, waiters[0].began_at)
            if not is_confirmed and not is_hopeless:
                break
            if not (future := waiters.popleft().is_confirmed).done():
                future.set_result(is_confirmed)

    def _drop_standby(self) -> None:
        shipper, self._shipper, self._may_be_listed = self._shipper, None, False
        # The next standby's numbers start again.
        self._waiters = deque(waiter._replace(position=0) for waiter in self._waiters)
        if shipper is not None:
            shipper.link.close()
        self._review()

    async def _tick(self) -> None:
        while True:
            start = time.monotonic()
            await asyncio.sleep(TICK_SECONDS)
            if self._shipper is not None:
                self._shipper.tick()
            self._review()
            is_held_up = bool(self._waiters) and self._waiters[0].began_at < start
            if is_held_up or start >= self._lease_until():
                self._engine.extend_deadlines(time.monotonic() - start)

    async def _update_record(self) -> bool:
        """List a standby that is in step, and take out one that is lost. False if deposed."""
        register = self._register
        reading = await register.read()
        found = reading.record
        if found is None:
            # Without a lease, another copy may have been primary before the record was lost.
            if time.monotonic() >= self._lease_until():
                return False
        elif not self._is_own_term(found):
            return False
        shipper = self._shipper
        id = shipper.id if shipper and shipper.is_in_step and not shipper.is_lost else None
        wanted = register.with_standby(self._record, id)
        # Even if the record lacks the standby, an earlier swap that lists it may be on its way.
        is_dropping = self._may_be_listed and id is None
        self._may_be_listed |= id is not None
        if found is None or found.ids != wanted.ids or is_dropping:  # noqa: SIM102
            if not await register.swap(reading, wanted):
                self._record_is_due.set()
                return True
        if id is None:
            self._alone_until = reading.asked_at + _ALONE_SECONDS
        self._note_change(wanted)
        if is_dropping:
            self._drop_standby()
        return True

    def _is_own_term(self, record: Record) -> bool:
        is_same = (record.job, record.term) == (self._record.job, self.term)
        return is_same and self._register.is_listed(record)

    def _note_change(self, record: Record) -> None:
        if record.ids != self._record.ids and all(record.ids):
            logger.info("the standby is in step")
        elif record.ids != self._record.ids and not self.expects_loss:
            logger.warning("the standby is lost, so this copy goes on alone")
        self._record = record
        if self._shipper is not None:
            followed = {
                name: table.unsent[0].number - 1 if table.unsent else table.decided
                for name, table in self._engine.catalog.tables.items()
                if isinstance(table, BarrierTable)
            }
            self._shipper.note({"record": record.model_dump(), "followed": followed})
