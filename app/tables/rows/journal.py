"""A bounded record of recent writes."""

from collections import deque
from itertools import takewhile

import numpy as np

from ..arrays import I64

_ENTRY_OVERHEAD = 256  # bytes of Python objects
_SMALL_STORE = 1 << 17


def room_for(extent: int) -> int:
    """The row numbers worth keeping. With more, sweeping the rows would be about as quick."""
    return extent if extent < _SMALL_STORE else max(_SMALL_STORE, extent // 8)


class Journal:
    """The rows that each stamp touched. It is complete for every stamp after `floor`."""

    def __init__(self) -> None:
        self.floor = 0
        self._entries: deque[tuple[int, bytes]] = deque()
        self._size = 0

    def add(self, stamp: int, touched: bytes, extent: int) -> None:
        """`touched` is int64s. Bytes are much quicker to make than an array, for each shard."""
        self._entries.append((stamp, touched))
        self._size += len(touched) + _ENTRY_OVERHEAD
        room = 8 * room_for(extent)
        while self._size > room:
            oldest, forgotten = self._entries.popleft()
            if oldest > self.floor:
                self.floor = oldest
            self._size -= len(forgotten) + _ENTRY_OVERHEAD

    def between(self, after: int, until: int) -> I64:
        """What was touched after one stamp and up to another, sorted, and each once."""
        recent = takewhile(lambda entry: entry[0] > after, reversed(self._entries))
        touched = [numbers for stamp, numbers in recent if stamp <= until]
        # `np.unique` hashes, which takes twenty times as long.
        rows = np.sort(np.frombuffer(b"".join(touched), np.int64))
        is_first = np.ones(len(rows), bool)
        np.not_equal(rows[1:], rows[:-1], out=is_first[1:])
        return rows[is_first]
