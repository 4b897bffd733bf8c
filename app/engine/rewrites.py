"""The rewrites that are under way. Calls to their tables wait, and all other calls go on."""

import asyncio
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from ..tables.base import Table
from ..tables.plan import THREAD_COST, Plan, Result
from ..tables.rewrite import Rewrite
from ..threads import started_pool
from .calls import Call

Done = asyncio.Future[list[Result]]


class Rewrites:
    """Calls wait before they are checked. So nothing is ever queued behind a rewrite."""

    def __init__(self, tables: dict[str, Table[Any]]) -> None:
        self._tables = tables
        self._thread: ThreadPoolExecutor | None = None
        self.running: dict[Rewrite, Done] = {}

    def start(self) -> None:
        """The thread is its own, since a small machine has only one for the shards."""
        self._thread = started_pool(1, "rewrite")

    def submit(
        self, rewrite: Rewrite, plans: Sequence[Plan], on_fault: Callable[[Exception], None]
    ) -> Done:
        """Put the new table in the catalog, and fill it. Gives the results of `plans` then."""
        name, began = rewrite.table.name, time.monotonic()
        before, self._tables[name] = self._tables.get(name), rewrite.table

        async def run() -> list[Result]:
            try:
                if rewrite.nbytes < THREAD_COST:
                    rewrite.run()
                else:
                    await asyncio.get_running_loop().run_in_executor(self._thread, rewrite.run)
            except Exception as error:
                on_fault(error)
                del self._tables[name]  # There is no log, so it can be as if nothing had happened.
                self._tables.update({} if before is None else {name: before})
                raise
            if barrier := rewrite.conversion.source.config.barrier:
                self._tables[barrier].extend_deadlines(time.monotonic() - began)
            return [plan.result() for plan in plans]

        done = self.running[rewrite] = asyncio.ensure_future(run())
        done.add_done_callback(lambda _: self.running.pop(rewrite))
        return done

    def holding_up(self, names: Iterable[str], writes: bool = True) -> list[Done]:
        wanted = set(names)
        return [
            done
            for rewrite, done in self.running.items()
            if not wanted.isdisjoint(rewrite.conversion.held_up(writes))
        ]

    def in_way_of(self, calls: Sequence[Call]) -> list[Done]:
        if not self.running:
            return []
        return [done for c in calls for done in self.holding_up(c.tables, c.operation.writes)]

    async def wait_for(self, names: Sequence[str], writes: bool = True) -> None:
        while waiting := self.holding_up(names, writes):
            await asyncio.wait(waiting)

    async def wait_for_all(self) -> None:
        while self.running:
            await asyncio.wait(self.running.values())
