"""Fixed-size records in blocks of memory, which never move once they have their full size.

A record keeps a row's id, weights and state side by side. Reaching a random row costs far more
than copying it, so all the columns that are wanted move in one visit.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..arrays import I64
from .compiled import (
    boolean,
    copy,
    i64,
    inlined,
    kernel,
    load,
    prefetch,
    reads,
    u32,
    unsigned,
    writes,
)
from .pages import zeroed

Words = NDArray[np.uint32]

_BLOCK_BYTES = 32 << 20
_CACHE_LINE = 64
# Rows are fetched this many at a time, so that their cache misses overlap, and then copied.
GROUP = 64


class Column(NamedTuple):
    dtype: type[np.generic]
    width: int = 1

    @property
    def size(self) -> int:
        return np.dtype(self.dtype).itemsize * self.width


class RowBatch(dict[str, NDArray[Any]]):
    """Some columns of some rows, outside their records: an array of (rows, width) for each.

    The arrays lie end to end in `words`, so change them in place.
    """

    __slots__ = ("count", "spans", "words")
    count: int
    spans: I64  # for each column: its offset in the record, and its size
    words: Words


@inlined
def locator(layout: I64) -> Any:
    """`layout` is the record size, log2 of the rows in a block, then each block's address.

    Read once into registers, since the compiler must assume that any copy could change it.
    """
    return layout[0], layout[1], np.int64(layout.ctypes.data) + 16


@inlined
def address(where: Any, row: int) -> Any:
    size, shift, blocks = where
    return np.int64(load(blocks + 8 * (row >> shift))) + (row & ((1 << shift) - 1)) * size


@inlined
def fetch(record: int, size: int) -> None:
    """The cache lines of a record's first bytes. The hardware follows a longer one by itself."""
    for offset in range(0, 4 * _CACHE_LINE, _CACHE_LINE):
        prefetch(record + min(offset, size - 1))


@inlined
def reach(spans: I64) -> Any:
    """How much of a record holds these columns."""
    end = 8
    for column in range(len(spans)):
        end = max(end, spans[column, 0] + spans[column, 1])
    return end


@inlined
def _move_column(
    where: Any, rows: I64, group: Any, offset: int, size: int, start: int, places: I64, store: bool
) -> None:
    for n in group:
        if rows[n] >= 0:
            field = address(where, rows[n]) + offset
            value = start + size * (places[n] if len(places) else np.int64(n))
            copy(field if store else value, value if store else field, size)


@inlined
def move(
    where: Any, rows: I64, group: Any, spans: I64, batch: int, places: I64, store: bool
) -> None:
    """Copy a group of rows that are in cache to their places in a batch, or with `store` back."""
    for column in range(len(spans)):
        offset, size = spans[column, 0], spans[column, 1]
        # A size known to the compiler becomes a few moves, in place of a call.
        if size == 64:
            _move_column(where, rows, group, offset, 64, batch, places, store)
        elif size == 8:
            _move_column(where, rows, group, offset, 8, batch, places, store)
        else:
            _move_column(where, rows, group, offset, size, batch, places, store)
        batch += len(rows) * size


@inlined
def group_at(first: int, count: int) -> Any:
    return range(unsigned(first), unsigned(min(first + GROUP, count)))


@inlined
def transfer(
    where: Any, rows: I64, span: tuple[int, int], spans: I64, words: int, store: bool
) -> None:
    """Copy this span of `rows` to a batch, or with `store` back."""
    wanted = reach(spans)
    for first in range(span[0], span[1], GROUP):
        group = group_at(first, span[1])
        for n in group:
            fetch(address(where, rows[n]), wanted)
        move(where, rows, group, spans, words, rows[:0], store)


@kernel(reads(i64), reads(i64), reads(i64, 2), writes(u32), boolean, allocates=False)
def _transfer(layout: I64, rows: I64, spans: I64, words: Words, store: bool) -> None:
    transfer(locator(layout), rows, (0, len(rows)), spans, np.int64(words.ctypes.data), store)


class Records:
    """Columns by row number. The kernels trust row numbers to be below what was reserved."""

    def __init__(self, columns: Mapping[str, Column], block_bytes: int = _BLOCK_BYTES) -> None:
        self.columns = dict(columns)
        self._spans: dict[str, tuple[int, int]] = {}
        size = 0
        for name, column in columns.items():
            self._spans[name] = size, column.size
            size += column.size
        self.record_size = size + -size % 8
        self._selections: dict[tuple[str, ...], I64] = {}
        self._shift = max(1, block_bytes // self.record_size).bit_length() - 1
        self._blocks: list[NDArray[np.uint8]] = []
        self._capacity = 0
        self.layout = np.array([self.record_size, self._shift], np.int64)

    def reserve(self, count: int) -> None:
        """Make room for rows 0 to `count` - 1. Memory is taken only as they are written."""
        if count <= self._capacity:
            return
        full = 1 << self._shift
        if self._capacity < full:  # The first block doubles, so that a small table stays small.
            capacity = min(full, 1 << (count - 1).bit_length())
            first = zeroed(self.record_size * capacity)
            for smaller in self._blocks:
                first[: len(smaller)] = smaller
            self.layout = np.append(self.layout[:2], first.ctypes.data)
            self._blocks, self._capacity = [first], capacity
        while self._capacity < count:
            self._blocks.append(zeroed(self.record_size * full))
            self.layout = np.append(self.layout, self._blocks[-1].ctypes.data)
            self._capacity += full

    def release(self, count: int) -> None:
        """Give up the full-sized blocks that hold no row below `count`."""
        if (kept := max(1, -(-count >> self._shift))) < len(self._blocks):
            self.layout, self._capacity = self.layout[: 2 + kept].copy(), kept << self._shift
            del self._blocks[kept:]

    def next_mapping(self) -> int:
        """The address space that one more row may ask for at once."""
        return self.record_size * min(2 * self._capacity, 1 << self._shift)

    def spans(self, *names: str) -> I64:
        if names not in self._selections:
            spans = [self._spans[name] for name in names]
            self._selections[names] = np.array(spans, np.int64).reshape(-1, 2)
        return self._selections[names]

    def batch(self, count: int, *names: str) -> RowBatch:
        """Uninitialized room for these columns of `count` rows."""
        batch, start = RowBatch(), 0
        size = sum([self._spans[name][1] for name in names])
        batch.count, batch.spans = count, self.spans(*names)
        batch.words = np.empty(count * size // 4, np.uint32)
        for name in names:
            dtype, width = self.columns[name]
            batch[name] = np.ndarray((count, width), dtype, batch.words, start)
            start += count * self._spans[name][1]
        return batch

    def read(self, rows: I64, *names: str) -> RowBatch:
        batch = self.batch(len(rows), *names)
        _transfer(self.layout, rows, batch.spans, batch.words, False)
        return batch

    def write(self, rows: I64, batch: RowBatch) -> None:
        """Store a batch in these rows, in order, so that the last of a repeated row wins."""
        if len(rows) != batch.count:
            raise ValueError(f"a batch of {batch.count} rows cannot go to {len(rows)}")
        _transfer(self.layout, rows, batch.spans, batch.words, True)

    def copy_records(self, rows: I64, records: NDArray[np.uint8], store: bool) -> None:
        """Whole records, to a contiguous array or with `store` from it."""
        whole = np.array([[0, self.record_size]], np.int64)
        _transfer(self.layout, rows, whole, records.reshape(-1).view(np.uint32), store)

    def set(self, rows: I64, **values: Any) -> None:
        """Store columns, each broadcast to (rows, width)."""
        batch = self.batch(len(rows), *values)
        for name, array in batch.items():
            array[:] = values[name]
        self.write(rows, batch)
