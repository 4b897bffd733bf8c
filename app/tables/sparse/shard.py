"""The rows of a sparse table whose ids hash to one shard."""

from collections.abc import Iterator

import numpy as np

from ..arrays import F32, I64, U64
from ..base import Shard
from ..optimizers import Optimizer
from ..rows.hashing import distinct
from ..rows.records import Column, Slab
from ..rows.store import RowStore
from ..trainable import BLOCK_VALUES
from .config import SparseConfig


class SparseShard(Shard):
    def __init__(self, config: SparseConfig) -> None:
        super().__init__()
        self._config = config
        self._slots = config.optimizer.slots()
        self._block = max(1, BLOCK_VALUES // config.dim)
        self.reset()

    def reset(self) -> None:
        dim = self._config.dim
        state = {name: Column(slot.dtype, slot.width(dim)) for name, slot in self._slots.items()}
        self.rows = RowStore({"weights": Column(np.float32, dim), **state})

    def pull(self, ids: U64, places: I64, out: F32, training: bool) -> None:
        """Put the row of each id at its place in `out`."""
        unknown = self.rows.find_into(ids, "weights", out, places)
        for block in self._blocks(len(unknown)):
            out[places[unknown[block]]] = self._first_values(ids[unknown[block]]) if training else 0

    def step(self, ids: U64, grads: F32, optimizer: Optimizer, factor: float, stamp: int) -> None:
        """One update for each of these distinct ids."""
        for block in self._blocks(len(ids)):
            rows, slab = self._find_or_create(ids[block], stamp)
            state = {name: slab[name] for name in self._slots}
            optimizer.step(slab["weights"], grads[block], state, factor)
            self.rows.write(rows, slab)

    def assign(self, ids: U64, places: I64, values: F32, stamp: int) -> None:
        """Set each id's row to the one at its place in `values`. The last of a repeated id wins."""
        for block in self._blocks(len(ids)):
            unique, groups = distinct(ids[block])
            last = np.zeros(len(unique), np.int64)
            np.maximum.at(last, groups, places[block])
            rows, slab = self._find_or_create(unique, stamp)
            slab["weights"][:] = values.take(last, axis=0)
            self.rows.write(rows, slab)

    def delete(self, ids: U64) -> int:
        rows, _, _ = self.rows.find(distinct(ids)[0])
        rows = rows[rows >= 0]
        self.rows.remove(rows)
        return len(rows)

    def _find_or_create(self, ids: U64, stamp: int) -> tuple[I64, Slab]:
        """The rows of distinct ids, and their contents, which the caller must write back."""
        rows, slab, unknown = self.rows.find(ids, "stamp", "weights", *self._slots)
        if len(unknown):
            rows[unknown] = self.rows.add(ids[unknown], stamp)
            slab["weights"][unknown] = self._first_values(ids[unknown])
            for name, slot in self._slots.items():
                slab[name][unknown] = slot.initial
        slab["stamp"].fill(stamp)
        return rows, slab

    def _first_values(self, ids: U64) -> F32:
        return self._config.initializer.rows(self._config.name, ids, self._config.dim)

    def _blocks(self, count: int) -> Iterator[slice]:
        """Slices of even size, since a small last block would cost as many calls as a full one."""
        blocks = max(1, round(count / self._block)) if count else 0
        return (slice(count * n // blocks, count * (n + 1) // blocks) for n in range(blocks))
