"""Which rows of a store were written least recently."""

import numpy as np

from ..arrays import I64
from .store import RowStore

BYTES_A_ROW = 4  # 16 for each that is listed
SCRATCH_A_ROW = 48  # while they are sorted, if all have one stamp


class Recency:
    """Finds the oldest rows from their stamps alone, so that writes need keep no list in order.

    One sweep lists the oldest quarter. An entry holds for as long as its row's stamp is the same.
    """

    def __init__(self, store: RowStore) -> None:
        self._store = store
        self._rows = self._stamps = np.empty(0, np.int64)

    def oldest(self, count: int) -> I64:
        """Up to `count` rows, by stamp and then by id."""
        window = count = min(count, len(self._store))
        while True:
            rows, stamps = self._rows[:window], self._stamps[:window]
            kept = np.flatnonzero(self._store.stamps(rows) == stamps)
            gone = len(rows) - len(kept)
            rows[gone:], stamps[gone:] = rows[kept], stamps[kept]
            self._rows, self._stamps = self._rows[gone:], self._stamps[gone:]
            if len(kept) >= count:
                oldest = self._rows[:count].copy()
                if count > len(self._store) // 4:  # A longer list is not worth its memory.
                    self._rows = self._stamps = np.empty(0, np.int64)
                return oldest
            if len(kept) == len(self._rows):
                self._list(max(count, len(self._store) // 4))
            else:
                window *= 2

    def _list(self, count: int) -> None:
        stamps = np.concatenate([self._store.stamps(rows) for rows in self._store.sweep()])
        stamps.partition(count - 1)
        latest = stamps[count - 1]
        del stamps
        rows = np.concatenate([r[self._store.stamps(r) <= latest] for r in self._store.sweep()])
        stamps = self._store.stamps(rows)
        order = np.lexsort((self._store.ids(rows), stamps))[:count]
        self._rows, self._stamps = rows[order], stamps[order]
