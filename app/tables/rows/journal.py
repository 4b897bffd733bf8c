"""A bounded record of recent writes."""

from collections import deque
from itertools import takewhile

import numpy as np

from ..arrays import I64

_ENTRY_OVERHEAD = 32  # An entry's Python objects take as much memory as this many numbers.
_SMALL_STORE = 1 << 17


def room_for(extent: int) -> int:
    """The row numbers worth keeping. With more, sweeping the rows would be about as quick."""
    return extent if extent < _SMALL_STORE else max(_SMALL_STORE, extent // 8)


class Journal:
    """The rows that each stamp touched. It is complete for every stamp after `floor`."""

    def __init__(self) -> None:
        self.floor = 0
        self._entries: deque[tuple[int, I64]] = deque()
        self._size = 0

    def add(self, stamp: int, touched: I64, extent: int) -> None:
        room = room_for(extent)
        if not self._entries and len(touched) + _ENTRY_OVERHEAD > room:
            self.floor = max(self.floor, stamp)
            return
        self._entries.append((stamp, touched.copy()))  # A view would keep a whole group's rows.
        self._size += len(touched) + _ENTRY_OVERHEAD
        while self._size > room:
            oldest, forgotten = self._entries.popleft()
            self.floor = max(self.floor, oldest)
            self._size -= len(forgotten) + _ENTRY_OVERHEAD

    def between(self, after: int, until: int) -> I64:
        """What was touched after one stamp and up to another, sorted, and each once."""
        recent = takewhile(lambda entry: entry[0] > after, reversed(self._entries))
        touched = [numbers for stamp, numbers in recent if stamp <= until]
        return np.unique(np.concatenate([np.empty(0, np.int64), *touched]))
