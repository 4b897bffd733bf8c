"""Runs plans under their shards' locks, in the order in which they were submitted."""

import asyncio
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from ..resources import usable_cpus
from ..tables.plan import Plan, Result, ShardTask
from ..threads import started_pool

T = TypeVar("T")
OnFault = Callable[[Exception], None]

# About a millisecond of work. Below it, a hop to a thread costs more than it frees.
THREAD_COST = 200_000
# A batch of small plans would run on the loop anyway, and an asyncio task a shard costs more.
_LONGEST_INLINE = 4 * THREAD_COST


class Scheduler:
    def __init__(self) -> None:
        self._threads: ThreadPoolExecutor | None = None
        self._running: set[asyncio.Future[Any]] = set()

    def start(self) -> None:
        self._threads = started_pool(usable_cpus(), "shard")

    async def submit(
        self, plans: Sequence[Plan], on_fault: OnFault
    ) -> asyncio.Future[list[Result]]:
        """Queue the plans on their shards, without yielding to the event loop.

        The plans then run to their end, whether or not anyone awaits the returned future.
        If a task fails, `on_fault` is called before anything else can see its shard.
        """
        loop = asyncio.get_running_loop()
        costs = [plan.cost for plan in plans]
        small = max(costs, default=0) < THREAD_COST and sum(costs) < _LONGEST_INLINE
        if small and not any(step.shard.queued for plan in plans for step in plan.tasks):
            done: asyncio.Future[list[Result]] = loop.create_future()
            for plan in plans:
                for step in plan.tasks:
                    async with step.shard.lock:  # free, so it does not yield
                        try:
                            step.run()
                        except Exception as error:
                            on_fault(error)
                            raise
            done.set_result([plan.result() for plan in plans])
            return done

        # Tasks start in the order they are made, and a lock serves its waiters in order.
        tasks: list[asyncio.Task[None]] = []
        for plan in plans:
            for number, step in enumerate(plan.tasks):
                step.shard.queued += 1
                after = tasks[-1] if plan.in_turn and number else None
                tasks.append(loop.create_task(self._run(step, plan.cost, after, on_fault)))
        done = loop.create_task(self._finish(plans, tasks))
        self._running.add(done)
        done.add_done_callback(self._running.discard)
        return done

    async def drain(self) -> None:
        """Wait for everything submitted so far."""
        if self._running:
            await asyncio.wait(self._running)

    async def compute(self, work: Callable[[], T], cost: int) -> T:
        if cost < THREAD_COST:
            return work()
        return await asyncio.get_running_loop().run_in_executor(self._threads, work)

    async def _run(
        self, step: ShardTask, cost: int, after: asyncio.Task[None] | None, on_fault: OnFault
    ) -> None:
        try:
            async with step.shard.lock:
                if after is not None:
                    await after
                try:
                    await self.compute(step.run, cost)
                except Exception as error:
                    on_fault(error)
                    raise
        finally:
            step.shard.queued -= 1

    async def _finish(self, plans: Sequence[Plan], tasks: list[asyncio.Task[None]]) -> list[Result]:
        await asyncio.gather(*tasks)
        return [await self.compute(plan.result, plan.result_cost) for plan in plans]
