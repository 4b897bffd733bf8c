"""Fixed-size records in blocks of memory that never move.

A record keeps a row's id, weights and state side by side. Reaching a random row costs far more
than copying it, so all the columns that are wanted move in one visit.
"""

import mmap
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..arrays import I64
from .compiled import copy, i64, inlined, kernel, prefetch, reads, u32, unsigned, writes

Words = NDArray[np.uint32]

_BLOCK_BYTES = 32 << 20
_HUGE_PAGE = 2 << 20
_CACHE_LINE = 64
LOOK_AHEAD = 16
IN_ORDER = np.empty(0, np.int64)


class Column(NamedTuple):
    dtype: type[np.generic]
    width: int = 1

    @property
    def size(self) -> int:
        return np.dtype(self.dtype).itemsize * self.width


class Slab(dict[str, NDArray[Any]]):
    """Some columns of some rows, outside their records: an array of (rows, width) for each.

    The arrays lie end to end in `words`, so change them in place.
    """

    __slots__ = ("count", "spans", "words")
    count: int
    spans: I64  # for each column: its offset in the record, and its size
    words: Words


@inlined
def address(layout: I64, row: int) -> Any:
    """`layout` is the record size, log2 of the rows in a block, then each block's address."""
    block = layout[unsigned(2 + (row >> layout[1]))]
    return block + (row & ((1 << layout[1]) - 1)) * layout[0]


@inlined
def fetch(record: int, size: int) -> None:
    line, end = record & -_CACHE_LINE, record + min(size, 8 * _CACHE_LINE)
    while line < end:
        prefetch(line)
        line += _CACHE_LINE


@inlined
def reach(spans: I64) -> Any:
    """How much of a record holds these columns."""
    end = 8
    for column in range(len(spans)):
        end = max(end, spans[column, 0] + spans[column, 1])
    return end


@inlined
def copy_column(target: int, source: int, size: int) -> None:
    # A size known to the compiler becomes a few moves, in place of a call.
    if size == 64:
        copy(target, source, 64)
    elif size == 8:
        copy(target, source, 8)
    else:
        copy(target, source, size)


@inlined
def unpack(record: int, spans: I64, slab: int, count: int, place: int) -> None:
    for column in range(len(spans)):
        size = spans[column, 1]
        copy_column(slab + place * size, record + spans[column, 0], size)
        slab += count * size


@kernel(reads(i64), reads(i64), reads(i64, 2), writes(u32), allocates=False)
def _gather(layout: I64, rows: I64, spans: I64, words: Words) -> None:
    wanted = reach(spans)
    for n in range(len(rows)):
        if n + LOOK_AHEAD < len(rows):
            fetch(address(layout, rows[n + LOOK_AHEAD]), wanted)
        unpack(address(layout, rows[n]), spans, np.int64(words.ctypes.data), len(rows), n)


@kernel(reads(i64), reads(i64), reads(i64, 2), reads(u32), allocates=False)
def _scatter(layout: I64, rows: I64, spans: I64, words: Words) -> None:
    wanted = reach(spans)
    for n in range(len(rows)):
        if n + LOOK_AHEAD < len(rows):
            fetch(address(layout, rows[n + LOOK_AHEAD]), wanted)
        record, slab = address(layout, rows[n]), np.int64(words.ctypes.data)
        for column in range(len(spans)):
            size = spans[column, 1]
            copy_column(record + spans[column, 0], slab + n * size, size)
            slab += len(rows) * size


class Records:
    """Columns by row number. The kernels trust row numbers to be below what was reserved."""

    def __init__(self, columns: Mapping[str, Column]) -> None:
        self.columns = dict(columns)
        self._spans: dict[str, tuple[int, int]] = {}
        size = 0
        for name, column in columns.items():
            self._spans[name] = size, column.size
            size += column.size
        self.record_size = size + -size % 8
        self._selections: dict[tuple[str, ...], I64] = {}
        self._shift = max(1, _BLOCK_BYTES // self.record_size).bit_length() - 1
        self._blocks: list[NDArray[np.uint8]] = []
        self.layout = np.array([self.record_size, self._shift], np.int64)

    def reserve(self, count: int) -> None:
        """Make room for rows 0 to `count` - 1. Memory is taken only as they are written."""
        while len(self._blocks) << self._shift < count:
            size = self.record_size << self._shift
            memory = mmap.mmap(-1, size + -size % _HUGE_PAGE, access=mmap.ACCESS_COPY)
            # Huge pages spare random access most of its TLB misses, but would bloat a small table.
            with suppress(AttributeError, OSError):
                memory.madvise(mmap.MADV_HUGEPAGE, 0 if self._blocks else _HUGE_PAGE)
            self._blocks.append(np.frombuffer(memory, np.uint8))
            self.layout = np.append(self.layout, self._blocks[-1].ctypes.data)

    def spans(self, *names: str) -> I64:
        if names not in self._selections:
            spans = [self._spans[name] for name in names]
            self._selections[names] = np.array(spans, np.int64).reshape(-1, 2)
        return self._selections[names]

    def slab(self, count: int, *names: str) -> Slab:
        """Uninitialized room for these columns of `count` rows."""
        slab, start = Slab(), 0
        size = sum([self._spans[name][1] for name in names])
        slab.count, slab.spans = count, self.spans(*names)
        slab.words = np.empty(count * size // 4, np.uint32)
        for name in names:
            dtype, width = self.columns[name]
            slab[name] = np.ndarray((count, width), dtype, slab.words, start)
            start += count * self._spans[name][1]
        return slab

    def read(self, rows: I64, *names: str) -> Slab:
        slab = self.slab(len(rows), *names)
        _gather(self.layout, rows, slab.spans, slab.words)
        return slab

    def write(self, rows: I64, slab: Slab) -> None:
        """Store a slab in these rows, in order, so that the last of a repeated row wins."""
        if len(rows) != slab.count:
            raise ValueError(f"a slab of {slab.count} rows cannot go to {len(rows)}")
        _scatter(self.layout, rows, slab.spans, slab.words)

    def set(self, rows: I64, **values: Any) -> None:
        """Store columns, each broadcast to (rows, width)."""
        slab = self.slab(len(rows), *values)
        for name, array in slab.items():
            array[:] = values[name]
        self.write(rows, slab)
