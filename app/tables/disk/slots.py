"""Which slots of a row file are in use, and which the next rows go to.

A slot is never overwritten while anything refers to it. So a snapshot of the data directory needs
only the slots' numbers, and a row that changes moves to another slot.
"""

import threading

import numpy as np
from numpy.typing import NDArray

from ..arrays import I64
from ..rows.pages import zeroed

# A slot's *holds*: whether a row has it, a bit for each of two snapshots, and a count of readers.
_ROW, SNAPSHOT_BITS, _READER = 1, (2, 4), 8
_NO_HOLDS = 0xFFFF
# Rows are written around a file of this many slots for each. With less, a write would pass over
# more slots that are taken; with more, the file would outgrow twice the rows.
_SPREAD, _LEAST_SPARE = 1.6, 0.05
_CHUNK = 1 << 20


class Slots:
    """They count from 1. Any thread may call these, each time with distinct slots."""

    def __init__(self, least: int) -> None:
        self._least = least  # slots, below which a file is not worth keeping small
        self._lock = threading.RLock()
        self._holds: NDArray[np.uint16] = np.zeros(1, np.uint16)
        self.extent = self._next = 1
        self.rows = self.used = 0

    @property
    def nbytes(self) -> int:
        return self.extent * self._holds.itemsize

    @property
    def limit(self) -> int:
        """The extent that it should stay within."""
        spare = self.used + _LEAST_SPARE * self.rows
        return int(max(self._least, _SPREAD * self.rows, spare))

    def take(self, count: int) -> I64:
        """Free slots for rows, as near each other as can be."""
        with self._lock:
            limit, found, left = self.limit + count, [], count
            window = max(4 * count, 4096)
            for stop in (limit, limit, self.extent + 2 * count + limit):  # on, around, and beyond
                while left and self._next < stop:
                    end = min(self._next + window, stop)
                    window = min(2 * window, _CHUNK)
                    self._reserve(end)
                    free = self._next + np.flatnonzero(self._holds[self._next : end] == 0)[:left]
                    self.add(free)
                    found.append(free)
                    left -= len(free)
                    self._next = end if left else int(free[-1]) + 1
                if left and stop == limit:
                    self._next = 1
            return np.sort(np.concatenate(found))

    def add(self, slots: I64, snapshot_bit: int = 0) -> None:
        """These now hold rows."""
        if len(slots):
            with self._lock:
                self._reserve(end := int(slots.max()) + 1)
                self.extent = max(self.extent, end)
                self._set(slots, self._holds[slots] | _ROW | snapshot_bit)
                self.rows += len(slots)

    def remove(self, slots: I64) -> None:
        """Their rows have changed, or are gone."""
        with self._lock:
            self._set(slots, self._holds[slots] & (_NO_HOLDS ^ _ROW))
            self.rows -= len(slots)

    def hold(self, slots: I64) -> None:
        """Keep these rows' slots as they are for a reader, until `let_go`."""
        with self._lock:
            self._holds[slots] += _READER

    def let_go(self, slots: I64) -> None:
        with self._lock:
            self._set(slots, self._holds[slots] - _READER)

    def keep(self, slots: I64, snapshot_bit: int) -> None:
        with self._lock:
            self._holds[slots] |= snapshot_bit

    def forget(self, snapshot_bit: int) -> None:
        for start in range(0, self.extent, _CHUNK):
            with self._lock:
                holds = self._holds[start : start + _CHUNK]
                self.used -= int(np.count_nonzero(holds == snapshot_bit))
                holds &= _NO_HOLDS ^ snapshot_bit

    def free(self, start: int, stop: int) -> tuple[I64, bool]:
        """Those between, and whether a reader holds any whose row is gone."""
        with self._lock:
            holds = self._holds[start : min(stop, self.extent)]
            is_awaited = bool(((holds >= _READER) & (holds % _READER == 0)).any())
            return start + np.flatnonzero(holds == 0), is_awaited

    def shorten(self) -> None:
        """Lower the extent to the last slot in use."""
        while self.extent > 1:
            with self._lock:
                start = max(1, self.extent - _CHUNK)
                in_use = np.flatnonzero(self._holds[start : self.extent])
                self.extent = start + (int(in_use[-1]) + 1 if len(in_use) else 0)
                self._next = min(self._next, self.extent)
                if len(in_use):
                    return

    def _set(self, slots: I64, holds: NDArray[np.integer]) -> None:
        self.used += int(np.count_nonzero(holds)) - int(np.count_nonzero(self._holds[slots]))
        self._holds[slots] = holds

    def _reserve(self, count: int) -> None:
        if count > len(self._holds):
            holds = zeroed(4 * count).view(np.uint16)
            holds[: self.extent] = self._holds[: self.extent]
            self._holds = holds
