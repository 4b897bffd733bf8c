"""Reading and updating the rows of several shards at once, so that fixed costs are paid once."""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import compress, groupby

import numpy as np

from paramserver.protocol.text_keys import Keys

from ..arrays import F32, I64, U64
from ..disk.store import DiskStore
from ..optimizers import State
from ..plan import THREAD_COST
from ..rows.lookup import NONE, find_rows, rows_of, store_rows
from ..rows.records import RowBatch, Words
from ..rows.segments import Segments, distinct, spans
from .accessors import Tallies
from .config import SparseConfig
from .gradients import Gradients, combine, combine_each, concatenate
from .shard import SparseShard
from .usage import WriteContext

# Larger blocks leave the cache, and smaller ones pay more often for the calls on each.
_BLOCK_VALUES = 131_072


class ShardGroup:
    """Shards of one table, or of tables that are alike. Arrays have a segment for each shard."""

    def __init__(
        self, shards: Sequence[SparseShard], config: SparseConfig, stamps: Sequence[int] = ()
    ) -> None:
        self.shards = shards
        self._config = config  # of any of the tables
        self._stamps = stamps  # for a write: the version of each shard's table
        self._codec = shards[0].codec
        self._is_on_disk = config.is_on_disk

    def cuts(self, cost: int) -> list[tuple[int, int]]:
        """Ranges of shards, one for each task. Only costly work gains from several threads."""
        count = len(self.shards)
        if cost < THREAD_COST:
            return [(0, count)]
        tasks = min(count, self._config.shards)
        return [(count * n // tasks, count * (n + 1) // tasks) for n in range(tasks)]

    def between(self, first: int, stop: int) -> "ShardGroup":
        return ShardGroup(self.shards[first:stop], self._config, self._stamps[first:stop])

    def pull(self, segments: Segments, out: F32, training: bool) -> None:
        """Put the row of each id at its place in `out`."""
        ids, places, ends = segments
        unknown = self._codec.gather(
            self.shards[0].rows, partial(self._find, ids, ends), places, out
        )
        for block in self._blocks(len(unknown)):
            own = unknown[block]
            out[places[own]] = (
                self._first_values(ids[own], own.searchsorted(ends)) if training else 0
            )

    def step(self, pushed: Gradients, ends: I64, write: WriteContext) -> None:
        """One update for each id that has a row or earns one."""
        config, slots, pushed_ends = write.config, self.shards[0].slots, ends
        if config.accessor.tallies:
            pushed = pushed._replace(grads=config.accessor.scaled(pushed.grads, pushed.tallies))
        if config.max_pending():
            each = zip(self.shards, spans(ends), strict=True)
            parts = [shard.admit(pushed.take(span), write) for shard, span in each]
            pushed, ends = concatenate(parts), np.cumsum([len(part.ids) for part in parts])
        rows = np.empty(len(pushed.ids), np.int64)
        for block in self._blocks(len(rows)):
            ids, grads, tallies, _ = pushed.take(block)
            block_ends = np.minimum(np.maximum(ends - block.start, 0), len(ids))
            rows[block], batch, weights = self._open(ids, block_ends, tallies, write)
            state = {name: batch[name] for name in slots}
            write.optimizer.step(weights, grads, state, write.factor)
            self._codec.encode_step(weights, batch, ids, block_ends, self._seeds())
            self._store(rows[block], block_ends, batch)
        if pushed.keys is not None:
            for shard, span in zip(self.shards, spans(ends), strict=True):
                shard.rows.set_keys(rows[span], pushed.keys[span])
        self._note_writes(rows, ends)
        if config.eviction.max_rows:
            for shard in compress(self.shards, _lengths(pushed_ends)):
                shard.evict_excess(write)

    def hold(self, pushed: Gradients, ends: I64, worker: int) -> None:
        for shard, span in zip(self.shards, spans(ends), strict=True):
            if _has_ids(span):
                shard.hold(pushed.apart(span), worker)

    def pour(self, workers: Sequence[int], divisor: int | None, write: WriteContext) -> None:
        held = [[combine(pushes) for pushes in shard.take_held(workers)] for shard in self.shards]
        if any(held):
            total, ends = combine_each(held)
            if divisor != 1:
                grads = np.divide(total.grads, divisor or total.tallies["count"], dtype=np.float32)
                total = total._replace(grads=grads)
            self.step(total, ends, write)

    def assign(
        self,
        ids: U64,
        places: I64,
        values: F32,
        state: State,
        keys: Keys | None,
        write: WriteContext,
    ) -> None:
        """For one shard: set each id's row to the one at its place in `values`. The last wins."""
        (shard,) = self.shards
        for block in self._blocks(len(ids)):
            unique, groups = distinct(ids[block])
            last, ends = np.zeros(len(unique), np.int64), np.array([len(unique)])
            np.maximum.at(last, groups, places[block])
            shard.pending.discard(unique)
            rows, batch, _ = self._open(unique, ends, {}, write)
            self._codec.encode(values.take(last, axis=0), batch)
            for name, source in state.items():
                batch[name][:] = source.take(last, axis=0)
            shard.rows.write(rows, batch)
            if keys is not None:
                shard.rows.set_keys(rows, keys[places[block]].of_groups(groups, len(unique)))
            self._note_writes(rows, ends)
        shard.evict_excess(write)

    def _open(
        self, ids: U64, ends: I64, pushed: Tallies, write: WriteContext
    ) -> tuple[I64, RowBatch, F32]:
        """Distinct ids' rows, made if need be, their contents to write back, and their weights."""
        first = self.shards[0]
        batch = first.rows.batch(len(ids), *first.written)
        rows, unknown = self._find(ids, ends, batch.spans, batch.words, NONE, to_write=True)
        weights = self._codec.decode(batch)
        if len(unknown):
            new, new_ends = ids[unknown], unknown.searchsorted(ends)
            each = zip(self.shards, self._stamps, spans(new_ends), strict=True)
            rows[unknown] = np.concatenate(
                [shard.rows.add(new[span], stamp) for shard, stamp, span in each if _has_ids(span)]
            )
            weights[unknown] = self._first_values(new, new_ends)
            self._codec.start(batch, unknown)
            for name, slot in first.slots.items():
                batch[name][unknown] = slot.initial
            first.usage.start(batch, unknown)
        if self._stamps.count(self._stamps[0]) == len(self._stamps):
            batch["stamp"].fill(self._stamps[0])
        else:
            batch["stamp"][:, 0] = np.repeat(self._stamps, _lengths(ends))
        if first.usage.columns:
            first.usage.record(batch, pushed, write)
        return rows, batch, weights

    def _find(
        self, ids: U64, ends: I64, columns: I64, words: Words, places: I64, to_write: bool = False
    ) -> tuple[I64, I64]:
        """As `find_rows`. Rows on disk that were not fetched are read now."""
        if not self._is_on_disk:
            return find_rows(self._headers(), ends, ids, columns, words, places)
        rows, unknown = rows_of(self._headers(), ends, ids)
        for store, span in self._on_disk(ends):
            if to_write:
                store.read_to_write(rows, span, columns, words)
            else:
                store.read_span(rows, span, columns, words, places)()
        return rows, unknown

    def _store(self, rows: I64, ends: I64, batch: RowBatch) -> None:
        if self._is_on_disk:
            for store, span in self._on_disk(ends):
                store.write_span(rows, span, batch)
            return
        if any(shard.rows.views for shard in self.shards):
            for shard, span in zip(self.shards, spans(ends), strict=True):
                if _has_ids(span):
                    shard.rows.preserve(rows[span])
        store_rows(self._headers(), ends, rows, batch.spans, batch.words)

    def _on_disk(self, ends: I64) -> Iterator[tuple[DiskStore, slice]]:
        for shard, span in zip(self.shards, spans(ends), strict=True):
            if _has_ids(span):
                assert isinstance(shard.rows, DiskStore)
                yield shard.rows, span

    def _note_writes(self, rows: I64, ends: I64) -> None:
        start, numbers = 0, rows.tobytes()
        for shard, stamp, end in zip(self.shards, self._stamps, (8 * ends).tolist(), strict=True):
            if end > start:
                shard.writes.add(stamp, numbers[start:end], shard.rows.extent)
            start = end

    def _first_values(self, ids: U64, ends: I64) -> F32:
        seeds = np.fromiter(self._seeds(), np.uint64).repeat(_lengths(ends))
        parts, start = [], 0
        each = zip(self.shards, ends.tolist(), strict=True)
        for _, alike in groupby(each, lambda pair: pair[0].initializer_key):
            *_, (shard, end) = alike
            if end > start:
                parts.append(
                    shard.initializer.rows(seeds[start:end], ids[start:end], self._config.dim)
                )
            start = end
        values = parts[0] if len(parts) == 1 else np.concatenate(parts)
        return self._codec.rounded(self._config.optimizer.bound(values))

    def _seeds(self) -> Iterator[int]:
        return (shard.seed for shard in self.shards)

    def _headers(self) -> list[bytes]:
        return [shard.rows.header for shard in self.shards]

    def _blocks(self, count: int) -> list[slice]:
        """Slices of even size, since a small last block would cost as many calls as a full one."""
        if count == 0:
            return []
        blocks = max(1, round(count / max(1, _BLOCK_VALUES // self._config.dim)))
        return [slice(count * n // blocks, count * (n + 1) // blocks) for n in range(blocks)]


def _has_ids(span: slice) -> bool:
    return bool(span.stop > span.start)


def _lengths(ends: I64) -> I64:
    lengths = ends.copy()
    lengths[1:] -= ends[:-1]
    return lengths
