"""Building a larger index a little at a time, so that no write waits for all of it."""

import weakref
from collections.abc import Callable

import numpy as np

from ..arrays import I64, U64
from .index import HashIndex

# It starts when the index in use is this full, and must be done before that one overflows.
HEAD_START = 15 / 16
_BYTES_TOUCHED_FOR_A_ROW = 64  # which takes about as long as inserting one
_CHUNK = 65_536


class IncrementalRehash:
    """The next index. Its pages are touched first, and then it takes the rows in order."""

    def __init__(self, capacity: int, live: Callable[[I64], tuple[U64, I64]]) -> None:
        self.index = HashIndex(capacity)
        self._live = weakref.WeakMethod(live)  # A cycle would keep a dropped table, and its files.
        self._touching = self.index.nbytes // _BYTES_TOUCHED_FOR_A_ROW
        self._done = 0  # of the work, counted in rows

    def advance(self, share: float, extent: int) -> None:
        """Get this share of the work done, for the rows below `extent`."""
        goal = int(share * (self._touching + extent))
        if self._done < min(goal, self._touching):
            span = self._done, min(goal, self._touching)
            self.index.touch(*(_BYTES_TOUCHED_FOR_A_ROW * end for end in span))
        live = self._live()
        assert live is not None
        for first in range(max(0, self._done - self._touching), goal - self._touching, _CHUNK):
            self.index.insert(*live(np.arange(first, min(first + _CHUNK, goal - self._touching))))
        self._done = max(self._done, goal)

    def taken(self, rows: I64) -> I64:
        """The rows that it has already copied, whose changes it must therefore get too."""
        return rows[rows < self._done - self._touching]
