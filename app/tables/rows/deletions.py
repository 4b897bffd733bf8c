"""A bounded record of the ids that were deleted lately."""

import copy
from collections import deque
from itertools import takewhile
from typing import NamedTuple

import numpy as np

from ..arrays import I64, U64

BYTES_AN_ID = 24  # at most, with its stamp and its share of the Python objects
_SMALLEST_ROOM = 1 << 20
_ROOM_A_ROW = 4
_ENTRY_BYTES = 256
# A deletion of few ids joins the entry before it, until that has many.
_FEW, _MANY = 32, 256


def room_for(rows: int) -> int:
    """The bytes that the record may take, beside so many rows."""
    return max(_SMALLEST_ROOM, _ROOM_A_ROW * rows)


class _Entry(NamedTuple):
    ids: U64
    stamps: I64  # one for each id, rising, or one for them all

    @property
    def nbytes(self) -> int:
        return self.ids.nbytes + self.stamps.nbytes - 8 + _ENTRY_BYTES

    def between(self, after: int, until: int) -> tuple[U64, I64]:
        stamps = np.broadcast_to(self.stamps, len(self.ids))
        wanted = (stamps > after) & (stamps <= until)
        return self.ids[wanted], stamps[wanted]


class Deletions:
    """It is complete for every stamp after `floor`."""

    def __init__(self) -> None:
        self.floor = 0
        self._entries: deque[_Entry] = deque()
        self.count = self.nbytes = 0

    def add(self, stamp: int, ids: U64, room: int) -> None:
        entry = _Entry(ids, np.full(len(ids) if len(ids) <= _FEW else 1, stamp, np.int64))
        if len(ids) <= _FEW and self._entries:
            last = self._entries[-1]
            if len(last.ids) == len(last.stamps) < _MANY:
                self._count(self._entries.pop(), -1)
                entry = _Entry(np.append(last.ids, ids), np.append(last.stamps, entry.stamps))
        self._entries.append(entry)
        self._count(entry, 1)
        while self.nbytes > room:
            self.forget_until(int(self._entries[0].stamps[-1]))

    def forget_until(self, stamp: int) -> None:
        self.floor = max(self.floor, stamp)
        while self._entries and self._entries[0].stamps[-1] <= self.floor:
            self._count(self._entries.popleft(), -1)

    def copy(self) -> "Deletions":
        """Entries never change, so they are shared."""
        other = copy.copy(self)
        other._entries = self._entries.copy()
        return other

    def clear(self) -> None:
        self._entries.clear()
        self.count = self.nbytes = 0

    def listed(self, after: int, until: int = 2**62) -> tuple[U64, I64]:
        """The ids deleted after one stamp and up to another, in order, and their stamps."""
        recent = takewhile(lambda entry: entry.stamps[-1] > after, reversed(self._entries))
        found = [entry.between(after, until) for entry in recent][::-1]
        return (
            np.concatenate([np.empty(0, np.uint64), *(ids for ids, _ in found)]),
            np.concatenate([np.empty(0, np.int64), *(stamps for _, stamps in found)]),
        )

    def between(self, after: int, until: int) -> U64:
        """Those ids sorted, and each once."""
        return np.unique(self.listed(after, until)[0])

    def _count(self, entry: _Entry, sign: int) -> None:
        self.count += sign * len(entry.ids)
        self.nbytes += sign * entry.nbytes
