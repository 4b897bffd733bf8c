"""Rows that are only in the file, and reading them with no lock held."""

import weakref
from typing import NamedTuple, Self

import numpy as np

from ..arrays import I64, U64
from ..rows.lines import compare
from ..rows.records import Records, Words
from ..rows.segments import Mask
from ..rows.xxh64 import Bytes
from .file import RowFile, seeds_of


class Cold(NamedTuple):
    """Distinct rows, in the order of their slots."""

    rows: I64
    ids: U64
    stamps: I64
    slots: I64

    @classmethod
    def among(cls, store: Records, rows: I64) -> Self:
        """Each of `rows` has a slot, and may be there twice. Hold the store's lock."""
        batch = Records.read(store, rows, "id", "stamp", "slot")
        slots = batch["slot"].reshape(-1).astype(np.int64)
        order = slots.argsort()
        slots, is_first = slots[order], np.ones(len(rows), bool)
        np.not_equal(slots[1:], slots[:-1], out=is_first[1:])
        order = order[is_first]
        return cls(
            rows[order], batch["id"].take(order), batch["stamp"].take(order), slots[is_first]
        )

    def read(self, file: RowFile) -> tuple[Bytes, I64]:
        return file.read(self.slots, seeds_of(self.ids, self.stamps))

    def is_unchanged(self, store: Records) -> Mask:
        """Whether each is still that row, in that slot, and not in the cache. Hold the lock."""
        is_same = np.empty(len(self.rows), bool)
        compare(store.layout, *self, is_same)
        return is_same


class Gaps(NamedTuple):
    """What a batch of `words`, with the columns of `spans`, still lacks."""

    slots: I64
    places: I64  # in the batch, of each slot's row
    spans: I64
    words: Words


class LaterRead:
    """Holds rows' slots until it is called, or dropped. So their rows may change meanwhile."""

    def __init__(self, file: RowFile, cold: Cold, gaps: Gaps) -> None:
        self._file, self._cold, self._gaps = file, cold, gaps
        file.slots.hold(cold.slots)
        self._let_go = weakref.finalize(self, file.slots.let_go, cold.slots)

    def __call__(self) -> None:
        if len(unsound := self._read()):
            raise self._file.damaged(int(self._cold.ids[unsound[0]]))

    def unsound(self) -> I64:
        """In place of a call. Gives the damaged rows, for which it has read zeros."""
        return self._cold.rows[self._read()]

    def _read(self) -> I64:
        cold, (slots, places, spans, words) = self._cold, self._gaps
        records, unsound = cold.read(self._file)
        self._let_go()
        records[unsound] = 0
        sources, start = cold.slots.searchsorted(slots), 0
        count = words.nbytes // int(spans[:, 1].sum())
        for offset, size, is_on_disk in spans.tolist():
            if is_on_disk:
                column = np.ndarray((count, size), np.uint8, words, start)
                column[places] = records[sources, offset : offset + size]
            start += count * size
        return unsound
