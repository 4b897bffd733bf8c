"""Checks calls, commits them, and has them run."""

import asyncio
import sys
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

from ..tables.base import OPERATIONS, Operation, Plan, Result, Table
from ..tables.refusals import Refusal
from .calls import Call, context
from .catalog import Catalog
from .retries import Memo, Retries, RetryKey
from .scheduler import Scheduler

_TICK_SECONDS = 0.05
_SHUTTING_DOWN = Refusal("shutting_down", "the server is stopping; send the request again")


class Outcome(NamedTuple):
    results: list[Result]
    replayed: bool = False


class Engine:
    def __init__(self, max_memory: int) -> None:
        self.catalog = Catalog(max_memory)
        self.retries = Retries()
        self.scheduler = Scheduler()
        self._stopping = False

    async def execute(
        self, calls: Sequence[Call], key: RetryKey | None = None, max_values: int = sys.maxsize
    ) -> Outcome:
        """Run `calls` in order, as one atomic step. If any is refused, none is applied.

        `max_values` bounds what they may read for their replies.
        """
        if not any(op.writes and not op.repeatable for _, op in calls):
            key = None
        if key is not None and (memo := self.retries.find(key, calls)):
            return await self._repeat(memo, calls, max_values)

        # From here to `remember` nothing yields, so every shard sees writes in one order.
        checked = self._check(calls, max_values)
        plans = [_plan(*pair) for pair in checked]
        done = await self.scheduler.submit(plans)
        if key is not None:
            self.retries.remember(key, calls, done)
        results = await asyncio.shield(done)
        if len(plans) == 1 and plans[0].release is not None:
            results[0] |= await self._released(plans[0].release)
        return Outcome(results)

    async def keep_time(self) -> None:
        """Run the writes that tables ask for as time passes: timeouts, and expiry."""
        while True:
            await asyncio.sleep(_TICK_SECONDS)
            for table in list(self.catalog.tables.values()):
                current = self.catalog.tables.get(table.name) is table
                if current and (operation := table.due(time.monotonic())) is not None:
                    try:
                        await self.execute([Call(table.name, operation)])
                    except Refusal as refusal:
                        table.interrupt(refusal)

    def stop_waiting(self) -> None:
        """Send away those who wait at barriers, now and from now on, so that requests drain."""
        self._stopping = True
        for table in self.catalog.tables.values():
            table.interrupt(_SHUTTING_DOWN)

    async def _released(self, release: asyncio.Future[Result | Refusal]) -> Result:
        outcome: Result | Refusal = _SHUTTING_DOWN
        if release.done() or not self._stopping:
            outcome = await asyncio.shield(release)
        if isinstance(outcome, Refusal):
            raise Refusal(outcome.code, outcome.detail, **outcome.facts)  # one for each caller
        return outcome

    def _check(self, calls: Sequence[Call], max_values: int) -> list[tuple[Operation[Any], Any]]:
        checked, room = [], max_values
        earlier: dict[str, list[Operation[Any]]] = {}
        for number, (name, operation) in enumerate(calls):
            try:
                target = self._target(name, operation)
                operation = operation.trimmed(target, room)
                operation.check_after(earlier.setdefault(name, []), target)
                earlier[name].append(operation)
                room -= operation.values_read(target)
                if room < 0:
                    raise Refusal(
                        "reply_too_large",
                        f"the reply would gather over {max_values:,} values; ask for less at a "
                        "time, accept safetensors, or raise the server's --max-reply-size",
                    )
            except Refusal as refusal:
                place = context(name, operation.op, number if len(calls) > 1 else None)
                raise refusal.within(place) from None
            checked.append((operation, target))
        return checked

    def _target(self, name: str, operation: Operation[Any]) -> Any:
        if operation.target is Catalog:
            return self.catalog
        table = self.catalog[name]
        if not isinstance(table, operation.target):
            known = [op for op, cls in OPERATIONS.items() if isinstance(table, cls.target)]
            raise Refusal(
                "unsupported_operation",
                f"a {table.config.kind} table has no such operation; it has {', '.join(known)}",
            )
        return table

    async def _repeat(self, memo: Memo, calls: Sequence[Call], max_values: int) -> Outcome:
        """The first attempt's write results, among fresh reads."""
        first: Any = memo.results
        if isinstance(first, asyncio.Future):
            first = await asyncio.shield(first)
        reads = [call for call in calls if not call.operation.writes]
        fresh = iter((await self.execute(reads, None, max_values)).results)
        results = [
            result if call.operation.writes else next(fresh)
            for call, result in zip(calls, first, strict=True)
        ]
        return Outcome(results, replayed=True)


def _plan(operation: Operation[Any], target: Any) -> Plan:
    if not isinstance(target, Table):
        return operation.plan(target)
    target.version += operation.writes
    plan = operation.plan(target)
    result, epoch = plan.result, target.epoch
    plan.result = lambda: result() | {"epoch": epoch}
    return plan
