"""The rows of a sparse table whose ids hash to one shard."""

from collections.abc import Iterator

import numpy as np

from ..arrays import F32, I64, U64
from ..base import Shard
from ..optimizers import Optimizer
from ..rows.hashing import distinct
from ..rows.records import Column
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
        for block in self._blocks(len(ids)):
            rows = self.rows.find(ids[block], reach=16 + 4 * self._config.dim)
            self.rows.read_into("weights", rows, out, places[block])
            if rows.min() < 0:
                unknown = np.flatnonzero(rows < 0)
                first_values = self._first_values(ids[block][unknown]) if training else 0
                out[places[block][unknown]] = first_values

    def step(self, ids: U64, grads: F32, optimizer: Optimizer, factor: float, stamp: int) -> None:
        """One update for each of these distinct ids."""
        for block in self._blocks(len(ids)):
            rows = self._find_or_create(ids[block], stamp)
            weights = self.rows.read("weights", rows)
            state = {name: self.rows.read(name, rows) for name in self._slots}
            optimizer.step(weights, grads[block], state, factor)
            for name, values in {"weights": weights, **state}.items():
                self.rows.write(name, rows, values)

    def assign(self, ids: U64, places: I64, values: F32, stamp: int) -> None:
        """Set each id's row to the one at its place in `values`. The last of a repeated id wins."""
        for block in self._blocks(len(ids)):
            unique, groups = distinct(ids[block])
            rows = self._find_or_create(unique, stamp)
            self.rows.write("weights", rows[groups], values.take(places[block], axis=0))

    def delete(self, ids: U64) -> int:
        rows = self.rows.find(distinct(ids)[0])
        rows = rows[rows >= 0]
        self.rows.remove(rows)
        return len(rows)

    def _find_or_create(self, ids: U64, stamp: int) -> I64:
        rows = self.rows.find(ids, reach=self.rows.record_size)
        if rows.min() < 0:
            unknown = np.flatnonzero(rows < 0)
            rows[unknown] = new = self.rows.add(ids[unknown], stamp)
            self.rows.write("weights", new, self._first_values(ids[unknown]))
            for name, slot in self._slots.items():
                self.rows.fill(name, new, slot.initial)
        self.rows.fill("stamp", rows, stamp)
        return rows

    def _first_values(self, ids: U64) -> F32:
        return self._config.initializer.rows(self._config.name, ids, self._config.dim)

    def _blocks(self, count: int) -> Iterator[slice]:
        """Slices of even size, since a small last block would cost as many calls as a full one."""
        blocks = max(1, round(count / self._block)) if count else 0
        return (slice(count * n // blocks, count * (n + 1) // blocks) for n in range(blocks))
