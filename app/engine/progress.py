"""How far this server has got with saving, loading or verifying a checkpoint."""

import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, Literal

from paramserver.protocol.layout import Share

from ..storage import snapshots
from ..storage.snapshots import SnapshotSet
from ..tables.base import Table
from ..tables.plan import Result
from ..tables.sparse.table import SparseTable
from .storage_calls import in_thread

Stage = Literal["starting", "writing", "verifying", "reading", "copying"]


def bytes_on_disk(tables: Iterable[Table[Any]]) -> int:
    """Of the rows that a save writes besides the tables' memory."""
    sparse = (table for table in tables if isinstance(table, SparseTable))
    return sum(len(store) * store.slot_size for table in sparse for store in table.disk_stores())


class Progress:
    def __init__(self, action: Literal["save", "load", "verify"], name: str) -> None:
        self._action, self._name = action, name
        self._started = time.monotonic()
        self.enter("starting")

    def enter(
        self, stage: Stage, total: int | None = None, done: Callable[[], int] = lambda: 0
    ) -> None:
        self._stage, self._total, self._done = stage, total, done

    async def counting(self, stage: Stage, saved: SnapshotSet, share: Share) -> SnapshotSet:
        """Enter a stage that reads this share once, through the set that is returned."""
        sizes: list[int] = []
        total = await in_thread(snapshots.bytes_to_read, saved, share)
        self.enter(stage, total, lambda: sum(sizes))
        return saved._replace(on_read=sizes.append)

    def describe(self) -> Result:
        done = self._done()
        return {
            "action": self._action,
            "name": self._name,
            "stage": self._stage,
            "bytes_done": done,
            "bytes_total": None if self._total is None else max(self._total, done),
            "seconds": round(time.monotonic() - self._started, 3),
        }


class UnderWay:
    def __init__(self) -> None:
        self._each: list[Progress] = []

    @contextmanager
    def showing(self, progress: Progress) -> Iterator[Progress]:
        self._each.append(progress)
        try:
            yield progress
        finally:
            self._each.remove(progress)

    def describe(self) -> list[Result]:
        return [progress.describe() for progress in self._each]
