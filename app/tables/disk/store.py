"""A row store whose weights and optimizer state are in a file, or in a cache in front of it.

Every row still has a small record in memory, under the number that it would have in any store.
So stamps, journals, eviction and cursors work as they do there, and never read the disk.
"""

import logging
import weakref
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..arrays import I64, U64
from ..refusals import Refusal
from ..rows.keyed import KeyedStore
from ..rows.lookup import find_rows
from ..rows.records import Column, Records, RowBatch
from ..rows.store import RowStore, nothing_left
from .cache import Cache
from .file import RowFile, seeds_of
from .folder import RowFolder, required

logger = logging.getLogger("paramserver")

Arrays = Mapping[str, NDArray[Any]]

_BYTES_AT_ONCE = 2 << 20  # that move while the lock is held
_MOST_EXCESS = 256 << 20  # that a load may leave in memory while the disk is full
_BYTES_OF_HOLDS = 3  # for each row
_NONE = np.empty(0, np.int64)


class _Cold(NamedTuple):
    """Distinct rows that are only in the file, in the order of their slots."""

    rows: I64
    ids: U64
    stamps: I64
    slots: I64


class DiskStore(RowStore):
    """A record's `line` is its place in the cache plus one, and its `slot` that in the file.

    Either may be 0. Threads move rows between the two at any time, so all methods take the lock.
    None holds it while it reads or writes the file.
    """

    def __init__(
        self,
        columns: Mapping[str, Column],
        on_disk: Collection[str],
        memory: int,
        folder: RowFolder | None,
    ) -> None:
        near = {name: column for name, column in columns.items() if name not in on_disk}
        super().__init__({**near, "line": Column(np.uint32), "slot": Column(np.uint32)})
        self._whole = Records({"id": self.columns["id"], "stamp": self.columns["stamp"], **columns})
        self.row_size = self._whole.record_size
        self._on_disk = frozenset(on_disk)
        self._cache = Cache({name: columns[name] for name in on_disk}, memory)
        self.slot_size = self._cache.record_size
        self._chunk = max(1, _BYTES_AT_ONCE // self.slot_size)
        self._folder = folder  # None if it is only there to be measured
        self._file = folder.open(self, self.slot_size) if folder else None
        self._fault: OSError | None = None  # of the latest write
        self._is_making_room = False
        self._lost = _NONE  # the damaged rows of the write under way
        self._lacks_slots = False  # while a snapshot has yet to say which are taken

    @property
    def file(self) -> RowFile:
        assert self._file is not None
        return self._file

    @property
    def folder(self) -> RowFolder:
        return required(self._folder)

    @property
    def all_columns(self) -> Mapping[str, Column]:
        return self._whole.columns

    @property
    def is_over(self) -> bool:
        return self._cache.is_over

    def is_on_disk(self, name: str) -> bool:
        return name in self._on_disk

    def span_in_slot(self, name: str) -> I64:
        span: I64 = self._cache.spans(name)[0]
        return span

    def record_bytes(self, extent: int) -> int:
        cached = min(extent, self._cache.room) * self._cache.line_size
        return extent * (self.record_size + _BYTES_OF_HOLDS) + cached

    def next_mapping(self) -> int:
        return super().next_mapping() + self._cache.next_mapping()

    def resize(self, memory: int) -> None:
        with self.lock:
            self._cache.resize(memory)
        self._start_making_room()

    def batch(self, count: int, *names: str) -> RowBatch:
        if self._on_disk.isdisjoint(names):
            return super().batch(count, *names)
        return self._whole.batch(count, *names)

    def find(self, ids: U64, *names: str) -> tuple[I64, RowBatch, I64]:
        with self.lock:
            if self._on_disk.isdisjoint(names):
                return super().find(ids, *names)
            rows, _, unknown = super().find(ids)
        return rows, self.read(rows, *names), unknown

    def read(self, rows: I64, *names: str) -> RowBatch:
        if self._on_disk.isdisjoint(names):
            with self.lock:
                return super().read(rows, *names)
        batch, finish = self.read_later(rows, *names)
        finish()
        return batch

    def read_later(self, rows: I64, *names: str) -> tuple[RowBatch, Callable[[], None]]:
        batch = self.batch(len(rows), *names)
        return batch, self.read_into(rows, batch)

    def read_into(self, rows: I64, arrays: Arrays) -> Callable[[], None]:
        """Rows that are -1 are passed over. The function reads those that the cache lacks."""
        with self.lock:
            far = {name: values for name, values in arrays.items() if name in self._on_disk}
            for name in arrays.keys() - far.keys():
                self.copy_column(rows, name, arrays[name], store=False)
            if not far:
                return nothing_left
            lines = self._column(rows, "line") - 1
            for name, values in far.items():
                self._cache.copy_column(lines, name, values, store=False)
            if len(places := np.flatnonzero((lines < 0) & (rows >= 0))) == 0:
                return nothing_left
            return _LaterRead(
                self, self._cold(rows[places]), self._column(rows[places], "slot"), places, far
            )

    def read_to_write(self, rows: I64, arrays: Arrays) -> None:
        """A logged write cannot be refused, so it passes over damaged rows. They stay damaged."""
        finish = self.read_into(rows, arrays)
        if isinstance(finish, _LaterRead) and len(lost := finish.unsound()):
            logger.error("%s", self.file.damaged(int(self.ids(lost)[0])).detail)
            self._lost = lost

    def sample(self, count: int, *names: str) -> RowBatch:
        """Of those in memory."""
        with self.lock:
            rows = self._cache.rows[: self._cache.extent : 1 + self._cache.extent // count]
            return self.read(rows[rows >= 0], *names)

    def write(self, rows: I64, batch: Arrays) -> None:
        """To distinct rows. It has all the columns that go to disk, or none."""
        with self.lock:
            self.preserve(rows)
            for name in batch.keys() - self._on_disk:
                self.copy_column(rows, name, batch[name], store=True)
            if self._on_disk.isdisjoint(batch):
                return
            if len(self._lost):  # With their new stamps, their slots can never pass as sound.
                lost, self._lost = self._lost, _NONE
                lines = self._column(lost, "line") - 1
                self._take_lines(lines[lines >= 0])
                is_sound = ~np.isin(rows, lost)
                rows, batch = rows[is_sound], {name: batch[name][is_sound] for name in batch}
            lines = self._column(rows, "line") - 1
            if len(absent := np.flatnonzero(lines < 0)):
                lines[absent] = self._give_lines(rows[absent])
            for name in self._on_disk:
                self._cache.copy_column(lines, name, batch[name], store=True)
            self._make_dirty(rows, lines)
        self._start_making_room()

    def add(self, ids: U64, stamp: int) -> I64:
        with self.lock:
            return super().add(ids, stamp)

    def remove(self, rows: I64) -> None:
        with self.lock:
            super().remove(rows)
            lines = self._column(rows, "line") - 1
            self._cache.free(lines[lines >= 0])
            self._set_column(rows, "line", 0)
            self._give_up_slots(rows)

    def pin(self, ids: U64) -> tuple[I64, U64]:
        """Keep those in memory there. Gives their lines, and the ids to `fetch`."""
        with self.lock:
            place = np.zeros((2, len(ids)), np.uint32)
            spans, ends = self.spans("line", "slot"), np.array([len(ids)])
            find_rows([self.header], ends, ids, spans, place.reshape(-1))
            is_hit = place[0] > 0
            lines = place[0][is_hit].astype(np.int64) - 1
            self._cache.pin(lines, is_hit=True)
        return lines, ids[~is_hit & (place[1] > 0)]

    def fetch(self, ids: U64, pinned: list[I64]) -> None:
        """Read these rows into the cache, and pin them. It adds their lines to `pinned`."""
        for start in range(0, len(ids), self._chunk):
            left = ids[start : start + self._chunk]
            while len(left):
                with self.lock:
                    lines, absent = self.pin(left)
                    pinned.append(lines)
                    cold = self._cold(self.find(absent)[0])
                if len(cold.rows) == 0:
                    break
                records, is_valid = self._read_unheld(cold)
                with self.lock:
                    is_valid &= self._is_unchanged(cold)
                    lines = np.full(len(records), -1)
                    lines[is_valid] = self._give_lines(cold.rows[is_valid])
                    self._cache.copy_records(lines, records, store=True)
                    self._cache.pin(lines[is_valid], is_hit=False)
                    pinned.append(lines[is_valid])
                left = cold.ids[~is_valid]

    def unpin(self, pinned: list[I64]) -> None:
        with self.lock:
            for lines in pinned:
                self._cache.unpin(lines)
        self._start_making_room()

    def verify(self) -> None:
        """Read every row of the file, and refuse if one is damaged."""
        for rows in self.sweep(chunk=self._chunk):
            with self.lock:
                cold = self._cold(rows[self._column(rows, "slot") > 0])
            unsound = ~self._read_unheld(cold)[1]
            with self.lock:  # The cache's copies of such rows must not be dropped as clean.
                found = self.find(cold.ids[unsound])[0]
                lines = self._column(found, "line") - 1
                self._make_dirty(found[lines >= 0], lines[lines >= 0])
                finish = self.read_later(found[found >= 0], *self._on_disk)[1]
            finish()

    def make_room(self, with_headroom: bool = False) -> None:
        """Move rows out of the cache until it is within its size, or none can leave."""
        cache, only_clean = self._cache, False
        while not self._lacks_slots and (cache.excess > 0 if with_headroom else cache.is_over):
            with self.file.writing:
                try:
                    if not self._evict(only_clean):
                        break
                except OSError as error:
                    self._fault, only_clean = error.with_traceback(None), True
                with self.lock:
                    cache.trim()

    def check_room(self) -> None:
        """After `make_room`, and before a write is logged."""
        if self._fault is not None and self.is_over:
            raise Refusal(
                "disk_full",
                f"rows cannot be written to {self.file.path} ({self._fault.strerror}), so the "
                "write was not applied; reads go on, and so will writes once the disk has room",
            )

    def settle(self) -> None:
        self.make_room()
        if self._cache.excess * self.slot_size > _MOST_EXCESS:
            self.check_room()

    def move_down(self) -> None:
        """Have the rows beyond the file's limit written again, so that it can be shortened."""
        for rows in self.sweep(chunk=self._chunk):
            pinned: list[I64] = []
            limit = self.file.slots.limit
            try:
                with self.lock:
                    ids = self.ids(rows[self._column(rows, "slot") >= limit])
                self.fetch(ids, pinned)
                with self.lock:
                    found = self.find(ids)[0]
                    lines = self._column(found, "line") - 1
                    self._make_dirty(found[lines >= 0], lines[lines >= 0])
            finally:
                self.unpin(pinned)
            self.make_room()
            self.check_room()

    def reopen(self, name: str) -> None:
        """Take the file that a snapshot names. Nothing is written to it until `end_reopening`."""
        self._file, self._lacks_slots = self.folder.open(self, self.slot_size, name), True

    def attach(self, rows: I64, slots: NDArray[np.uint32]) -> None:
        """The snapshot says that these new rows are in these slots."""
        if (needed := (int(slots.max()) + 1) * self.slot_size) > self.file.size:
            fault = f"has {self.file.size:,} bytes, and had at least {needed:,}"
            raise Refusal(
                "damaged_rows",
                f"{self.file.path} {fault if self.file.size else 'is missing or empty'}. Restore "
                "a checkpoint into an empty data directory",
            )
        self._set_column(rows, "slot", slots)
        self.file.slots.add(slots.astype(np.int64), self.folder.current_bit)

    def end_reopening(self) -> None:
        self._lacks_slots = False

    def _start_making_room(self) -> None:
        def work() -> None:
            try:
                self.make_room(with_headroom=True)
            finally:
                self._is_making_room = False

        if self._cache.is_nearly_full and not self._is_making_room and not self._lacks_slots:
            self._is_making_room = True
            self.folder.threads.submit(work)

    def _evict(self, only_clean: bool) -> bool:
        """Gives whether any row could be chosen."""
        cache, slots = self._cache, _NONE
        with self.lock:
            chosen = cache.choose(max(0, min(cache.excess, self._chunk)), only_clean)
            is_dirty = cache.is_dirty[chosen]
            self._take_lines(chosen[~is_dirty])
            lines = chosen[is_dirty]
            rows, records = cache.rows[lines], np.empty((len(lines), self.slot_size), np.uint8)
            cache.copy_records(lines, records, store=False)
            seeds = seeds_of(self.ids(rows), self.stamps(rows))
        if len(lines) == 0:
            return len(chosen) > 0
        is_stored = np.zeros(len(lines), bool)
        try:
            self.file.write(slots := self.file.slots.take(len(lines)), records, seeds)
            self._fault, is_stored[:] = None, True
        finally:
            with self.lock:
                is_stored &= cache.is_leaving[lines]  # Otherwise it has changed, or is gone.
                self.file.slots.remove(slots[~is_stored[: len(slots)]])
                self._set_column(rows[is_stored], "slot", slots[is_stored[: len(slots)]])
                cache.is_leaving[lines] = cache.is_dirty[lines[is_stored]] = False
                self._take_lines(lines[is_stored & (cache.pins[lines] == 0)])
        return True

    def _give_lines(self, rows: I64) -> I64:
        lines = self._cache.take(rows)
        self._set_column(rows, "line", lines + 1)
        return lines

    def _take_lines(self, lines: I64) -> None:
        self._set_column(self._cache.rows[lines], "line", 0)
        self._cache.free(lines)

    def _make_dirty(self, rows: I64, lines: I64) -> None:
        self._cache.is_dirty[lines], self._cache.is_leaving[lines] = True, False
        self._give_up_slots(rows)

    def _give_up_slots(self, rows: I64) -> None:
        slots = self._column(rows, "slot")
        if len(stored := np.flatnonzero(slots)):
            self.file.slots.remove(slots[stored])
            self._set_column(rows[stored], "slot", 0)

    def _cold(self, rows: I64) -> _Cold:
        slots, first = np.unique(self._column(rows, "slot"), return_index=True)
        batch = super().read(rows := rows[first], "id", "stamp")
        return _Cold(rows, batch["id"][:, 0], batch["stamp"][:, 0], slots)

    def _is_unchanged(self, cold: _Cold) -> NDArray[np.bool_]:
        """Whether each is still that row, in that slot, and not in the cache."""
        now = super().read(cold.rows, "id", "stamp", "slot", "line")
        same = (now["id"][:, 0] == cold.ids) & (now["stamp"][:, 0] == cold.stamps)
        unchanged: NDArray[np.bool_] = (
            same & (now["slot"][:, 0] == cold.slots) & (now["line"][:, 0] == 0)
        )
        return unchanged

    def _read_unheld(self, cold: _Cold) -> tuple[NDArray[np.uint8], NDArray[np.bool_]]:
        """The records, and which are sound. A slot may have gone to another row meanwhile."""
        records, unsound = self.file.read(cold.slots, seeds_of(cold.ids, cold.stamps))
        is_sound = np.ones(len(records), bool)
        if len(unsound):
            is_sound[unsound] = False
            with self.lock:
                rows = cold.rows[~is_sound & self._is_unchanged(cold)]
                finish = self.read_later(rows, *self._on_disk)[1]
            finish()  # With their slots held, a wrong checksum can only be damage.
        return records, is_sound

    def _column(self, rows: I64, name: str) -> I64:
        values = np.zeros(len(rows), np.uint32)
        self.copy_column(rows, name, values, store=False)
        return values.astype(np.int64)

    def _set_column(self, rows: I64, name: str, values: Any) -> None:
        self.copy_column(rows, name, np.full(len(rows), values, np.uint32), store=True)


class KeyedDiskStore(KeyedStore, DiskStore):
    """The keys stay in memory."""

    def remove(self, rows: I64) -> None:
        with self.lock:
            super().remove(rows)


class _LaterRead:
    """Holds rows' slots until it is called, or dropped. So their rows may change meanwhile."""

    def __init__(
        self, store: DiskStore, cold: _Cold, slots: I64, places: I64, arrays: Arrays
    ) -> None:
        self._file, self._cold = store.file, cold
        self._sources, self._places = cold.slots.searchsorted(slots), places
        self._columns = [(values, *store.span_in_slot(name)) for name, values in arrays.items()]
        self._file.slots.hold(cold.slots)
        self._let_go = weakref.finalize(self, self._file.slots.let_go, cold.slots)

    def __call__(self) -> None:
        if len(unsound := self._read()):
            raise self._file.damaged(int(self._cold.ids[unsound[0]]))

    def unsound(self) -> I64:
        """In place of a call. Gives the damaged rows, for which it has read zeros."""
        return self._cold.rows[self._read()]

    def _read(self) -> I64:
        cold = self._cold
        records, unsound = self._file.read(cold.slots, seeds_of(cold.ids, cold.stamps))
        self._let_go()
        records[unsound] = 0
        for values, offset, size in self._columns:
            values.view(np.uint8)[self._places] = records[self._sources, offset : offset + size]
        return unsound
