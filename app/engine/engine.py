"""The path of every call: check it, log it, queue it on its shards, and wait for its result."""

import asyncio
import itertools
import logging
import sys
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Sequence
from contextlib import asynccontextmanager, closing
from functools import partial
from typing import Any, NamedTuple

from paramserver.protocol.layout import Share
from paramserver.protocol.retry_keys import RetryKey
from paramserver.protocol.splitting import PART_VERSION

from ..settings import Settings
from ..tables.base import Table
from ..tables.operation import CheckedCall
from ..tables.plan import THREAD_COST, Plan, Result
from ..tables.refusals import Refusal
from ..tables.rewrite import Rewrite
from .calls import Call, with_location
from .catalog import Catalog
from .fetches import Fetches, Refuses
from .idempotency import KeyRecord, after_writes, shape_of
from .log_writer import LogWriter
from .memory import Memory
from .placing import SPLIT_FOR, resized
from .remainders import Repeat, remainder
from .replication import Replication
from .rewrites import Rewrites
from .scheduler import Scheduler
from .validation import Checked, Validator

logger = logging.getLogger("paramserver")

_WARNING_SECONDS = 60
SHUTTING_DOWN = Refusal("shutting_down", "the server is stopping; send the request again")
Reserve = Callable[[int], None]


def still_loading() -> Refusal:
    return Refusal("not_ready", "the server is loading its tables; try again shortly")


class Execution(NamedTuple):
    results: list[Result]
    replayed: bool = False

    def message(self) -> Result:
        return {"results": self.results} | ({"replayed": True} if self.replayed else {})


class Commit(NamedTuple):
    """Calls that are logged and queued. They run to their end, whoever waits for them."""

    calls: list[CheckedCall]
    plans: list[Plan]
    done: asyncio.Future[list[Result]]


class Engine:
    purge: Callable[[Collection[str]], Awaitable[dict[str, list[str]]]]  # set by its service

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.catalog = Catalog(settings, settings.share)
        self.validator = Validator(self.catalog)
        self.idempotency = self.catalog.idempotency
        self.rewrites = Rewrites(self.catalog.tables)
        self.memory = Memory(self.catalog, self.idempotency, self.rewrites)
        self.scheduler = Scheduler()
        self.log_writer = LogWriter(settings.fsync == "always")
        self.ready = False
        self.waits_for_store = False  # whether a save is holding writes back
        self._stopping = False
        self._write_lock = asyncio.Lock()
        self._pauses = 0  # under way, or waiting their turn
        self._next_warning = 0.0

    @property
    def share(self) -> Share:
        return self.catalog.context.share

    @property
    def replication(self) -> Replication:
        return self.log_writer.replication

    def check_ready(self) -> None:
        if not self.ready:
            raise still_loading()

    async def describe(self, name: str) -> Result:
        await self.rewrites.wait_for([name], writes=False)
        self.check_ready()
        description = self.catalog[name].describe()
        await self.log_writer.written()
        return description

    async def listing(self) -> list[Result]:
        self.check_ready()
        descriptions = [self.catalog[name].describe() for name in sorted(self.catalog.tables)]
        await self.log_writer.written()
        return descriptions

    async def execute(
        self,
        calls: Sequence[Call],
        key: RetryKey | None = None,
        max_values: int = sys.maxsize,
        reserve: Reserve | None = None,
    ) -> Execution:
        """Run `calls` in order, as one atomic step. If any is refused, none is applied.

        `max_values` bounds what they may read for their replies. `reserve` is told how many values
        that will be, and may refuse.
        """
        fetches = self.fetches("all")
        try:
            execution = await self._execute(calls, key, max_values, reserve, fetches)
        finally:
            if fetches is not None:
                fetches.close()
        if purged := {call.table for call in calls if call.operation.purges}:
            holding = await self.purge(purged)
            results = [
                result | {"checkpoints": holding[call.table]} if call.operation.purges else result
                for call, result in zip(calls, execution.results, strict=True)
            ]
            return execution._replace(results=results)
        return execution

    async def _execute(
        self,
        calls: Sequence[Call],
        key: RetryKey | None,
        max_values: int,
        reserve: Reserve | None,
        fetches: Fetches | None,
    ) -> Execution:
        writes = [call for call in calls if call.operation.writes]
        if key is not None and all(call.operation.repeatable for call in writes):
            key = None
        if self.rewrites.running or (writes and self._pauses):
            await self.wait_for_turn(calls, bool(writes))
        checked = self._check(calls, key, max_values)
        if checked is None:
            return await self._repeat(calls, key, max_values, reserve)
        if reserve is not None and checked.values:
            reserve(checked.values)
        if fetches is not None and await fetches.had_to_wait(checked.calls):
            return await self._execute(calls, key, max_values, None, fetches)
        if not writes or self.memory.surely_fits(checked.writes, key):
            return Execution(await self.results(await self.commit(checked, key, fetches)))
        # At the limit every write comes this way, and barriers must still time out.
        commit = None
        async with self.writes_paused(extend_deadlines=False, beside_rewrites=True):
            if not self.rewrites.in_way_of(calls):
                checked = await self.check_exactly(calls, key, max_values)
                if checked and (fetches is None or fetches.are_for(checked.calls)):
                    commit = await self.commit(checked, key, fetches)
        if not commit:  # A duplicate was committed while this one waited, or a table was replaced.
            return await self.execute(calls, key, max_values)
        return Execution(await self.results(commit))

    def dry_run(self, calls: Sequence[Call], key: RetryKey | None, max_values: int) -> None:
        """Refuse what `execute` would refuse now, memory aside, and change nothing."""
        if self._check(calls, key, max_values) is None:
            with after_writes():
                self.validator.check([c for c in calls if not c.operation.writes], max_values)

    async def check_exactly(
        self, calls: Sequence[Call], key: RetryKey | None, max_values: int
    ) -> Checked | None:
        """Check, and measure the memory. Gives None for a repeat. Writes must be paused."""
        checked = self._check(calls, key, max_values)
        if checked is not None and (writes := checked.writes):
            measure = partial(self.memory.refusal, writes, key)
            if refusal := await self.scheduler.compute(measure, THREAD_COST):
                raise self._out_of_memory(refusal, writes)
        return checked

    async def check_rows(self, calls: Sequence[Call]) -> None:
        """Refuse what `execute` would for the sake of rows on disk, and change nothing."""
        if (fetches := self.fetches("all")) is not None:
            with closing(fetches):
                await fetches.had_to_wait(self.validator.check(calls, sys.maxsize).calls)

    async def commit(
        self, checked: Checked, key: RetryKey | None, fetches: Fetches | None = None
    ) -> Commit:
        """Log and queue, without yielding. So every shard sees writes in the log's order."""
        writes = checked.writes
        # A repeat needs no record, so a full disk cannot deny what has already happened.
        is_new = writes and not all(call.needs.is_repeat for call in writes)
        if is_new and not self.catalog.is_replaying:
            self.log_writer.append(writes, key)
        on_fault = self.log_writer.exit_if_logged if writes else _ignore
        may_miss = fetches.may_miss(checked.calls) if fetches else ()
        try:
            plans = [_plan(call) for call in checked.calls]
        except Exception as error:
            on_fault(error)
            raise
        for number in may_miss:  # The event loop must not be the one to read that row.
            plans[number].cost = max(plans[number].cost, THREAD_COST)
        if plans and isinstance(rewrite := plans[0].rewrite, Rewrite):  # It is never in a batch.
            done = self.rewrites.submit(rewrite, plans, on_fault)
            done.add_done_callback(lambda _: self.memory.forget())
        else:
            done = await self.scheduler.submit(plans, on_fault)
        commit = Commit(checked.calls, plans, done)
        if key is not None:
            self._remember(key, KeyRecord(key.number, _shape(writes), commit.done), commit)
        return commit

    async def commit_directly(self, calls: Sequence[Call], key: RetryKey | None = None) -> Commit:
        """For the server's own writes, which no pause or memory limit holds up."""
        return await self.commit(self.validator.check(calls, sys.maxsize), key)

    def beside_tables(self) -> dict[str, Any]:
        """The rest of what a snapshot holds."""
        transactions = self.catalog.transactions.model_dump()
        return {"retries": self.idempotency.dump(), "transactions": transactions}

    def extend_deadlines(self, seconds: float) -> None:
        """Time for which the server held its callers up does not count against them."""
        for table in self.catalog.tables.values():
            table.extend_deadlines(seconds)

    async def results(self, commit: Commit) -> list[Result]:
        """Wait for the shards, for the other workers at a barrier, and if need be for the disk."""
        calls, plans, done = commit
        results = done.result() if done.done() else await asyncio.shield(done)
        for call, plan, result in zip(calls, plans, results, strict=True):
            if plan.release is not None:
                result |= await self._released(plan.release)
            if plan.event is not None:
                logger.info("table %r %s", call.table, plan.event)
            if call.operation.syncs_log or (call.operation.writes and self.log_writer.always_sync):
                await self.log_writer.sync()
            if call.operation.syncs_log:
                result["durable"] = self.log_writer.log is not None
        await self.log_writer.written()  # Even a read may show the write that is being logged.
        return results

    @asynccontextmanager
    async def writes_paused(
        self, extend_deadlines: bool = True, beside_rewrites: bool = False
    ) -> AsyncIterator[None]:
        """Make writes wait until the block ends. Reads go on.

        It begins once no rewrite runs, unless the block leaves those tables alone and says so.
        """
        async with self._pause(beside_rewrites):
            start = time.monotonic()
            await self.scheduler.drain()
            await self.log_writer.written()
            try:
                yield
            finally:
                if extend_deadlines:
                    self.extend_deadlines(time.monotonic() - start)

    @asynccontextmanager
    async def between_pauses(self) -> AsyncIterator[None]:
        """Wait in line, like any write. No pause begins until the block ends."""
        async with self._write_lock:
            yield

    def release_waiters(self) -> None:
        """Refuse the callers that wait at barriers, now and later, so that the server can stop."""
        self._stopping = True
        for table in self.catalog.tables.values():
            table.interrupt(SHUTTING_DOWN)

    def fetches(self, refuses: Refuses) -> Fetches | None:
        disk = self.catalog.context.disk
        return None if disk is None else Fetches(disk, refuses)

    async def wait_for_turn(self, calls: Sequence[Call], writes: bool) -> None:
        while True:
            if writes and self._pauses:
                async with self._write_lock:  # Waiting in line keeps pauses from starving writes.
                    pass
            if not (rewrites := self.rewrites.in_way_of(calls)):
                return
            await asyncio.wait(rewrites)

    @asynccontextmanager
    async def _pause(self, beside_rewrites: bool) -> AsyncIterator[None]:
        """Rewrites are awaited outside the lock, so that they hold up no other table's writes."""
        while True:
            if not beside_rewrites:
                await self.rewrites.wait_for_all()
            self._pauses += 1
            try:
                async with self._write_lock:
                    if beside_rewrites or not self.rewrites.running:
                        yield
                        return
            finally:
                self._pauses -= 1

    def _check(
        self, calls: Sequence[Call], key: RetryKey | None, max_values: int
    ) -> Checked | None:
        """Gives None if the key says that the writes have been made already."""
        self.check_ready()
        if SPLIT_FOR.get() not in (None, self.share.version):
            raise resized()
        if key is not None and (writes := [call for call in calls if call.operation.writes]):
            shape = _shape(writes)
            if record := self.idempotency.unfinished(key, shape):
                calls = remainder(calls, record, shape, self.catalog)
            elif self.idempotency.find(key, shape):
                return None
            self.idempotency.check_room(key)
        return self.validator.check(calls, max_values)

    def _remember(self, key: RetryKey, record: KeyRecord, commit: Commit) -> None:
        done, wrote = commit.done, [call.operation.writes for call in commit.calls]

        def keep_results(_: object) -> None:
            if not done.cancelled() and done.exception() is None:
                record.results = list(itertools.compress(done.result(), wrote))
                self.memory.note_results(key, record.results)

        if done.done():
            keep_results(done)
        else:
            done.add_done_callback(keep_results)
        self.idempotency.remember(key.client, record)

    def _out_of_memory(self, refusal: Refusal, writes: Sequence[CheckedCall]) -> Refusal:
        if time.monotonic() > self._next_warning:
            self._next_warning = time.monotonic() + _WARNING_SECONDS
            logger.warning("refusing writes: %s", refusal.detail)
        largest = max(writes, key=lambda call: call.needs.growth)
        if not largest.table:  # a step of a resize
            return refusal
        return with_location(refusal, largest.table, largest.operation.op)

    async def _released(self, release: asyncio.Future[Result | Refusal]) -> Result:
        outcome: Result | Refusal = SHUTTING_DOWN
        if release.done() or not self._stopping:
            outcome = await asyncio.shield(release)
        if isinstance(outcome, Refusal):
            raise Refusal(outcome.code, outcome.detail, **outcome.facts)  # one for each caller
        return outcome

    async def _repeat(
        self, calls: Sequence[Call], key: RetryKey | None, max_values: int, reserve: Reserve | None
    ) -> Execution:
        """Answer a retry with the first attempt's write results, and run its reads again."""
        writes = [call for call in calls if call.operation.writes]
        record = key and self.idempotency.find(key, _shape(writes))
        assert record is not None
        reads = [call for call in calls if not call.operation.writes]
        first = iter(await record.finished())
        with after_writes():
            fresh = iter((await self.execute(reads, None, max_values, reserve)).results)
        if self.log_writer.always_sync:
            await self.log_writer.sync()
        results = [next(first if call.operation.writes else fresh) for call in calls]
        return Execution(results, replayed=True)


def _shape(writes: Sequence[Call | CheckedCall]) -> str:
    # The record that ends a transaction names no table, and is no part of what the caller sent.
    names = [
        (c.table, c.operation.of if type(c.operation) is Repeat else c.operation.op) for c in writes
    ]
    return shape_of(*[f"{table}/{op}" for table, op in names if table])


def _ignore(error: Exception) -> None:
    """A read that fails has changed nothing."""


def _plan(call: CheckedCall) -> Plan:
    _, operation, target, needs, group = call
    if not isinstance(target, Table):
        return operation.plan(target)
    if operation.writes and not needs.is_repeat:
        for table in group or (target,):
            table.version += 1
    plan = operation.plan(target)
    result = plan.result
    stamp: Result = {"epoch": target.epoch}
    if group is not None:
        stamp["epochs"] = [table.epoch for table in group]
        if any(revisions := [table.revision for table in group]):
            stamp["revisions"] = revisions
    elif target.revision:
        stamp["revision"] = target.revision
    if operation.writes and target.share.servers > 1:
        stamp[PART_VERSION] = [table.version for table in group] if group else target.version
    plan.result = lambda: result() | stamp
    return plan
