"""Bringing a request's rows into memory, so that its plan need not wait for the disk."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from ..arrays import I64, U64
from ..disk.store import DiskStore
from ..rows.segments import partition

_MOST_IDS_ON_LOOP = 32_768
_LEAST_SHARED = 256  # misses of each shard, below which a thread costs more than it saves


@dataclass
class Hits:
    """Of the ids that had a row, since the server started."""

    in_memory: int = 0
    on_disk: int = 0

    @property
    def rate(self) -> float | None:
        total = self.in_memory + self.on_disk
        return self.in_memory / total if total else None


class RowFetch:
    def __init__(self, stores: Sequence[DiskStore], ids: U64, writes: bool, hits: Hits) -> None:
        self._stores, self._ids, self._writes, self._hits = stores, ids, writes, hits
        self._pinned: list[list[I64]] = [[] for _ in stores]
        self._absent: list[U64] | None = None

    def try_now(self) -> bool:
        if len(self._ids) > _MOST_IDS_ON_LOOP:
            return False
        is_short = self._writes and any(store.is_over for store in self._stores)
        return not any(map(len, self._pin())) and not is_short

    def run(self, may_refuse: bool) -> None:
        jobs = [
            partial(self._fetch, store, absent, pinned, may_refuse)
            for store, absent, pinned in zip(self._stores, self._pin(), self._pinned, strict=True)
        ]
        if sum(map(len, self._pin())) >= _LEAST_SHARED * len(jobs):
            self._stores[0].folder.run_together(jobs)
        else:
            for job in jobs:
                job()

    def release(self) -> None:
        for store, pinned in zip(self._stores, self._pinned, strict=True):
            store.unpin(pinned)

    def _fetch(self, store: DiskStore, absent: U64, pinned: list[I64], may_refuse: bool) -> None:
        store.make_room()
        if self._writes and may_refuse:
            store.check_room()
        store.fetch(absent, pinned)

    def _pin(self) -> list[U64]:
        if self._absent is None:
            self._absent = []
            segments = partition(self._ids, [(0, len(self._ids), len(self._stores))])
            for store, (ids, _), pinned in zip(
                self._stores, segments.each(), self._pinned, strict=True
            ):
                lines, absent = store.pin(ids)
                pinned.append(lines)
                self._absent.append(absent)
                self._hits.in_memory += len(lines)
                self._hits.on_disk += len(absent)
        return self._absent


class Verification:
    def __init__(self, stores: Sequence[DiskStore]) -> None:
        self._stores = stores

    def try_now(self) -> bool:
        return not self._stores

    def run(self, may_refuse: bool) -> None:
        for store in self._stores if may_refuse else ():
            store.verify()

    def release(self) -> None:
        return None
