"""A map from id to record, which reuses the records of removed ids."""

import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Protocol

import numpy as np

from paramserver.protocol.text_keys import Keys

from ..arrays import I64, U64
from .compiled import i64, kernel, load, reads, store, u64, writes
from .index import HashIndex
from .lookup import find_rows, header
from .records import Column, Records, RowBatch, address, locator
from .rehash import HEAD_START, IncrementalRehash

STAMP_OFFSET = 8  # in a record, after its id
_SWEEP = 65_536


@kernel(reads(i64), i64, writes(i64), allocates=False)
def _follow(layout: I64, row: int, rows: I64) -> int:
    """Fill `rows` from its end with the free list that starts at `row`. Returns the rest."""
    where = locator(layout)
    for n in range(len(rows) - 1, -1, -1):
        rows[n] = row
        row = np.int64(load(address(where, row)))  # type: ignore[assignment]
    return row


@kernel(reads(i64), reads(i64), reads(u64), i64, allocates=False)
def _label(layout: I64, rows: I64, ids: U64, stamp: int) -> None:
    where = locator(layout)
    for n in range(len(rows)):
        record = address(where, rows[n])
        store(record, ids[n])
        store(record + STAMP_OFFSET, np.uint64(stamp))


def nothing_left() -> None:
    """What `read_later` gives if it has read everything."""


class _View(Protocol):
    def preserve(self, rows: I64) -> None: ...


class RowStore(Records):
    """Every record starts with its `id` and the `stamp` of its last write, which is 0 if free.

    Free records are a list, each with the next one's row in place of its id. So they cost nothing.
    """

    def __init__(self, columns: Mapping[str, Column]) -> None:
        super().__init__({"id": Column(np.uint64), "stamp": Column(np.int64), **columns})
        self.row_size = self.record_size  # with the columns that are kept elsewhere
        self._index = HashIndex()
        self.header = header(self._index, self.layout)
        self._next: IncrementalRehash | None = None
        self.extent = 0  # No row at or above this was ever used.
        self._first_free = self._free_count = 0
        self.longest_key = 0  # that it has ever kept, in bytes
        # Views read from another thread, with this lock. Writes need it only while there are any.
        self.views: tuple[_View, ...] = ()
        self.lock = threading.Condition()

    def __len__(self) -> int:
        return self.extent - self._free_count

    @property
    def nbytes(self) -> int:
        indexes = self._index.nbytes + (self._next.index.nbytes if self._next else 0)
        return self.record_bytes(self.extent) + indexes

    @property
    def all_columns(self) -> Mapping[str, Column]:
        """With those that are kept elsewhere."""
        return self.columns

    def record_bytes(self, extent: int) -> int:
        """The memory of so many rows, without the index."""
        return extent * self.record_size

    def next_mapping(self) -> int:
        return super().next_mapping() + (0 if self._next else 2 * self._index.nbytes)

    def find(self, ids: U64, *names: str) -> tuple[I64, RowBatch, I64]:
        """Each id's row or -1, these columns of those that are found, and where the others are."""
        batch = self.batch(len(ids), *names)
        rows, unknown = find_rows(
            [self.header], np.array([len(ids)]), ids, batch.spans, batch.words
        )
        return rows, batch, unknown

    def read_later(self, rows: I64, *names: str) -> tuple[RowBatch, Callable[[], None]]:
        """The rows as they are now. Call the function, with no lock held, before using them."""
        return self.read(rows, *names), nothing_left

    def sample(self, count: int, *names: str) -> RowBatch:
        """About so many rows, evenly spaced."""
        rows = np.arange(0, self.extent, 1 + self.extent // count)
        return self.read(rows[self.stamps(rows) > 0], *names)

    def warm(self, rows: I64) -> None:
        """These rows will soon be read. Call it off the event loop."""

    def settle(self) -> None:
        """Call between the blocks of a load, off the event loop."""

    def ids(self, rows: I64) -> U64:
        return self.read(rows, "id")["id"].reshape(-1)

    def stamps(self, rows: I64) -> I64:
        return self.read(rows, "stamp")["stamp"].reshape(-1)

    @property
    def key_bytes(self) -> int:
        """What text keys take, beside `nbytes`. Only a `KeyedStore` keeps any."""
        return 0

    def keys(self, rows: I64) -> Keys | None:
        return None

    def set_keys(self, rows: I64, keys: Keys) -> None:
        """For those of these distinct rows that have none yet."""

    def key_growth(self, rows: I64, keys: Keys) -> int:
        """The bytes that `set_keys` would add. A row that is yet to be made is -1."""
        return 0

    def add(self, ids: U64, stamp: int) -> I64:
        """Rows for distinct new ids. The caller must write every other column."""
        reused = min(len(ids), self._free_count)
        extent = self.extent + len(ids) - reused
        if extent > self._capacity or extent > HEAD_START * self._index.capacity:
            self._grow(extent)
        rows = np.arange(self.extent - reused, extent)
        if reused:
            self._first_free = _follow(self.layout, self._first_free, rows[:reused])
            self._free_count -= reused
            self.preserve(rows[:reused])
        self.extent = extent
        _label(self.layout, rows, ids, stamp)
        self._index.insert(ids, rows)
        if self._next and len(passed := self._next.taken(rows)):
            self._next.index.insert(self.ids(passed), passed)
        return rows

    def write(self, rows: I64, batch: RowBatch) -> None:
        self.preserve(rows)
        super().write(rows, batch)

    def preserve(self, rows: I64) -> None:
        """Call before these distinct rows change in any other way than by this class's methods."""
        for view in self.views:
            with self.lock:
                view.preserve(rows)

    def remove(self, rows: I64) -> None:
        """Free distinct rows that are in use."""
        if len(rows) == 0:
            return
        self._index.remove(self.layout, rows)
        if self._next:
            self._next.index.remove(self.layout, self._next.taken(rows))
        self.set(rows, id=np.append(self._first_free, rows[:-1])[:, None], stamp=0)
        self._first_free = int(rows[-1])
        self._free_count += len(rows)

    def sweep(self, start: int = 0, after: int = 0, chunk: int = _SWEEP) -> Iterator[I64]:
        """In chunks, the rows from `start` on that were last written after this stamp."""
        for first in range(start, self.extent, chunk):
            rows = np.arange(first, min(first + chunk, self.extent))
            yield rows[self.stamps(rows) > after]

    def _grow(self, extent: int) -> None:
        try:
            with self.lock:
                self.reserve(extent)
        finally:  # A block may have moved, even if the next one could not be made.
            self.header = header(self._index, self.layout)
        if extent > HEAD_START * self._index.capacity:
            self._grow_index(extent)

    def _grow_index(self, extent: int) -> None:
        """In step with the rows added, so that the next index is whole when this one is full."""
        capacity = self._index.capacity
        if self._next is None or extent > self._next.index.capacity:
            self._next = IncrementalRehash(max(extent, capacity + 1), self._live)
        share = (extent / capacity - HEAD_START) / (1 - HEAD_START)
        self._next.advance(min(share, 1), self.extent)
        if share >= 1:
            self._index, self._next = self._next.index, None
            self.header = header(self._index, self.layout)

    def _live(self, rows: I64) -> tuple[U64, I64]:
        batch = self.read(rows, "id", "stamp")
        in_use = batch["stamp"][:, 0] > 0
        return batch["id"][in_use, 0], rows[in_use]
