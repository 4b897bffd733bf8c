"""The rows of a shard on disk that are in memory, and which of them should leave next."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..arrays import I64
from ..rows.records import Column, Records

_BLOCK_BYTES = (2 << 20) - 1  # small, so that what one large request took can be given back
_HOTTEST = 7
_BYTES_OF_USE = 23  # for each line, in the arrays of `_make_lines`
_MOST_HEADROOM = 32 << 20


class Cache(Records):
    """Its records are as they lie in the file, and its *lines* are their numbers.

    It never refuses a row, since a logged write cannot fail. Lines from `room` on take the excess.
    """

    def __init__(self, columns: Mapping[str, Column], size: int) -> None:
        super().__init__({"checksum": Column(np.uint64), **columns}, _BLOCK_BYTES)
        self.line_size = self.record_size + _BYTES_OF_USE
        self.used = self.extent = self._hand = 0
        self._make_lines(0)
        self.resize(size)

    def resize(self, size: int) -> None:
        self.room = max(1, size // self.line_size)
        self._headroom = min(self.room // 32, _MOST_HEADROOM // self.line_size)
        free = np.flatnonzero(self.rows[: min(self.room, self.extent)] < 0)
        self._free[: len(free)], self._free_count = free, len(free)

    @property
    def is_over(self) -> bool:
        return self.used > self.room

    @property
    def is_nearly_full(self) -> bool:
        return self.used > self.room - self._headroom

    @property
    def excess(self) -> int:
        """How many rows should leave, once some must."""
        return self.used - (self.room - 2 * self._headroom)

    def take(self, rows: I64) -> I64:
        """A line for each of these distinct rows."""
        reused = min(len(rows), self._free_count)
        self._free_count -= reused
        lines = self._free[self._free_count : self._free_count + reused]
        if reused < len(rows):
            beyond = self.room + np.flatnonzero(self.rows[self.room : self.extent] < 0)
            beyond = beyond[: len(rows) - reused]
            extent = self.extent + len(rows) - reused - len(beyond)
            self.reserve(extent)
            if extent > len(self.rows):
                self._make_lines(max(extent, min(2 * extent, self.room + extent // 8)))
            lines = np.concatenate([lines, beyond, np.arange(self.extent, extent)])
            self.extent = extent
        self.rows[lines], self._heat[lines] = rows, 0
        self.used += len(rows)
        return lines.copy()

    def free(self, lines: I64) -> None:
        """A request's pins stay on a line, and it takes them off again."""
        self.rows[lines] = -1
        self.is_dirty[lines] = self.is_leaving[lines] = False
        self.used -= len(lines)
        low = lines[lines < self.room]
        self._free[self._free_count : self._free_count + len(low)] = low
        self._free_count += len(low)

    def pin(self, lines: I64, is_hit: bool) -> None:
        """A line that is given twice counts once, here and in `unpin`."""
        self.pins[lines] += 1
        if is_hit:
            self._heat[lines] = np.minimum(self._heat[lines] + 1, _HOTTEST)

    def unpin(self, lines: I64) -> None:
        self.pins[lines] -= 1

    def choose(self, count: int, only_clean: bool) -> I64:
        """Mark up to so many lines as leaving: the excess, then by the clock algorithm."""
        chosen = [
            self.room
            + np.flatnonzero(self._idle(slice(self.room, self.extent), only_clean))[:count]
        ]
        left, end = count - len(chosen[0]), min(self.room, self.extent)
        passed = 0
        while left and passed < (_HOTTEST + 1) * end:
            start = self._hand if self._hand < end else 0
            window = slice(start, min(start + max(8 * left, 4096), end))
            heat = self._heat[window]
            cold = np.flatnonzero(self._idle(window, only_clean) & (heat == 0))[:left]
            self.is_leaving[start + cold] = True
            chosen.append(start + cold)
            left -= len(cold)
            heat = heat if left else heat[: cold[-1] + 1]
            heat -= heat > 0
            self._hand, passed = start + len(heat), passed + len(heat)
        self.is_leaving[chosen[0]] = True
        return np.concatenate(chosen)

    def trim(self) -> None:
        """Give back the memory of the excess, as far as that has left."""
        if self.extent > self.room:
            beyond = slice(self.room, self.extent)
            busy = np.flatnonzero((self.rows[beyond] >= 0) | (self.pins[beyond] > 0))
            self.extent = self.room + (int(busy[-1]) + 1 if len(busy) else 0)
            self.release(self.extent + self.extent // 16)
            if len(self.rows) > 2 * self.extent:
                self._make_lines(self.extent)

    def _idle(self, lines: slice, only_clean: bool) -> NDArray[np.bool_]:
        idle: NDArray[np.bool_] = (
            (self.rows[lines] >= 0) & (self.pins[lines] == 0) & ~self.is_leaving[lines]
        )
        return idle & ~self.is_dirty[lines] if only_clean else idle

    def _make_lines(self, count: int) -> None:
        def resized(name: str, dtype: type[np.generic]) -> NDArray[Any]:
            array = np.zeros(count, dtype)
            array[: self.extent] = getattr(self, name, array)[: self.extent]
            return array

        self.rows = resized("rows", np.int64)  # -1 for a free line
        self.pins = resized("pins", np.int32)  # of the requests that are about to use it
        self._heat = resized("_heat", np.uint8)
        self.is_dirty = resized("is_dirty", np.bool_)  # The file lacks it.
        self.is_leaving = resized("is_leaving", np.bool_)  # A write takes this off again.
        self._free = resized("_free", np.int64)  # a stack of the free lines below `room`
