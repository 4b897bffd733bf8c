"""Checks calls, commits them, and has them run."""

import asyncio
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

from ..tables.base import OPERATIONS, Operation, Plan, Result, Table
from ..tables.refusals import Refusal
from .calls import Call, context
from .catalog import Catalog
from .retries import Memo, Retries, RetryKey
from .scheduler import Scheduler


class Outcome(NamedTuple):
    results: list[Result]
    replayed: bool = False


class Engine:
    def __init__(self, max_memory: int) -> None:
        self.catalog = Catalog(max_memory)
        self.retries = Retries()
        self.scheduler = Scheduler()

    async def execute(
        self, calls: Sequence[Call], key: RetryKey | None = None, max_values: int = sys.maxsize
    ) -> Outcome:
        """Run `calls` in order, as one atomic step. If any is refused, none is applied.

        `max_values` bounds what they may read for their replies.
        """
        if not any(call.operation.writes for call in calls):
            key = None
        if key is not None and (memo := self.retries.find(key, calls)):
            return await self._repeat(memo, calls, max_values)

        # From here to `remember` nothing yields, so every shard sees writes in one order.
        checked = self._check(calls, max_values)
        done = await self.scheduler.submit([_plan(*pair) for pair in checked])
        if key is not None:
            self.retries.remember(key, calls, done)
        return Outcome(await asyncio.shield(done))

    def _check(self, calls: Sequence[Call], max_values: int) -> list[tuple[Operation[Any], Any]]:
        checked, room = [], max_values
        for number, (name, operation) in enumerate(calls):
            try:
                target = self._target(name, operation)
                operation = operation.trimmed(target, room)
                operation.check(target)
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
