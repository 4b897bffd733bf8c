"""A contiguous section of a dense table."""

import numpy as np

from ..arrays import F32
from ..base import Shard
from ..initializers import Initializer
from ..optimizers import Optimizer
from ..trainable import BLOCK_VALUES


class DenseShard(Shard):
    """Elements `start` to `stop` - 1, shaped as one row, which is how optimizers see them."""

    def __init__(self, start: int, stop: int, optimizer: Optimizer) -> None:
        super().__init__()
        self.start, self.stop = start, stop
        self.slots = optimizer.slots()
        self.weights = np.empty((1, stop - start), np.float32)
        self.state = {
            name: np.empty((1, slot.width(stop - start)), slot.dtype)
            for name, slot in self.slots.items()
        }

    def reset(self, table: str, initializer: Initializer) -> None:
        for first in range(self.start, self.stop, BLOCK_VALUES):
            positions = np.arange(first, min(first + BLOCK_VALUES, self.stop), dtype=np.uint64)
            self.write(first, initializer.rows(table, positions, 1).reshape(-1))
        for name, slot in self.slots.items():
            self.state[name].fill(slot.initial)

    def read(self, start: int, out: F32) -> None:
        """Fill in this shard's share of `out`, which begins at element `start` of the table."""
        mine, theirs = self._overlap(start, len(out))
        out[theirs] = self.weights[0, mine]

    def write(self, start: int, values: F32) -> None:
        mine, theirs = self._overlap(start, len(values))
        self.weights[0, mine] = values[theirs]

    def step(self, grads: F32, optimizer: Optimizer, factor: float) -> None:
        """One update with this shard's own section of the gradient."""
        size = self.stop - self.start
        block = size if optimizer.needs_whole_rows() else BLOCK_VALUES
        for first in range(0, size, block):
            span, last = slice(first, first + block), first + block >= size
            # Every block starts from the same per-row state, and the last one's change is kept.
            state = {
                name: (array if last else array.copy())
                if self.slots[name].per_row
                else array[:, span]
                for name, array in self.state.items()
            }
            optimizer.step(self.weights[:, span], grads[None, span], state, factor)

    def _overlap(self, start: int, count: int) -> tuple[slice, slice]:
        low = max(start, self.start)
        high = max(low, min(start + count, self.stop))
        return slice(low - self.start, high - self.start), slice(low - start, high - start)
