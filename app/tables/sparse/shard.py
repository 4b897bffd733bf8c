"""The rows of a sparse table whose ids hash to one shard."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from paramserver.protocol.text_keys import Keys, with_nulls

from ..arrays import I64, U64
from ..disk.folder import RowFolder
from ..disk.store import DiskStore, KeyedDiskStore
from ..operation import Growth
from ..rows import deletions, journal, recency
from ..rows.codecs import CODECS
from ..rows.keyed import SLACK_A_ROW, KeyedStore
from ..rows.records import Column
from ..rows.segments import distinct
from ..rows.store import RowStore
from ..trainable import HELD_OVERHEAD, TrainableShard
from .config import SparseConfig
from .gradients import Gradients, combine
from .pending import PendingIds
from .storage import OnDisk
from .usage import Usage, WriteContext

_MOST_HELD_APART = 16
_LEAST_INDEX_BYTES, _INDEX_BYTES = 6, 12  # for each row, before and after the index doubles


class Unknown(NamedTuple):
    """What a shard lacks of some ids and their keys."""

    rows: int = 0
    key_bytes: int = 0


class SparseShard(TrainableShard[list[Gradients]]):
    def __init__(
        self,
        config: SparseConfig,
        number: int,
        count: int,
        on_server: int = 1,
        disk: RowFolder | None = None,
    ) -> None:
        """It is one of `count` shards over all the servers, and of `on_server` on this one."""
        super().__init__()
        self._config, self._disk = config, disk
        self._number, self._count, self._on_server = number, count, on_server
        self.portion: tuple[int, int, int] | None = None  # after a resize: from, to, and out of
        self.slots = config.optimizer.slots()
        self.seed = config.initializer.seed_of(config.name)
        self.initializer = config.initializer
        self.initializer_key = config.initializer.model_dump_json(exclude={"seed"})
        self.codec = CODECS[config.dtype](config.dim)
        self.usage = Usage(config)
        self.reset()

    def reset(self) -> None:
        dim = self._config.dim
        state = {name: Column(slot.dtype, slot.width(dim)) for name, slot in self.slots.items()}
        self.rows = self._new_store({**self.codec.columns, **state})
        # The 8-byte columns come first, so that they are aligned in a RowBatch.
        self.written = ("stamp", *self.usage.columns, *self.codec.columns, *state)
        self._recency = recency.Recency(self.rows)
        self.pending = PendingIds(self.usage)
        self.writes, self.deletions = journal.Journal(), deletions.Deletions()
        self.take_held([])
        self.evicted = 0

    def _new_store(self, values: dict[str, Column]) -> RowStore:
        config, columns = self._config, {**values, **self.usage.columns}
        if not config.is_on_disk:
            return KeyedStore(columns) if config.keep_keys else RowStore(columns)
        store = KeyedDiskStore if config.keep_keys else DiskStore
        return store(columns, list(values), self._memory(), self._disk)

    def _memory(self) -> int:
        storage = self._config.storage
        assert isinstance(storage, OnDisk)
        return storage.memory // self._on_server

    def set_storage(self, storage: OnDisk) -> None:
        assert isinstance(self.rows, DiskStore)
        self._config = self._config.model_copy(update={"storage": storage})
        self.rows.set_memory(self._memory())

    def nbytes(self, config: SparseConfig, new: int = 0) -> int:
        """Its memory, or what that would be with `new` more rows.

        The records of writes, ages and deletions count from when a row is made, at the most that
        they can come to. So writing, evicting or deleting the rows that exist adds nothing.
        """
        store, live = self.rows, len(self.rows) + new
        extent = max(store.extent, live)
        size = store.nbytes + (extent - store.extent) * _INDEX_BYTES
        if extent > store.extent:
            size += store.record_bytes(extent) - store.record_bytes(store.extent)
        size += 8 * journal.room_for(extent)
        if config.keep_keys:
            size += store.key_bytes + SLACK_A_ROW * extent
        if config.eviction.max_rows or config.eviction.ttl_seconds:
            size += recency.BYTES_A_ROW * extent
        if (pending := self.pending.rows).extent:
            size += pending.nbytes + recency.BYTES_A_ROW * pending.extent
        if_all_deleted = deletions.BYTES_AN_ID * (self.deletions.count + live)
        return size + min(if_all_deleted, max(deletions.room_for(extent), self.deletions.nbytes))

    def least_bytes(self, rows: int, pending: int) -> int:
        """A lower bound, so that rows which once fitted --max-memory fit it again."""
        records = self.rows.record_bytes(rows) + pending * self.pending.rows.record_size
        return records + _LEAST_INDEX_BYTES * (rows + pending)

    def most_row_bytes(self) -> int:
        lists = 8 + recency.BYTES_A_ROW + deletions.BYTES_AN_ID
        lists += SLACK_A_ROW * self._config.keep_keys
        counted = self.pending_bytes() if self._config.max_pending() else 0
        return self.rows.record_bytes(1) + _INDEX_BYTES + lists + counted

    def growth(self, config: SparseConfig, claimed: int, new: int) -> Growth:
        """What `new` unknown ids add, after `claimed` others. Removed rows' records serve first."""
        size = self.nbytes(config, claimed + new) - self.nbytes(config, claimed)
        lengthens = new > 0 and len(self.rows) + claimed + new > self.rows.extent
        counted = 0
        if config.max_pending():
            free = self.pending.rows.extent - len(self.pending.rows)
            counted = self.pending_bytes() * max(0, new - max(0, free - claimed))
        if not lengthens and not counted:
            return Growth(upkeep=size)
        return Growth(new=size + counted, mapped=self.next_mapping() + 2 * (size + counted))

    def next_mapping(self) -> int:
        return self.rows.next_mapping() + self.pending.rows.next_mapping()

    def unknown(self, ids: U64, keys: Keys | None) -> Unknown:
        unique, groups = distinct(ids)
        rows, _, new = self.rows.find(unique)
        if keys is None:
            return Unknown(len(new))
        return Unknown(len(new), self.rows.key_growth(rows, keys.of_groups(groups, len(unique))))

    def promised(self) -> Unknown:
        """Of the held pushes. They are looked up only when asked for, and once."""
        while self._unchecked:
            held = self.held[worker := self._unchecked.pop()]
            ids = np.concatenate([pushed.ids for pushed in held])
            keys = with_nulls([(pushed.keys, len(pushed.ids)) for pushed in held])
            self._unknown[worker] = self.unknown(ids, keys)
        return Unknown(*map(sum, zip(*self._unknown.values(), strict=True)))

    def discard(self, worker: int) -> None:
        super().discard(worker)
        self._unchecked.discard(worker)
        self._unknown.pop(worker, None)

    def take_held(self, workers: Sequence[int]) -> list[list[Gradients]]:
        self._unchecked: set[int] = set()
        self._unknown: dict[int, Unknown] = {}  # by worker
        return super().take_held(workers)

    def admit(self, pushed: Gradients, write: WriteContext) -> Gradients:
        """Those that have a row, or earn one now."""
        if len(unknown := self.rows.find(pushed.ids)[2]) == 0:
            return pushed
        room = self._share_of(write.config.max_pending())
        return self.pending.admit(pushed, unknown, write, room)

    def hold(self, pushed: Gradients, worker: int) -> None:
        held, size = self.held.get(worker, []), self.held_sizes.get(worker, 0)
        if len(held) >= _MOST_HELD_APART:
            pushed, held, size = combine([*held, pushed]).apart(slice(None)), [], 0
        held.append(pushed)
        self.keep(worker, held, size + pushed.nbytes + HELD_OVERHEAD)
        self._unchecked.add(worker)

    def delete(self, ids: U64, write: WriteContext) -> int:
        unique, _ = distinct(ids)
        self.pending.discard(unique)
        rows, _, _ = self.rows.find(unique)
        return self._remove(rows[rows >= 0], write)

    def erase_held_keys(self, ids: U64) -> None:
        """Otherwise a snapshot of the open round would have them."""
        for held in self.held.values():
            for n, pushed in enumerate(held):
                if pushed.keys is not None:
                    others = pushed.keys.only(~np.isin(pushed.ids, ids))
                    held[n] = pushed._replace(keys=others.packed())

    def shrink(self, write: WriteContext) -> int:
        """Drop the rows that have grown too old or score too little. Returns how many."""

        def dropped(store: RowStore) -> Iterator[I64]:
            for rows in store.sweep() if "shrinks" in self.usage.columns else ():
                yield rows[
                    ~self.usage.outlasts_shrink(store.read(rows, *self.usage.columns), write)
                ]

        for rows in dropped(self.pending.rows):
            self.pending.rows.remove(rows)
        return sum([self._evict(rows, write) for rows in dropped(self.rows)])

    def expire(self, before: float, write: WriteContext) -> None:
        """Drop the rows that were last written before this time on the table's clock."""
        count = 256
        while True:
            rows = self._recency.oldest(count)
            expired = self.rows.read(rows, "clock")["clock"][:, 0] < before
            if self._evict(rows[expired], write) < count:
                return
            count *= 2

    def evict_excess(self, write: WriteContext) -> None:
        max_rows = write.config.eviction.max_rows
        if max_rows and (excess := len(self.rows) - self._share_of(max_rows)) > 0:
            self._evict(self._recency.oldest(excess), write)

    def _evict(self, rows: I64, write: WriteContext) -> int:
        self.evicted += len(rows)
        return self._remove(rows, write)

    def _remove(self, rows: I64, write: WriteContext) -> int:
        if len(rows):
            self.deletions.add(write.stamp, self.rows.ids(rows), deletions.room_for(len(self.rows)))
            self.rows.remove(rows)
        return len(rows)

    def pending_bytes(self) -> int:
        return self.pending.rows.record_size + _INDEX_BYTES + recency.BYTES_A_ROW

    def _share_of(self, total: int) -> int:
        if self.portion is None:
            return (total + self._number) // self._count
        start, stop, whole = self.portion
        return total * stop // whole - total * start // whole
