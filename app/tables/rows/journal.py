"""A bounded record of recent writes."""

from collections import deque
from itertools import takewhile
from typing import Any

import numpy as np
from numpy.typing import NDArray

_SMALLEST = 1 << 17
_ENTRY_OVERHEAD = 32  # An entry's Python objects take as much memory as this many numbers.


class Journal:
    """The rows or ids that each stamp touched. It is complete for every stamp after `floor`."""

    def __init__(self, dtype: type[np.integer[Any]]) -> None:
        self.floor = 0
        self.entries: deque[tuple[int, NDArray[Any]]] = deque()
        self._empty = np.empty(0, dtype)
        self._size = 0

    def add(self, stamp: int, touched: NDArray[Any], room: int) -> None:
        self.entries.append((stamp, touched))
        self._size += len(touched) + _ENTRY_OVERHEAD
        while self._size > max(room, _SMALLEST):
            oldest, forgotten = self.entries.popleft()
            self.floor = max(self.floor, oldest)
            self._size -= len(forgotten) + _ENTRY_OVERHEAD

    def clear(self) -> None:
        self.entries.clear()
        self._size = 0

    def between(self, after: int, until: int) -> NDArray[Any]:
        """What was touched after one stamp and up to another, sorted, and each once."""
        recent = takewhile(lambda entry: entry[0] > after, reversed(self.entries))
        touched = [numbers for stamp, numbers in recent if stamp <= until]
        return np.unique(np.concatenate([self._empty, *touched]))
