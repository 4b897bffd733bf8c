"""Waiting, before a request is committed, for the rows that it needs from disk."""

import asyncio
from collections.abc import Sequence
from concurrent.futures import Future
from typing import Any, Literal

from ..tables.disk.folder import RowFolder
from ..tables.operation import CheckedCall, Fetch
from ..tables.refusals import Refusal
from ..tables.trainable import Trainable
from .calls import with_location

# A standby refuses only damage, since it can then copy its primary. Recovery has no such choice.
Refuses = Literal["all", "damage", "nothing"]


class Fetches:
    """No lock is held meanwhile, so a miss delays only its own request. Close it after the plan."""

    def __init__(self, disk: RowFolder, refuses: Refuses) -> None:
        self._disk, self._refuses = disk, refuses
        self._each: list[list[Fetch]] = []  # for each call
        self._tables: list[Any] | None = None  # of the calls, when their rows were pinned
        # Of the tables that no work was queued for then. Otherwise unknown ids may get rows.
        self._versions: dict[Trainable[Any], int] = {}
        self._running: Future[None] | None = None

    async def had_to_wait(self, calls: Sequence[CheckedCall]) -> bool:
        """After a wait, check the calls and ask again. It starts over if a table was replaced."""
        if self.are_for(calls):
            return False
        self.close()
        tables = self._tables = [table for call in calls for table in _tables_of(call)]
        self._each = [list(call.operation.fetches(call.target)) for call in calls]
        if not any(self._each):
            return False
        self._versions = {table: table.version for table in tables if _is_idle(table)}
        each = zip(calls, self._each, strict=True)
        if not (waiting := [(call, one) for call, own in each for one in own if not one.try_now()]):
            return False
        self._running = self._disk.threads.submit(self._run, waiting)
        await asyncio.wrap_future(self._running)
        return True

    def are_for(self, calls: Sequence[CheckedCall]) -> bool:
        """Whether the rows were fetched from the tables that the calls have now."""
        if not self._disk.is_in_use:
            return True
        return self._tables == [table for call in calls for table in _tables_of(call)]

    def may_miss(self, calls: Sequence[CheckedCall]) -> list[int]:
        """The calls that may meet a row which was made, and left memory, after the pinning."""
        found, written = [], set[Any]()
        for number, (call, fetches) in enumerate(zip(calls, self._each, strict=False)):
            tables = _tables_of(call)
            if fetches and any(
                table in written or self._versions.get(table) != table.version
                for table in tables
                if isinstance(table, Trainable)
            ):
                found.append(number)
            if call.operation.writes:
                written.update(tables)
        return found

    def close(self) -> None:
        each, running = self._each, self._running
        self._each, self._tables, self._running = [], None, None

        def release(_: object) -> None:
            for fetches in each:
                for fetch in fetches:
                    fetch.release()
            each.clear()  # A refusal's traceback may keep this for long, but not the tables.

        if running is None:
            release(None)
        else:
            running.add_done_callback(release)

    def _run(self, waiting: list[tuple[CheckedCall, Fetch]]) -> None:
        for call, fetch in waiting:
            try:
                fetch.run(self._refuses == "all")
            except Refusal as refusal:
                if self._refuses != "nothing":
                    raise with_location(refusal, call.table, call.operation.op) from None
                self._versions = {}


def _tables_of(call: CheckedCall) -> Sequence[Any]:
    return call.group or (call.target,)


def _is_idle(table: object) -> bool:
    return isinstance(table, Trainable) and all(shard.last_task is None for shard in table.shards)
