"""The rows of a shard on disk that are in memory, and which of them should leave next."""

from collections.abc import Mapping

import numpy as np

from ..arrays import I64
from ..rows import lines as kernels
from ..rows.records import Column, Records
from ..rows.segments import Mask

_BLOCK_BYTES = (2 << 20) - 1  # small, so that what one large request took can be given back
_BYTES_OF_USE = kernels.USE.itemsize + 4  # for each line, in the arrays of `_make_lines`
_MOST_HEADROOM = 32 << 20


class Cache(Records):
    """Its records are as they lie in the file, and its *lines* are their numbers.

    It never refuses a row, since a logged write cannot fail. Lines from `room` on take the excess.
    A method that takes `layout`, which is the store's, also keeps the rows' own records up to date.
    """

    def __init__(self, columns: Mapping[str, Column], size: int) -> None:
        super().__init__({"checksum": Column(np.uint64), **columns}, _BLOCK_BYTES)
        self.line_size = self.record_size + _BYTES_OF_USE
        self.used = self.extent = self._hand = 0
        self.uses, self._free = np.zeros(0, kernels.USE), np.zeros(0, np.uint32)
        self.set_size(size)

    def set_size(self, size: int) -> None:
        self.room = max(1, size // self.line_size)
        self._headroom = min(self.room // 32, _MOST_HEADROOM // self.line_size)
        free = np.flatnonzero(self.uses["row"][: min(self.room, self.extent)] < 0)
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

    def take(self, layout: I64, rows: I64, pins: int = 0) -> I64:
        """A line for each of these distinct rows, which have none."""
        reused = min(len(rows), self._free_count)
        self._free_count -= reused
        lines = self._free[self._free_count : self._free_count + reused].astype(np.int64)
        if reused < len(rows):
            beyond = self.room + np.flatnonzero(self.uses["row"][self.room : self.extent] < 0)
            beyond = beyond[: len(rows) - reused]
            extent = self.extent + len(rows) - reused - len(beyond)
            self.reserve(extent)
            if extent > len(self.uses):
                self._make_lines(max(extent, min(2 * extent, self.room + extent // 8)))
            lines = np.concatenate([lines, beyond, np.arange(self.extent, extent)])
            self.extent = extent
        kernels.link(layout, self.uses, rows, lines, pins)
        self.used += len(rows)
        return lines

    def free(self, layout: I64, lines: I64) -> None:
        """A request's pins stay on a line, and it takes them off again."""
        kernels.unlink(layout, self.uses, lines)
        self.used -= len(lines)
        low = lines[lines < self.room]
        self._free[self._free_count : self._free_count + len(low)] = low
        self._free_count += len(low)

    def pin(self, layout: I64, rows: I64) -> tuple[I64, I64]:
        """Gives the lines, for `unpin`, and the places of the rows that are only in the file."""
        lines, cold = np.empty_like(rows), np.empty_like(rows)
        hits, misses = kernels.pin(layout, self.uses, rows, lines, cold)
        return lines[:hits], cold[:misses]

    def unpin(self, lines: I64) -> None:
        kernels.unpin(self.uses, lines)

    def make_dirty(self, layout: I64, rows: I64) -> I64:
        """Gives the slots that they had. Rows without a line are passed over."""
        slots = np.empty_like(rows)
        return slots[: kernels.make_dirty(layout, self.uses, rows, slots)]

    def choose(self, count: int, only_clean: bool) -> I64:
        """Mark up to so many lines as leaving: the excess, then by the clock algorithm."""
        chosen = np.empty(count, np.int64)
        within, beyond = np.split(self.uses[: self.extent], [self.room])
        first, _ = kernels.choose(beyond, 0, False, only_clean, chosen)
        chosen[:first] += self.room
        others, self._hand = kernels.choose(within, self._hand, True, only_clean, chosen[first:])
        return chosen[: first + others]

    def stay(self, lines: I64) -> None:
        """These chosen lines could not be written."""
        self.uses["is_leaving"][lines] = False

    def let_leave(self, layout: I64, lines: I64, slots: I64) -> Mask:
        """These chosen lines were written to these slots. Gives which of them are still good.

        The others have changed meanwhile, or are gone. One that was pinned meanwhile stays, clean.
        """
        is_stored = np.empty(len(lines), bool)
        kernels.make_clean(layout, self.uses, lines, slots, is_stored)
        self.free(layout, lines[is_stored & (self.uses["pins"][lines] == 0)])
        return is_stored

    def trim(self) -> None:
        """Give back the memory of the excess, as far as that has left."""
        if self.extent > self.room:
            beyond = self.uses[self.room : self.extent]
            busy = np.flatnonzero((beyond["row"] >= 0) | (beyond["pins"] > 0))
            self.extent = self.room + (int(busy[-1]) + 1 if len(busy) else 0)
            self.release(self.extent + self.extent // 16)
            if len(self.uses) > 2 * self.extent:
                self._make_lines(self.extent)

    def _make_lines(self, count: int) -> None:
        uses = np.zeros(count, kernels.USE)
        free = np.zeros(count, np.uint32)  # a stack of the free lines below `room`
        uses[: self.extent], free[: self.extent] = (
            self.uses[: self.extent],
            self._free[: self.extent],
        )
        self.uses, self._free = uses, free
