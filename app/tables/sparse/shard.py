"""The rows of a sparse table whose ids hash to one shard."""

from collections.abc import Iterator, Sequence

import numpy as np

from ..arrays import F32, I64, U64
from ..operation import Growth
from ..optimizers import State
from ..rows import deletions, journal, recency
from ..rows.hashing import distinct
from ..rows.records import Column, RowBatch
from ..rows.store import RowStore
from ..trainable import BLOCK_VALUES, HELD_OVERHEAD, TrainableShard
from .accessors import Tallies
from .config import SparseConfig
from .gradients import Gradients, combine
from .pending import PendingIds
from .usage import Usage, WriteContext

_MOST_HELD_APART = 16
_LEAST_INDEX_BYTES, _INDEX_BYTES = 6, 12  # for each row, before and after the index doubles


class SparseShard(TrainableShard[list[Gradients]]):
    def __init__(self, config: SparseConfig, number: int, count: int) -> None:
        """It is one of `count` shards over all the servers."""
        super().__init__()
        self._config = config
        self._number, self._count = number, count
        self._slots = config.optimizer.slots()
        self._block = max(1, BLOCK_VALUES // config.dim)
        self.usage = Usage(config)
        self.reset()

    def reset(self) -> None:
        dim = self._config.dim
        state = {name: Column(slot.dtype, slot.width(dim)) for name, slot in self._slots.items()}
        self.rows = RowStore({"weights": Column(np.float32, dim), **state, **self.usage.columns})
        # The 8-byte columns come first, so that they are aligned in a RowBatch.
        self._written = ("stamp", *self.usage.columns, "weights", *state)
        self._recency = recency.Recency(self.rows)
        self.pending = PendingIds(self.usage)
        self.writes, self.deletions = journal.Journal(), deletions.Deletions()
        self.take_held([])
        self.evicted = 0

    def nbytes(self, config: SparseConfig, new: int = 0) -> int:
        """Its memory, or what that would be with `new` more rows.

        The records of writes, ages and deletions count from when a row is made, at the most that
        they can come to. So writing, evicting or deleting the rows that exist adds nothing.
        """
        store, live = self.rows, len(self.rows) + new
        extent = max(store.extent, live)
        size = store.nbytes + (extent - store.extent) * (store.record_size + _INDEX_BYTES)
        size += 8 * journal.room_for(extent)
        if config.eviction.max_rows or config.eviction.ttl_seconds:
            size += recency.BYTES_A_ROW * extent
        if (pending := self.pending.rows).extent:
            size += pending.nbytes + recency.BYTES_A_ROW * pending.extent
        if_all_deleted = deletions.BYTES_AN_ID * (self.deletions.count + live)
        return size + min(if_all_deleted, max(deletions.room_for(extent), self.deletions.nbytes))

    def least_bytes(self, rows: int, pending: int) -> int:
        """A lower bound, so that rows which once fitted --max-memory fit it again."""
        records = rows * self.rows.record_size + pending * self.pending.rows.record_size
        return records + _LEAST_INDEX_BYTES * (rows + pending)

    def most_row_bytes(self) -> int:
        lists = 8 + recency.BYTES_A_ROW + deletions.BYTES_AN_ID
        counted = self._pending_bytes() if self._config.max_pending() else 0
        return self.rows.record_size + _INDEX_BYTES + lists + counted

    def growth(self, config: SparseConfig, claimed: int, new: int) -> Growth:
        """What `new` unknown ids add, after `claimed` others. Removed rows' records serve first."""
        size = self.nbytes(config, claimed + new) - self.nbytes(config, claimed)
        lengthens = new > 0 and len(self.rows) + claimed + new > self.rows.extent
        counted = 0
        if config.max_pending():
            free = self.pending.rows.extent - len(self.pending.rows)
            counted = self._pending_bytes() * max(0, new - max(0, free - claimed))
        if not lengthens and not counted:
            return Growth(upkeep=size)
        return Growth(new=size + counted, mapped=self.next_mapping() + 2 * (size + counted))

    def next_mapping(self) -> int:
        return self.rows.next_mapping() + self.pending.rows.next_mapping()

    def promised(self) -> int:
        """How many held ids have no row. They are looked up only when asked for, and once."""
        while self._unchecked:
            worker = self._unchecked.pop()
            ids = distinct(np.concatenate([pushed.ids for pushed in self.held[worker]]))[0]
            count = len(self.rows.find(ids)[2])
            self._promised += count - self._unknown.get(worker, 0)
            self._unknown[worker] = count
        return self._promised

    def discard(self, worker: int) -> None:
        super().discard(worker)
        self._unchecked.discard(worker)
        self._promised -= self._unknown.pop(worker, 0)

    def take_held(self, workers: Sequence[int]) -> list[list[Gradients]]:
        self._unchecked: set[int] = set()
        self._unknown: dict[int, int] = {}  # by worker
        self._promised = 0
        return super().take_held(workers)

    def pull(self, ids: U64, places: I64, out: F32, training: bool) -> None:
        """Put the row of each id at its place in `out`."""
        unknown = self.rows.find_into(ids, "weights", out, places)
        for block in self._blocks(len(unknown)):
            out[places[unknown[block]]] = self._first_values(ids[unknown[block]]) if training else 0

    def step(self, pushed: Gradients, write: WriteContext) -> None:
        """One update for each id that has a row or earns one."""
        config = write.config
        if config.accessor.tallies:
            pushed = pushed._replace(grads=config.accessor.scaled(pushed.grads, pushed.tallies))
        if (room := config.max_pending()) and len(unknown := self.rows.find(pushed.ids)[2]):
            pushed = self.pending.admit(pushed, unknown, write, self._share_of(room))
        for block in self._blocks(len(pushed.ids)):
            ids, grads, tallies = pushed.take(block)
            rows, batch = self._open(ids, tallies, write)
            state = {name: batch[name] for name in self._slots}
            write.optimizer.step(batch["weights"], grads, state, write.factor)
            self.rows.write(rows, batch)
        self.evict_excess(write)

    def hold(self, pushed: Gradients, worker: int) -> None:
        held, size = self.held.get(worker, []), self.held_sizes.get(worker, 0)
        if len(held) >= _MOST_HELD_APART:
            pushed, held, size = combine([*held, pushed]), [], 0
        # The ids are a view of an array that had room for every repeat.
        held.append(Gradients(pushed.ids.copy(), pushed.grads, pushed.tallies))
        self.keep(worker, held, size + pushed.nbytes + HELD_OVERHEAD)
        self._unchecked.add(worker)

    def pour(self, workers: Sequence[int], divisor: int | None, write: WriteContext) -> None:
        if held := self.take_held(workers):
            total = combine([combine(pushes) for pushes in held])
            grads = np.divide(total.grads, divisor or total.tallies["count"], dtype=np.float32)
            self.step(total._replace(grads=grads), write)

    def assign(self, ids: U64, places: I64, values: F32, state: State, write: WriteContext) -> None:
        """Set each id's row to the one at its place in `values`. The last of a repeated id wins."""
        for block in self._blocks(len(ids)):
            unique, groups = distinct(ids[block])
            last = np.zeros(len(unique), np.int64)
            np.maximum.at(last, groups, places[block])
            self.pending.discard(unique)
            rows, batch = self._open(unique, {}, write)
            for name, source in {"weights": values, **state}.items():
                batch[name][:] = source.take(last, axis=0)
            self.rows.write(rows, batch)
        self.evict_excess(write)

    def delete(self, ids: U64, write: WriteContext) -> int:
        unique, _ = distinct(ids)
        self.pending.discard(unique)
        rows, _, _ = self.rows.find(unique)
        return self._remove(rows[rows >= 0], write)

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

    def _open(self, ids: U64, pushed: Tallies, write: WriteContext) -> tuple[I64, RowBatch]:
        """The rows of distinct ids, made if need be, and their contents, to be written back."""
        rows, batch, unknown = self.rows.find(ids, *self._written)
        if len(unknown):
            rows[unknown] = self.rows.add(ids[unknown], write.stamp)
            batch["weights"][unknown] = self._first_values(ids[unknown])
            for name, slot in self._slots.items():
                batch[name][unknown] = slot.initial
            self.usage.start(batch, unknown)
        batch["stamp"].fill(write.stamp)
        if self.usage.columns:
            self.usage.record(batch, pushed, write)
        self.writes.add(write.stamp, rows, self.rows.extent)
        return rows, batch

    def _pending_bytes(self) -> int:
        return self.pending.rows.record_size + _INDEX_BYTES + recency.BYTES_A_ROW

    def _first_values(self, ids: U64) -> F32:
        config = self._config
        return config.optimizer.bound(config.initializer.rows(config.name, ids, config.dim))

    def _share_of(self, total: int) -> int:
        return (total + self._number) // self._count

    def _blocks(self, count: int) -> list[slice]:
        """Slices of even size, since a small last block would cost as many calls as a full one."""
        blocks = max(1, round(count / self._block)) if count else 0
        return [slice(count * n // blocks, count * (n + 1) // blocks) for n in range(blocks)]
