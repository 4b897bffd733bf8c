"""A sparse table's rows as they go to another server, in a step of a resize."""

from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np

from paramserver.protocol.layout import SLOTS, Share, slots_of

from ..arrays import I64
from ..plan import THREAD_COST, Plan, Result, ShardTask
from ..rows.store import RowStore
from . import serialization
from .shard import SparseShard

_SURVEY_ROWS = 1 << 17


class Survey:
    """The rows that were in some slots at a version. Finding them sweeps the whole table.

    So that is done while training goes on, and the pause need only add the rows written since.
    """

    def __init__(self, shards: Sequence[SparseShard], slots: range, version: int) -> None:
        self._shards, self.slots, self._version = shards, slots, version
        self._stores = [shard.rows for shard in shards]
        self._found: list[list[I64]] = [[] for _ in shards]

    def plans(self) -> Iterator[Plan]:
        """Run each after the one before."""
        for shard, store, found in zip(self._shards, self._stores, self._found, strict=True):
            start = 0
            while start == 0 or start < store.extent:
                task = ShardTask([shard], partial(self._look, store, start, found))
                yield Plan([task], cost=THREAD_COST if store.extent > _SURVEY_ROWS // 16 else 0)
                start += _SURVEY_ROWS

    def candidates(self, shard: SparseShard) -> Iterator[I64]:
        """Rows among which are all that the shard now has in the slots."""
        is_own = shard in self._shards and shard.rows is self._stores[self._shards.index(shard)]
        if not is_own or shard.writes.floor > self._version:
            return shard.rows.sweep()
        found = self._found[self._shards.index(shard)]
        return iter(
            [np.unique(np.concatenate([*found, shard.writes.between(self._version, 2**62)]))]
        )

    def _look(self, store: RowStore, start: int, found: list[I64]) -> None:
        rows = np.arange(start, min(start + _SURVEY_ROWS, store.extent))
        batch = store.read(rows, "id", "stamp")
        slots = slots_of(batch["id"][:, 0])
        is_in = (slots >= self.slots.start) & (slots < self.slots.stop) & (batch["stamp"][:, 0] > 0)
        found.append(rows[is_in])
        store.warm(found[-1])


def departure(
    shards: Sequence[SparseShard], survey: Survey | None, taker: Share, clock: float
) -> Iterator[Result]:
    """Clocks are each server's own, so a row's goes as the time since it was written."""
    for shard in shards:
        rows = survey.candidates(shard) if survey else shard.rows.sweep()
        for kind, store, chunks in [
            ("rows", shard.rows, rows),
            ("pending", shard.pending.rows, shard.pending.rows.sweep()),
        ]:
            if len(leaving := _owned(store, chunks, taker)):
                yield _with_clock(serialization.part_of(shard, store, kind, leaving), -clock)
        for part in serialization.held(shard):
            if (is_leaving := taker.owns(part["ids"])).any():
                yield serialization.select(part, is_leaving)


def arrive(
    shards: Sequence[SparseShard], parts: Sequence[Result], share: Share, clock: float
) -> None:
    for part in parts:
        serialization.load(shards, _with_clock(part, clock), share, share, None)


def leave(shard: SparseShard, share: Share, parts: Sequence[Result]) -> None:
    """`parts` list the rows that have gone. That is no deletion, so no journal has them."""
    for part in parts:
        rows = shard.rows.find(part["ids"])[0]
        shard.rows.remove(rows[rows >= 0])
    pending = shard.pending.rows
    for rows in pending.sweep():
        pending.remove(rows[~share.owns(pending.ids(rows))])
    for worker, pushes in list(shard.held.items()):
        shard.discard(worker)
        for pushed in pushes:
            if len(staying := np.flatnonzero(share.owns(pushed.ids))):
                shard.hold(pushed.apart(staying), worker)


def apportion(shards: Sequence[SparseShard], share: Share) -> None:
    """After a resize, a bound on the table is shared out by slots, and not by servers."""
    before = sum(share.of(rank).slot_count() for rank in range(share.rank)) if share.runs else 0
    own, count = share.slot_count(), len(shards)
    for n, shard in enumerate(shards if share.version else ()):
        shard.portion = before * count + own * n, before * count + own * (n + 1), SLOTS * count


def _owned(store: RowStore, chunks: Iterator[I64], share: Share) -> I64:
    found = [rows[(store.stamps(rows) > 0) & share.owns(store.ids(rows))] for rows in chunks]
    return np.concatenate([np.empty(0, np.int64), *found])


def _with_clock(part: Result, shift: float) -> Result:
    return part | ({"clock": part["clock"] + shift} if "clock" in part else {})
