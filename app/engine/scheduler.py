"""Runs plans under their shards' locks, in the order in which they were submitted."""

import asyncio
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from ..resources import usable_cpus
from ..tables.plan import THREAD_COST, Plan, Result, ShardTask
from ..threads import started_pool

T = TypeVar("T")
Task = asyncio.Task[None]
OnFault = Callable[[Exception], None]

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
        steps = [step for plan in plans for step in plan.tasks]
        if small and not (self._running and any(map(_tasks_before, steps))):
            done: asyncio.Future[list[Result]] = loop.create_future()
            for step in steps:
                await self._run_locked(step, 0, on_fault)  # The locks are free, so it never yields.
            done.set_result([plan.result() for plan in plans])
            return done

        tasks: list[Task] = []
        for plan in plans:
            for number, step in enumerate(plan.tasks):
                after = tasks[-1] if plan.in_turn and number else None
                run = self._run(step, plan.cost, _tasks_before(step), after, on_fault)
                tasks.append(loop.create_task(run))
                for shard in step.shards:
                    shard.last_task = tasks[-1]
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
        self, step: ShardTask, cost: int, before: set[Task], after: Task | None, on_fault: OnFault
    ) -> None:
        """Locks alone would not keep the order, since a task waits for one of them at a time."""
        try:
            if waiting := [task for task in before if not task.done()]:
                await asyncio.wait(waiting)
            if after is not None:
                await after
            await self._run_locked(step, cost, on_fault)
        finally:
            this = asyncio.current_task()
            for shard in step.shards:
                if shard.last_task is this:
                    shard.last_task = None

    async def _run_locked(self, step: ShardTask, cost: int, on_fault: OnFault) -> None:
        for shard in step.shards:
            await shard.lock.acquire()
        try:
            await self.compute(step.run, cost)
        except Exception as error:
            on_fault(error)
            raise
        finally:
            for shard in step.shards:
                shard.lock.release()

    async def _finish(self, plans: Sequence[Plan], tasks: list[Task]) -> list[Result]:
        await asyncio.gather(*tasks)
        return [await self.compute(plan.result, plan.result_cost) for plan in plans]


def _tasks_before(step: ShardTask) -> set[Task]:
    return {shard.last_task for shard in step.shards if shard.last_task is not None}
