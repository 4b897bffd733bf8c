"""A contiguous section of a dense table."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..arrays import F32, I64
from ..initializers import Initializer
from ..optimizers import Optimizer
from ..plan import Result
from ..trainable import HELD_OVERHEAD, TrainableShard
from ..views import PART_BYTES
from .view import DenseView

# Updates go through memory in blocks of this many values, whose temporaries stay in cache.
_BLOCK_VALUES = 65_536


class Held(NamedTuple):
    """A sum of gradients, and how many went into it: into all of it, or into each element."""

    sums: F32
    counts: int | NDArray[Any]

    def plus(self, other: "Held") -> "Held":
        return Held(self.sums + other.sums, self.counts + other.counts)


class DenseShard(TrainableShard[Held]):
    """Elements `start` to `stop` - 1, shaped as one row, which is how optimizers see them."""

    def __init__(self, start: int, stop: int, optimizer: Optimizer) -> None:
        super().__init__()
        self.start, self.stop = start, stop
        # By worker: the weights to set when the round closes, and NaN for those to leave.
        self.held_sets: dict[int, F32] = {}
        self._views: list[DenseView] = []
        self.slots = optimizer.slots()
        self.weights = np.empty((1, stop - start), np.float32)
        self.state = {
            name: np.empty((1, slot.width(stop - start)), slot.dtype)
            for name, slot in self.slots.items()
        }

    def reset(self, table: str, initializer: Initializer, optimizer: Optimizer) -> None:
        self.take_held([])
        for first in range(self.start, self.stop, _BLOCK_VALUES):
            positions = np.arange(first, min(first + _BLOCK_VALUES, self.stop), dtype=np.uint64)
            seeds = np.full_like(positions, initializer.seed_of(table))
            self.write(first, optimizer.bound(initializer.rows(seeds, positions, 1)).reshape(-1))
        for name, slot in self.slots.items():
            self.state[name].fill(slot.initial)

    def read(self, start: int, out: F32) -> None:
        """Fill in this shard's share of `out`, which begins at element `start` of the table."""
        mine, theirs = self._overlap(start, len(out))
        out[theirs] = self.weights[0, mine]

    def write(self, start: int, values: F32) -> None:
        self._preserve()
        mine, theirs = self._overlap(start, len(values))
        self.weights[0, mine] = values[theirs]

    def share(self, grads: F32, positions: I64 | int) -> tuple[F32, I64 | None]:
        """This shard's part of a gradient for distinct positions, or for all from this one on."""
        if isinstance(positions, int):
            mine, theirs = self._overlap(positions, len(grads))
            is_all = mine.stop - mine.start == self.stop - self.start
            return grads[theirs], None if is_all else np.arange(mine.start, mine.stop)
        inside = (positions >= self.start) & (positions < self.stop)
        return grads[inside], positions[inside] - self.start

    def hold(self, grads: F32, positions: I64 | None, worker: int, copy: bool) -> None:
        """`copy` says that `grads` are a view of more than is worth keeping."""
        copy = copy and positions is None and worker not in self.held
        held = Held(grads.copy() if copy else grads, 1)
        if positions is not None:
            size = self.stop - self.start
            sums, counts = np.zeros(size, np.float32), np.zeros(size, np.int32)
            sums[positions], counts[positions] = grads, 1
            held = Held(sums, counts)
        self._keep(worker, self.held[worker].plus(held) if worker in self.held else held)

    def overlaps(self, start: int, count: int) -> bool:
        return max(start, self.start) < min(start + count, self.stop)

    def hold_set(self, start: int, values: F32, worker: int) -> None:
        if worker not in self.held_sets:
            self.held_sets[worker] = np.full(self.stop - self.start, np.nan, np.float32)
            self.held_bytes += self.size_held(whole=True)
        mine, theirs = self._overlap(start, len(values))
        self.held_sets[worker][mine] = values[theirs]

    def discard(self, worker: int) -> None:
        super().discard(worker)
        if self.held_sets.pop(worker, None) is not None:
            self.held_bytes -= self.size_held(whole=True)

    def take_held(self, workers: Sequence[int]) -> list[Held]:
        self.held_sets = {}
        return super().take_held(workers)

    def size_held(self, whole: bool) -> int:
        """The bytes of a worker's sum. Unless each push was for all of it, there are counts too."""
        return (4 if whole else 8) * (self.stop - self.start) + HELD_OVERHEAD

    def _keep(self, worker: int, held: Held) -> None:
        self.keep(worker, held, self.size_held(whole=isinstance(held.counts, int)))

    def pour(
        self, workers: Sequence[int], divisor: int | None, optimizer: Optimizer, factor: float
    ) -> None:
        # The lowest worker's goes last, and wins, as rank 0 does in a broadcast.
        for worker in sorted(self.held_sets.keys() & workers, reverse=True):
            self._preserve()
            values = self.held_sets[worker]
            np.copyto(self.weights[0], values, where=~np.isnan(values))
        if not (held := self.take_held(workers)):
            return
        (sums, counts), positions = functools.reduce(Held.plus, held), None
        if isinstance(counts, np.ndarray):
            positions = np.flatnonzero(counts)
            sums, counts = sums[positions], counts[positions]
        self.step(
            np.divide(sums, divisor or counts, dtype=np.float32), positions, optimizer, factor
        )

    def step(self, grads: F32, positions: I64 | None, optimizer: Optimizer, factor: float) -> None:
        """One update, of the whole shard or of only these positions in it."""
        self._preserve()
        if positions is None:
            self._step_all(grads, optimizer, factor)
            return
        per_element = [name for name, slot in self.slots.items() if not slot.per_row]
        weights = self.weights[:, positions]
        state = self.state | {name: self.state[name][:, positions] for name in per_element}
        optimizer.step(weights, grads[None], state, factor)
        self.weights[:, positions] = weights
        for name in per_element:
            self.state[name][:, positions] = state[name]

    def _step_all(self, grads: F32, optimizer: Optimizer, factor: float) -> None:
        size = self.stop - self.start
        block = size if optimizer.needs_whole_rows() else _BLOCK_VALUES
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

    def view(self) -> DenseView:
        view = DenseView(self.parts())
        self._views = [*(each for each in self._views if not each.is_closed), view]
        return view

    def _preserve(self) -> None:
        """Call before the weights or the state change."""
        while self._views:
            self._views.pop().preserve()

    def parts(self) -> Iterator[Result]:
        """They hold slices of its own arrays."""
        step = PART_BYTES // (4 * (1 + len(self.slots)))
        for first in range(0, self.stop - self.start, step):
            span = slice(first, first + step)
            state = {
                f"state_{name}": array[0] if self.slots[name].per_row else array[0, span]
                for name, array in self.state.items()
            }
            start, values = self.start + first, self.weights[0, span]
            yield {"part": "weights", "start": start, "values": values, **state}

    def held_parts(self) -> Iterator[Result]:
        for worker, (sums, counts) in self.held.items():  # Sums are replaced, and never changed.
            held = {"worker": worker, "start": self.start, "grads": sums, "counts": counts}
            yield {"part": "held", **held}
        for worker, values in self.held_sets.items():
            held = {"worker": worker, "start": self.start, "values": values.copy()}
            yield {"part": "held_set", **held}

    def load(self, part: Result) -> None:
        if part["part"] == "held":
            self._load_held(part["worker"], part["start"], Held(part["grads"], part["counts"]))
            return
        if part["part"] == "held_set":
            if self.overlaps(part["start"], len(part["values"])):
                self.hold_set(part["start"], part["values"], part["worker"])
            return
        mine, theirs = self._overlap(part["start"], len(part["values"]))
        self.weights[0, mine] = part["values"][theirs]
        for name, array in self.state.items():
            if (state := part.get(f"state_{name}")) is None:  # A rewrite has just added it.
                continue
            if self.slots[name].per_row:
                array[0] = state
            else:
                array[0, mine] = state[theirs]

    def _load_held(self, worker: int, start: int, held: Held) -> None:
        """After a rewrite, a worker's sum may come in pieces."""
        size = self.stop - self.start
        if (start, len(held.sums)) == (self.start, size):
            self._keep(worker, held)
            return
        if worker not in self.held:
            self._keep(worker, Held(np.zeros(size, np.float32), np.zeros(size, np.int32)))
        if self.overlaps(start, len(held.sums)):
            mine, theirs = self._overlap(start, len(held.sums))
            for own, given in zip(self.held[worker], held, strict=True):
                own[mine] = np.broadcast_to(given, len(held.sums))[theirs]  # type: ignore[index]

    def _overlap(self, start: int, count: int) -> tuple[slice, slice]:
        low = max(start, self.start)
        high = max(low, min(start + count, self.stop))
        return slice(low - self.start, high - self.start), slice(low - start, high - start)
