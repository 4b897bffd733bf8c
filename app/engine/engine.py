"""Commits calls, and has them run."""

import asyncio
import itertools
import logging
import os
import sys
import time
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager, suppress
from functools import partial
from typing import Any, NamedTuple

from paramserver.protocol.keys import RetryKey

from ..resources import usable_cpus
from ..settings import Settings
from ..storage import snapshots
from ..tables.base import Table
from ..tables.operation import Operation
from ..tables.plan import Plan, Result
from ..tables.refusals import Refusal
from ..threads import started_pool
from . import address_space
from .calls import Call, with_location
from .catalog import Catalog
from .idempotency import IdempotencyCache, KeyRecord, shape_of
from .log_writer import Flush, LogWriter
from .memory import Memory
from .scheduler import THREAD_COST, Scheduler
from .validation import Validator

logger = logging.getLogger("paramserver")

_TICK_SECONDS, _WARNING_SECONDS = 0.05, 60
SHUTTING_DOWN = Refusal("shutting_down", "the server is stopping; send the request again")


def still_loading() -> Refusal:
    return Refusal("not_ready", "the server is loading its tables; try again shortly")


class Execution(NamedTuple):
    results: list[Result]
    replayed: bool = False


class Engine:
    def __init__(self, settings: Settings) -> None:
        self.share, self.limits = settings.share, settings
        self.catalog = Catalog(settings, settings.share)
        self.validator = Validator(self.catalog)
        self.idempotency = IdempotencyCache(settings)
        self.memory = Memory(self.catalog, self.idempotency)
        self.scheduler = Scheduler()
        self.log_writer = LogWriter(settings.fsync == "always")
        self.ready = False
        self._stopping = False
        self._write_lock = asyncio.Lock()
        self._pauses = 0  # under way, or waiting their turn
        self._next_warning = 0.0

    @contextmanager
    def starting(self) -> Iterator[None]:
        """Recover inside. First it starts every thread that writes, syncs and snapshots need."""
        try:
            self.scheduler.start()
            snapshots.threads()
            blocking = started_pool(min(32, usable_cpus() + 4), "storage")
            asyncio.get_running_loop().set_default_executor(blocking)
            yield
        except MemoryError:
            detail = f"the server ran out of memory while recovering; {address_space.remedy()}"
            raise Refusal("out_of_memory", f"{detail}. Its data directory is intact") from None

    def check_ready(self) -> None:
        if not self.ready:
            raise still_loading()

    async def describe(self, name: str) -> Result:
        self.check_ready()
        return self.catalog[name].describe()

    async def listing(self) -> list[Result]:
        self.check_ready()
        return [self.catalog[name].describe() for name in sorted(self.catalog.tables)]

    async def execute(
        self, calls: Sequence[Call], key: RetryKey | None = None, max_values: int = sys.maxsize
    ) -> Execution:
        """Run `calls` in order, as one atomic step. If any is refused, none is applied.

        `max_values` bounds what they may read for their replies.
        """
        writes = [call for call in calls if call.operation.writes]
        if all(call.operation.repeatable for call in writes):
            key = None
        if writes and self._pauses:
            async with self._write_lock:  # Waiting in line keeps pauses from starving writes.
                pass
        self.check_ready()
        if not writes or self.memory.surely_fits(writes, key):
            begun = await self._begin(calls, writes, key, max_values)
        else:
            # At the limit every write comes this way, so excusing it would stop barriers' clocks.
            async with self.writes_paused(extend_deadlines=False):
                self.dry_run(calls, key, max_values)
                is_repeat = key is not None and self.idempotency.knows(key)
                measure = partial(self.memory.refusal, writes, key)
                if not is_repeat and (
                    refusal := await self.scheduler.compute(measure, THREAD_COST)
                ):
                    raise self._out_of_memory(refusal, writes)
                begun = await self._begin(calls, writes, key, max_values)

        if isinstance(begun, KeyRecord):
            outcome = await self._repeat(begun, calls, max_values)
        else:
            plans, done = begun
            outcome = Execution(done.result() if done.done() else await asyncio.shield(done))
            if len(plans) == 1 and plans[0].release is not None:
                outcome.results[0] |= await self._released(plans[0].release)
        if writes or any(type(call.operation) is Flush for call in calls):
            await self.conclude(calls, outcome)
        return outcome

    async def conclude(self, calls: Sequence[Call], outcome: Execution) -> None:
        """Log what calls that write or flush have done, and force it to disk if need be."""
        for call, result in zip(calls, outcome.results, strict=True):
            if (news := call.operation.news(result)) and not outcome.replayed:
                logger.info("table %r %s", call.table, news)
        flushes = [n for n, call in enumerate(calls) if type(call.operation) is Flush]
        if flushes or self.log_writer.always_sync:
            await self.log_writer.sync()
            for number in flushes:
                outcome.results[number]["durable"] = self.log_writer.log is not None

    def dry_run(self, calls: Sequence[Call], key: RetryKey | None, max_values: int) -> None:
        """Refuse what `execute` would refuse now, and change nothing."""
        self.check_ready()
        writes = [call for call in calls if call.operation.writes]
        if key is not None and writes and self.idempotency.find(key, _shape(writes)):
            calls = [call for call in calls if not call.operation.writes]
        self.validator.check(calls, max_values)

    async def commit(
        self, calls: Sequence[Call], key: RetryKey | None, max_values: int = sys.maxsize
    ) -> tuple[list[Plan], asyncio.Future[list[Result]]]:
        """Check, log and queue, without yielding. So every shard sees writes in the log's order."""
        checked = self.validator.check(calls, max_values)
        writes = [call for call in calls if call.operation.writes]
        # A repeat needs no record, so a full disk cannot deny what has already happened.
        if any(operation.writes and not operation.is_repeat(to) for operation, to in checked):
            self.log_writer.append(writes, key)
        on_fault = self._stop_if_logged if writes else _ignore
        try:
            plans = [_plan(*pair) for pair in checked]
        except Exception as error:
            on_fault(error)
            raise
        done = await self.scheduler.submit(plans, on_fault)
        if key is not None:
            record = KeyRecord(key.number, _shape(writes), done)
            self._keep_write_results(key, record, done, [call.operation.writes for call in calls])
            self.idempotency.remember(key.client, record)
        return plans, done

    @asynccontextmanager
    async def writes_paused(self, extend_deadlines: bool = True) -> AsyncIterator[None]:
        """Inside, no table changes. Reads go on."""
        self._pauses += 1
        try:
            async with self._write_lock:
                start = time.monotonic()
                await self.scheduler.drain()
                try:
                    yield
                finally:
                    for table in self.catalog.tables.values() if extend_deadlines else ():
                        table.extend_deadlines(time.monotonic() - start)
        finally:
            self._pauses -= 1

    async def run_timers(self) -> None:
        """Run the writes that tables ask for as time passes: timeouts, and expiry."""
        while True:
            await asyncio.sleep(_TICK_SECONDS)
            self.memory.watch()
            async with self._write_lock:  # in line, like any write
                if self.ready:
                    await self._run_timed_operations()

    def release_waiters(self) -> None:
        """Send away those who wait at barriers, now and from now on, so that requests drain."""
        self._stopping = True
        for table in self.catalog.tables.values():
            table.interrupt(SHUTTING_DOWN)

    async def _begin(
        self, calls: Sequence[Call], writes: Sequence[Call], key: RetryKey | None, max_values: int
    ) -> KeyRecord | tuple[list[Plan], asyncio.Future[list[Result]]]:
        if key is not None:
            if record := self.idempotency.find(key, _shape(writes)):
                return record
            self.idempotency.check_room(key)
        return await self.commit(calls, key, max_values)

    def _stop_if_logged(self, error: Exception) -> None:
        """A write is half applied. Only replaying the log can mend that, so nothing may see it."""
        if (log := self.log_writer.log) is None:
            return
        try:
            remedy = address_space.remedy() if isinstance(error, MemoryError) else "mend the cause"
            logger.critical(
                "stopping, since a logged write could not be applied (%r); %s, and start the "
                "server again, which will apply it",
                error,
                remedy,
                exc_info=error,
            )
            with suppress(OSError):
                log.sync()
        finally:
            os._exit(1)  # An orderly stop would first answer the requests under way.

    def _keep_write_results(
        self,
        key: RetryKey,
        record: KeyRecord,
        done: asyncio.Future[list[Result]],
        wrote: list[bool],
    ) -> None:
        def keep(_: object) -> None:
            if not done.cancelled() and done.exception() is None:
                record.results = list(itertools.compress(done.result(), wrote))
                self.memory.note_results(key, record.results)

        if done.done():
            keep(done)
        else:
            done.add_done_callback(keep)

    def _out_of_memory(self, refusal: Refusal, writes: Sequence[Call]) -> Refusal:
        if time.monotonic() > self._next_warning:
            self._next_warning = time.monotonic() + _WARNING_SECONDS
            logger.warning("refusing writes: %s", refusal.detail)
        name, operation = max(writes, key=self.memory.most_growth)
        return with_location(refusal, name, operation.op)

    async def _run_timed_operations(self) -> None:
        for table in self.catalog.tables.values():
            if (operation := table.timed_operation(time.monotonic())) is not None:
                try:
                    await self.commit([Call(table.name, operation)], None)
                except Refusal as refusal:
                    table.interrupt(refusal)

    async def _released(self, release: asyncio.Future[Result | Refusal]) -> Result:
        outcome: Result | Refusal = SHUTTING_DOWN
        if release.done() or not self._stopping:
            outcome = await asyncio.shield(release)
        if isinstance(outcome, Refusal):
            raise Refusal(outcome.code, outcome.detail, **outcome.facts)  # one for each caller
        return outcome

    async def _repeat(self, record: KeyRecord, calls: Sequence[Call], max_values: int) -> Execution:
        """The first attempt's write results, among fresh reads."""
        if isinstance(running := record.results, asyncio.Future):
            await asyncio.wait([running])  # which ends after the memo has taken its results
            running.result()
        assert isinstance(record.results, list)
        reads = [call for call in calls if not call.operation.writes]
        first = iter(record.results)
        fresh = iter((await self.execute(reads, None, max_values)).results)
        results = [next(first if call.operation.writes else fresh) for call in calls]
        return Execution(results, replayed=True)


def _shape(writes: Sequence[Call]) -> str:
    # The record that ends a transaction names no table, and is no part of what the caller sent.
    return shape_of(*[f"{table}/{operation.op}" for table, operation in writes if table])


def _ignore(error: Exception) -> None:
    """A read that fails has changed nothing."""


def _plan(operation: Operation[Any], target: Any) -> Plan:
    if not isinstance(target, Table):
        return operation.plan(target)
    target.version += operation.writes and not operation.is_repeat(target)
    plan = operation.plan(target)
    result, epoch = plan.result, target.epoch
    plan.result = lambda: result() | {"epoch": epoch}
    return plan
