"""A row store whose weights and optimizer state are in a file, or in a cache in front of it.

Every row still has a small record in memory, under the number that it would have in any store.
So stamps, journals, eviction and cursors work as they do there, and never read the disk.
"""

import logging
from collections.abc import Callable, Collection, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..arrays import I64, U64
from ..refusals import Refusal
from ..rows.keyed import KeyedStore
from ..rows.lines import transfer
from ..rows.lookup import NONE, rows_of
from ..rows.records import Column, Records, RowBatch, Words
from ..rows.segments import Mask
from ..rows.store import RowStore, nothing_left
from ..rows.xxh64 import Bytes
from .cache import Cache
from .cold import Cold, Gaps, LaterRead
from .file import RowFile, seeds_of
from .folder import RowFolder, required

logger = logging.getLogger("paramserver")

_BYTES_AT_ONCE = 2 << 20  # that move while the lock is held
_MOST_EXCESS = 256 << 20  # that a load may leave in memory while the disk is full
_BYTES_OF_HOLDS = 3  # for each row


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
        super().__init__({"line": Column(np.uint32), "slot": Column(np.uint32), **near})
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
        self._lost = NONE  # the damaged rows of the write under way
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

    def record_bytes(self, extent: int) -> int:
        cached = min(extent, self._cache.room) * self._cache.line_size
        return extent * (self.record_size + _BYTES_OF_HOLDS) + cached

    def next_mapping(self) -> int:
        return super().next_mapping() + self._cache.next_mapping()

    def set_memory(self, memory: int) -> None:
        with self.lock:
            self._cache.set_size(memory)
        self._start_making_room()

    def spans(self, *names: str) -> I64:
        """Each has a third number: whether the column is on disk, and its offset that in a slot."""
        if names not in self._selections:
            spans = [
                (*self._cache.spans(name)[0], 1)
                if name in self._on_disk
                else (*self._spans[name], 0)
                for name in names
            ]
            self._selections[names] = np.array(spans, np.int64).reshape(-1, 3)
        return self._selections[names]

    def batch(self, count: int, *names: str) -> RowBatch:
        if self._on_disk.isdisjoint(names):
            return super().batch(count, *names)
        batch = self._whole.batch(count, *names)
        batch.spans = self.spans(*names)
        return batch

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
        return batch, self.read_span(rows, slice(0, len(rows)), batch.spans, batch.words, NONE)

    def read_span(
        self, rows: I64, span: slice, spans: I64, words: Words, places: I64
    ) -> Callable[[], None]:
        """Into a batch, as `find_rows` does. The function reads the rows that the cache lacks."""
        with self.lock:
            lacking = self._transfer(rows, span, spans, words, places, store=False)
            if len(lacking) == 0 or not spans[:, 2].any():
                return nothing_left
            slots = self._column(rows[lacking], "slot")
            gaps = Gaps(slots, places[lacking] if len(places) else lacking, spans, words)
            return LaterRead(self.file, Cold.among(self, rows[lacking]), gaps)

    def read_to_write(self, rows: I64, span: slice, spans: I64, words: Words) -> None:
        """A logged write cannot be refused, so it passes over damaged rows. They stay damaged."""
        finish = self.read_span(rows, span, spans, words, NONE)
        if isinstance(finish, LaterRead) and len(lost := finish.unsound()):
            logger.error("%s", self.file.damaged(int(self.ids(lost)[0])).detail)
            self._lost = lost

    def sample(self, count: int, *names: str) -> RowBatch:
        """Of those in memory."""
        with self.lock:
            rows = self._cache.uses["row"][: self._cache.extent : 1 + self._cache.extent // count]
            return self.read(rows[rows >= 0], *names)

    def write(self, rows: I64, batch: RowBatch) -> None:
        if len(rows) != batch.count:
            raise ValueError(f"a batch of {batch.count} rows cannot go to {len(rows)}")
        self.write_span(rows, slice(0, len(rows)), batch)

    def write_span(self, rows: I64, span: slice, batch: RowBatch) -> None:
        """To distinct rows. The batch has all the columns that go to disk, or none."""
        with self.lock:
            self.preserve(rows[span])
            lacking = self._transfer(rows, span, batch.spans, batch.words, NONE, store=True)
            if self._on_disk.isdisjoint(batch):
                return
            if len(self._lost):  # With their new stamps, their slots can never pass as sound.
                lost, self._lost = self._lost, NONE
                self._free_lines(lost)
                rows = np.where(np.isin(rows, lost), -1, rows)
                lacking = lacking[rows[lacking] >= 0]
            if len(lacking):
                self._cache.take(self.layout, rows[lacking])
                self._transfer(rows, span, batch.spans, batch.words, NONE, store=True)
            self._make_dirty(rows[span])
        self._start_making_room()

    def add(self, ids: U64, stamp: int) -> I64:
        with self.lock:
            return super().add(ids, stamp)

    def remove(self, rows: I64) -> None:
        with self.lock:
            super().remove(rows)
            self._free_lines(rows)
            slots = self._column(rows, "slot")
            self.file.slots.remove(slots[slots > 0])
            self._set_column(rows, "slot", 0)

    def pin(self, ids: U64) -> tuple[I64, U64]:
        """Keep those in memory there. Gives their lines, and the ids to `fetch`."""
        with self.lock:
            lines, absent = self._cache.pin(self.layout, self._rows_of(ids))
        return lines, ids[absent]

    def fetch(self, ids: U64, pinned: list[I64]) -> None:
        """Read these rows into the cache, and pin them. It adds their lines to `pinned`."""
        for start in range(0, len(ids), self._chunk):
            left = ids[start : start + self._chunk]
            while len(left):
                with self.lock:
                    lines, absent = self._cache.pin(self.layout, rows := self._rows_of(left))
                    pinned.append(lines)
                    if len(absent) == 0:
                        break
                    cold = Cold.among(self, rows[absent])
                records, is_valid = self._read_unheld(cold)
                with self.lock:
                    is_valid &= cold.is_unchanged(self)
                    left, rows = cold.ids[~is_valid], cold.rows
                    if len(left):
                        rows, records = rows[is_valid], records[is_valid]
                    pinned.append(lines := self._cache.take(self.layout, rows, pins=1))
                    self._cache.copy_records(lines, records, store=True)

    def unpin(self, pinned: list[I64]) -> None:
        with self.lock:
            for lines in pinned:
                self._cache.unpin(lines)
        self._start_making_room()

    def verify(self) -> None:
        """Read every row of the file, and refuse if one is damaged."""
        for rows in self.sweep(chunk=self._chunk):
            with self.lock:
                cold = Cold.among(self, rows[self._column(rows, "slot") > 0])
            unsound = ~self._read_unheld(cold)[1]
            with self.lock:  # The cache's copies of such rows must not be dropped as clean.
                self._make_dirty(found := self._rows_of(cold.ids[unsound]))
                finish = self.read_later(found[found >= 0], *self._on_disk)[1]
            finish()

    def make_room(self, with_headroom: bool = False) -> None:
        """Move rows out of the cache until it is within its size, or none can leave."""
        cache, only_clean = self._cache, False
        while not self._lacks_slots and (cache.excess > 0 if with_headroom else cache.is_over):
            with self.file.writing:
                try:
                    if not self._evict(only_clean):
                        # If nothing had to be written, an earlier fault may be long over.
                        self._fault = self._fault if only_clean else None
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

    def warm(self, rows: I64) -> None:
        """Into the page cache, so that they push no row out of memory."""
        self.read(rows, *self._on_disk)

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
                    self._make_dirty(self._rows_of(ids))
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
        cache, slots = self._cache, NONE
        with self.lock:
            chosen = cache.choose(max(0, min(cache.excess, self._chunk)), only_clean)
            is_dirty = cache.uses["is_dirty"][chosen]
            cache.free(self.layout, chosen[~is_dirty])
            if len(lines := chosen[is_dirty]) == 0:
                return len(chosen) > 0
            records = np.empty((len(lines), self.slot_size), np.uint8)
            cache.copy_records(lines, records, store=False)
            labels = self.read(cache.uses["row"][lines], "id", "stamp")
        try:
            seeds = seeds_of(labels["id"][:, 0], labels["stamp"][:, 0])
            self.file.write(slots := self.file.slots.take(len(lines)), records, seeds)
        except BaseException:
            with self.lock:
                cache.stay(lines)
            self.file.slots.remove(slots)
            raise
        self._fault = None
        with self.lock:
            self.file.slots.remove(slots[~cache.let_leave(self.layout, lines, slots)])
        return True

    def _rows_of(self, ids: U64) -> I64:
        return rows_of([self.header], np.array([len(ids)]), ids)[0]

    def _transfer(
        self, rows: I64, span: slice, spans: I64, words: Words, places: I64, store: bool
    ) -> I64:
        """Gives where the rows without a line are. Those and the -1s are passed over."""
        layouts, lines = (self.layout, self._cache.layout), np.empty_like(rows)
        if not transfer(*layouts, rows, span.start, span.stop, spans, words, places, store, lines):
            return NONE
        lacking: I64 = span.start + np.flatnonzero((lines[span] < 0) & (rows[span] >= 0))
        return lacking

    def _free_lines(self, rows: I64) -> None:
        lines = self._column(rows, "line") - 1
        self._cache.free(self.layout, lines[lines >= 0])

    def _make_dirty(self, rows: I64) -> None:
        if len(slots := self._cache.make_dirty(self.layout, rows)):
            self.file.slots.remove(slots)

    def _read_unheld(self, cold: Cold) -> tuple[Bytes, Mask]:
        """The records, and which are sound. A slot may have gone to another row meanwhile."""
        records, unsound = cold.read(self.file)
        is_sound = np.ones(len(records), bool)
        if len(unsound):
            is_sound[unsound] = False
            with self.lock:
                rows = cold.rows[~is_sound & cold.is_unchanged(self)]
                finish = self.read_later(rows, *self._on_disk)[1]
            finish()  # With their slots held, a wrong checksum can only be damage.
        return records, is_sound

    def _column(self, rows: I64, name: str) -> I64:
        return Records.read(self, rows, name)[name].reshape(-1).astype(np.int64)

    def _set_column(self, rows: I64, name: str, values: Any) -> None:
        """No view sees this change."""
        batch = self.batch(len(rows), name)
        batch[name][:, 0] = values
        Records.write(self, rows, batch)


class KeyedDiskStore(KeyedStore, DiskStore):
    """The keys stay in memory."""

    def remove(self, rows: I64) -> None:
        with self.lock:
            super().remove(rows)
