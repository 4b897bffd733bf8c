"""One copy of a rank, from start to stop: standby, then perhaps primary, then standby again."""

import asyncio
import gc
import logging
import secrets
import time
from collections.abc import Callable
from contextlib import suppress

from paramserver.protocol.wire import Message

from ..engine import Service
from ..engine.replay import end_replay
from ..engine.service import Standing
from ..settings import Settings
from ..storage import Damaged, data_dir
from ..tables.refusals import Refusal
from .coordinators import open_coordinator
from .coordinators.base import Unreachable
from .link import TICK_SECONDS, Link, LinkRefused
from .other_copy import CopyState, OtherCopy
from .primary import Primary
from .record import Reading, Record, Register
from .standby import Standby

logger = logging.getLogger("paramserver")

_POLL_SECONDS = 0.1
# A listed copy that has just started lets the other, which may be running and newer, go first.
_GRACE_AS_PRIMARY, _GRACE_AS_STANDBY = 1.0, 3.0
_LONGEST_BACKOFF = 30.0
_SWITCHOVER_SECONDS, _HAND_OVER_SECONDS = 5.0, 1.0


class Pair:
    """A primary cannot undo writes that its successor lacks, so it goes on with a new service."""

    def __init__(self, settings: Settings, new_service: Callable[[], Service]) -> None:
        assert settings.data_dir is not None
        self._directory, self._new_service = settings.data_dir, new_service
        try:
            coordinator = open_coordinator(settings)
        except (ValueError, OSError) as error:
            raise Refusal("invalid_input", f"--coordinator: {error}") from None
        self.service = new_service()
        self._register = Register(coordinator, settings.copy_ or 0, self._directory)
        self.other = OtherCopy(settings)
        self.primary: Primary | None = None
        self.started = asyncio.Event()
        self.changed = asyncio.Event()  # set, and replaced, whenever the role changes
        self.is_stopping = False
        self._standby: Standby | None = None
        self._serving: asyncio.Task[None] | None = None
        self._switchover = asyncio.Event()
        self._waits_for = "this copy is starting"
        self._backoff = 0.0

    async def run(self) -> None:
        while True:
            if claim := await self._stand_by():
                await self._lead(claim)
            if self.is_stopping:
                await asyncio.Future()  # until `stop`
            await self._start_afresh()

    def reason(self) -> str | None:
        """Why the pair is not in step."""
        if self.primary is not None:
            return self.primary.reason()
        if self._standby is None:
            return self.stranded() or self._waits_for
        if self._standby.has_lost_primary:
            return self.stranded() or "this copy has lost its primary"
        return None if self._standby.is_listed else "this copy is catching up"

    def stranded(self) -> str | None:
        """For a copy that is not primary: why it cannot find out who is."""
        has_primary = self._standby is not None and not self._standby.has_lost_primary
        if has_primary or (trouble := self._register.trouble) is None:
            return None
        return f"this copy has no primary, and cannot reach the coordinator: {trouble}"

    def check_ready(self) -> None:
        if self.primary is not None:
            self.service.check_ready()
        if reason := self.primary.stranded() if self.primary else self.reason():
            raise Refusal("not_ready", reason)

    def standing(self) -> Standing:
        if self.primary is not None:
            return self.service.standing()
        return Standing("standby", self._standby.lag_seconds() if self._standby else None)

    def describe(self) -> Message:
        record, reason = self._register.latest, self.reason()
        return {
            "term": record and record.term,
            "primary": record and record.primary,
            "in_sync": reason is None,
            "behind": self.primary and self.primary.behind,
            "reason": reason,
            "last_failover": record and record.failover and record.failover.model_dump(),
        }

    async def state(self) -> CopyState:
        register = self._register
        own, has_data = register.identity, await self._has_data()
        age = [own.term, own.was_primary] if has_data else [0, False]
        is_primary, is_first = self.primary is not None, register.copy == 0
        lacks_record = register.has_read and register.latest is None
        return CopyState(own.id, [is_primary, has_data, *age, is_first], lacks_record)

    def accept(self, job: str) -> Link:
        if self.primary is None or not self.service.started.is_set():
            raise Refusal("not_ready", "it is not serving as primary yet")
        return self.primary.accept(job)

    async def digests(self) -> Message:
        own, theirs = (each["tables"] for each in await self._as_primary().digests())
        return {
            "equal": own == theirs,
            "copies": [theirs, own] if self._register.copy else [own, theirs],
        }

    async def switch_over(self, to: int, seconds: float = _SWITCHOVER_SECONDS) -> None:
        primary = self._as_primary()
        if to == self._register.copy:
            await primary.confirm()
            return
        await primary.check_standby()
        if self.primary is primary:
            self._switchover.set()
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            await asyncio.sleep(TICK_SECONDS)
            with suppress(Unreachable):
                if (record := (await self._register.read()).record) and record.primary == to:
                    return
        raise Refusal("no_primary", f"copy {to} has not taken over; its log says why")

    async def hand_over(self) -> None:
        """Before a stop, so that training does not notice it."""
        if self.is_stopping:  # with the other copy
            return
        self.is_stopping = True
        with suppress(Refusal, TimeoutError):
            async with asyncio.timeout(2 * _HAND_OVER_SECONDS):
                await self.switch_over(self._register.other, _HAND_OVER_SECONDS)

    def stop_with_other_copy(self) -> None:
        """So neither takes over, nor warns that it is alone. Any thread may call this."""
        self.is_stopping = True
        if (primary := self.primary) is not None:
            primary.expects_loss = True

    def release_waiters(self) -> None:
        self.is_stopping = True
        self.service.release_waiters()

    async def stop(self, running: asyncio.Task[None]) -> None:
        running.cancel()
        await asyncio.wait([running])
        await self.service.stop(self._serving)
        await self.other.close()
        await self._register.coordinator.close()

    async def _stand_by(self) -> Reading | None:
        """Gives the claim that has made this copy primary, or None if it must start afresh."""
        began_at = time.monotonic()
        while not self.is_stopping:
            try:
                reading = await self._register.read()
                if await self._may_claim(reading.record, time.monotonic() - began_at):
                    return await self._claim_from_disk(reading)
                if reading.record and (standby := await self._connect(reading.record)):
                    return await self._follow(standby, reading.record)
            except Unreachable:
                pass
            except LinkRefused as error:
                self._wait_for(f"this copy is not in step, and waits for {self.other.url}: {error}")
            if stranded := self.stranded():
                self._wait_for(stranded)
            await asyncio.sleep(_POLL_SECONDS)
        return None

    async def _may_claim(self, record: Record | None, waited: float) -> bool:
        register = self._register
        if record is None:
            if (theirs := await self.other.state()) is not None:
                if theirs.lacks_record:
                    return (await self.state()).precedence > theirs.precedence
                # With a record each, both would be primary. At first, it may only be a new record.
                if waited > _GRACE_AS_STANDBY and (await register.read()).record is None:
                    raise LinkRefused(
                        "this copy's coordinator has no record of the rank, but the other's has "
                        "one, or does not answer; give both the same --coordinator"
                    )
                return False
            if register.copy == 0 and register.identity.job is None:
                return True
            self._wait_for(f"the coordinator has no record, and {self.other.url} does not answer")
            return False
        if not register.is_listed(record):
            return False
        if record.ids[register.other] is None:
            return True
        grace = _GRACE_AS_PRIMARY if record.primary == register.copy else _GRACE_AS_STANDBY
        return waited > grace

    async def _claim_from_disk(self, reading: Reading) -> Reading | None:
        """It recovers first, so that a damaged copy does not shut out a sound one."""
        register = self._register
        self._waits_for = "this copy is loading its tables"
        await self.service.recover()
        if reading.record is None:
            await register.remember(id=secrets.token_hex(8))
        while not self.is_stopping:
            try:
                now = await register.read()
                if not (register.is_listed(now.record) if now.record else reading.record is None):
                    return None
                if claim := await register.claim(now):
                    return claim
            except Unreachable:
                await asyncio.sleep(_POLL_SECONDS)
        return None

    async def _connect(self, record: Record) -> Standby | None:
        register = self._register
        if register.is_listed(record):  # A primary takes a standby only after swapping it out.
            return None
        forget = f"remove the record ({register.coordinator.how_to_forget})"
        if register.identity.job != record.job and await self._has_data():
            raise Refusal(
                "wrong_server",
                f"{self._directory} holds data that is not this pair's, and a standby would "
                f"overwrite it. Empty it; or, to serve it, stop both copies, empty the other's "
                f"directory, and {forget}",
            )
        listed, theirs = record.ids[register.other], await self.other.state()
        if listed is None or (theirs is not None and theirs.id != listed):
            # The other may just have been listed anew, and this record be out of date.
            if (await register.read()).record == record:
                self._wait_for(
                    "the data of the copies that were in step is gone. Bring it back; or, to go "
                    f"on from whatever the copies have now, {forget}. If this is a new job, give "
                    "it a --coordinator of its own"
                )
            return None
        standby = Standby(self.service, register, self._directory)
        await self.other.connect(standby.link, record.job)
        return standby

    async def _follow(self, standby: Standby, record: Record) -> Reading | None:
        logger.info("this copy is the standby of %s, and is catching up", self.other.url)
        claim, applying = None, None
        try:
            self._standby = standby
            await self._register.remember(
                id=secrets.token_hex(8), job=record.job, was_primary=False
            )
            applying = asyncio.create_task(standby.run())
            claim = await self._watch(standby, applying)
            standby.link.close()
            await applying
            await asyncio.sleep(standby.lease_until - time.monotonic() if claim else 0)
        except (Refusal, Damaged, OSError) as error:
            logger.error("this copy cannot follow its primary: %s", error)
            self._waits_for, claim = f"this copy could not follow its primary: {error}", None
            standby.is_listed = False
        finally:
            standby.link.close()
            if applying is not None:
                await asyncio.wait([applying])
        # Each attempt costs the primary a snapshot.
        longer = min(2 * self._backoff + _POLL_SECONDS, _LONGEST_BACKOFF)
        self._backoff = 0 if standby.is_listed else longer
        return claim

    async def _watch(self, standby: Standby, applying: asyncio.Task[None]) -> Reading | None:
        """Until the primary is lost, and the record has said which copy goes on."""
        register = self._register
        while not self.is_stopping:
            await asyncio.wait([applying], timeout=TICK_SECONDS)
            if applying.done():
                applying.result()  # A copy that has failed does not take over.
            if not standby.has_lost_primary:
                if standby.is_listed:
                    self.started.set()
                continue
            try:
                reading = await register.read()
                if reading.record is None or not register.is_listed(reading.record):
                    return None
                # If the coordinator was down, the primary may have come back meanwhile.
                if standby.has_lost_primary and (
                    claim := await register.claim(reading, standby.was_asked)
                ):
                    return claim
            except Unreachable:
                await asyncio.sleep(_POLL_SECONDS)
        return None

    async def _lead(self, claim: Reading) -> None:
        assert claim.record is not None
        # Before any write, since the term decides which copy goes on if the record is lost.
        with suppress(OSError):  # A full disk must not keep reads from being served.
            await self._register.remember(
                job=claim.record.job, term=claim.record.term, was_primary=True
            )
        service, engine = self.service, self.service.engine
        was_standby, self._standby = self._standby is not None, None
        primary = engine.log_writer.replication = Primary(engine, self._register, claim)
        end_replay(engine)
        serving = self._serving = asyncio.create_task(
            service.serve() if was_standby else service.open()
        )
        self._switchover.clear()
        self._backoff = 0
        tasks = [
            asyncio.create_task(each)
            for each in (primary.run(), self._switchover.wait(), self._announce())
        ]
        try:
            await asyncio.sleep(0)  # for `serve` to make the engine ready
            self._set_primary(primary)
            level = logging.WARNING if claim.record.term > 1 else logging.INFO
            logger.log(level, "this copy is primary, in term %d", claim.record.term)
            done, _ = await asyncio.wait([serving, *tasks[:2]], return_when=asyncio.FIRST_COMPLETED)
            for task in done:
                task.result()
            logger.warning("this copy is no longer primary")
        finally:
            self._waits_for = "this copy has just stopped being primary"
            self._set_primary(None)
            service.release_waiters()
            for task in tasks:  # first, or it would swap out the standby that is taking over
                task.cancel()
            await primary.resign(planned=self._switchover.is_set())

    async def _announce(self) -> None:
        await self.service.started.wait()
        self.started.set()

    async def _start_afresh(self) -> None:
        old, serving, self._serving, self._standby = self.service, self._serving, None, None
        with suppress(Refusal):  # A log that cannot be forced to disk is about to be replaced.
            await old.stop(serving)
        old.engine.catalog.tables.clear()
        self.service = self._new_service()
        del old, serving
        gc.collect()  # The old tables must be freed before a snapshot arrives.
        await asyncio.sleep(self._backoff)

    def _as_primary(self) -> Primary:
        if self.primary is None:
            raise Refusal("no_primary", "this copy has just stopped being primary; try again")
        return self.primary

    def _set_primary(self, primary: Primary | None) -> None:
        self.primary = primary
        self.changed.set()
        self.changed = asyncio.Event()

    def _wait_for(self, reason: str) -> None:
        if reason != self._waits_for:
            logger.warning("%s", reason)
        self._waits_for = reason

    async def _has_data(self) -> bool:
        return await asyncio.to_thread(data_dir.has_writes, self._directory)
