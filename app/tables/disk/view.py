"""A disk store at a cut, for a snapshot that leaves the rows in their file."""

from collections.abc import Mapping

import numpy as np

from paramserver.protocol.text_keys import Keys

from ..arrays import I64
from ..plan import Result
from ..rows.store import nothing_left
from ..rows.view import Rows, RowsView, as_part
from ..views import PART_BYTES
from .store import DiskStore


class LinkedView(RowsView):
    """It gives `rows` parts for those that the file lacks, and `slots` parts for all others."""

    def __init__(self, store: DiskStore, names: Mapping[str, str]) -> None:
        self._disk, self._bit = store, store.folder.next_bit
        self._row_names = list(names)
        self._slot_names = [*(name for name in names if not store.is_on_disk(name)), "slot"]
        self._collected: dict[str, list[Rows]] = {"rows": [], "slots": []}
        super().__init__(store, "rows", {**names, "slot": "slots"}, 0)

    def next_part(self) -> Result | None:
        while (rows := self._next_rows(self._chunk)) is not None:
            kind = "slots" if "slot" in rows.batch else "rows"
            if rows.batch.count:
                self._collected[kind].append(rows)
                if sum(each.nbytes for each in self._collected[kind]) > PART_BYTES // 4:
                    return self._take(kind)
        for kind, collected in self._collected.items():
            if collected:
                return self._take(kind)
        self._disk.file.mend()
        self._disk.file.sync()
        self._disk.folder.sync()
        return None

    def _take(self, kind: str) -> Result:
        collected, self._collected[kind] = self._collected[kind], []
        names = collected[0].batch
        columns = {name: np.concatenate([rows.batch[name] for rows in collected]) for name in names}
        keys: list[Keys] = [rows.keys for rows in collected if rows.keys is not None]
        return as_part(kind, self._names, columns, keys)

    def _read(self, rows: I64) -> Rows:
        """Those with a slot. The others join the copies, which come next."""
        store = self._disk
        slots = store.read(rows, "slot")["slot"][:, 0].astype(np.int64)
        store.file.slots.keep(slots[slots > 0], self._bit)
        if len(dirty := rows[slots == 0]):
            self._keep_copy(
                Rows(store.read(dirty, *self._row_names), store.keys(dirty), nothing_left)
            )
        stored = rows[slots > 0]
        return Rows(store.read(stored, *self._slot_names), store.keys(stored), nothing_left)
