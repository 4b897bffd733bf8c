"""Fixed-size records in blocks of memory that never move.

A record keeps a row's id, weights and state side by side, so that one fetch brings them all.
"""

import mmap
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..arrays import I64
from .compiled import copy, i64, inlined, kernel, prefetch, reads, u32, writes

_BLOCK_BYTES = 32 << 20
_HUGE_PAGE = 2 << 20
_CACHE_LINE = 64
_LOOK_AHEAD = 12


class Column(NamedTuple):
    dtype: type[np.generic]
    width: int = 1


@inlined
def address(layout: I64, row: int) -> Any:
    """`layout` is the record size, log2 of the rows in a block, then each block's address."""
    return layout[2 + (row >> layout[1])] + (row & ((1 << layout[1]) - 1)) * layout[0]


@inlined
def fetch(start: int, size: int) -> None:
    for line in range(start & -_CACHE_LINE, start + min(size, 8 * _CACHE_LINE), _CACHE_LINE):
        prefetch(line)


@kernel(reads(i64), reads(i64), i64, writes(u32, 2), reads(i64))
def _gather(layout: I64, rows: I64, offset: int, out: NDArray[np.uint32], places: I64) -> None:
    start, size = np.int64(out.ctypes.data), 4 * out.shape[1]
    for n in range(len(rows)):
        if n + _LOOK_AHEAD < len(rows) and rows[n + _LOOK_AHEAD] >= 0:
            fetch(address(layout, rows[n + _LOOK_AHEAD]) + offset, size)
        if rows[n] >= 0:
            place = places[n] if len(places) else n
            copy(start + place * size, address(layout, rows[n]) + offset, size)


@kernel(reads(i64), reads(i64), i64, reads(u32, 2))
def _scatter(layout: I64, rows: I64, offset: int, values: NDArray[np.uint32]) -> None:
    start, size = np.int64(values.ctypes.data), 4 * values.shape[1]
    stride = size if len(values) > 1 else 0
    for n in range(len(rows)):
        copy(address(layout, rows[n]) + offset, start + n * stride, size)


_IN_ORDER = np.empty(0, np.int64)


class Records:
    """Columns by row number. Values go in and out as arrays of (rows, the column's width)."""

    def __init__(self, columns: Mapping[str, Column]) -> None:
        self.columns = dict(columns)
        self._offsets: dict[str, int] = {}
        size = 0
        for name, column in columns.items():
            self._offsets[name] = size
            size += np.dtype(column.dtype).itemsize * column.width
        self.record_size = size + -size % 8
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

    def read(self, name: str, rows: I64) -> NDArray[Any]:
        column = self.columns[name]
        values = np.empty((len(rows), column.width), column.dtype)
        self.read_into(name, rows, values, _IN_ORDER)
        return values

    def read_into(self, name: str, rows: I64, out: NDArray[Any], places: I64) -> None:
        """Copy each row to its place in `out`, skipping negative row numbers."""
        _gather(self.layout, rows, self._offsets[name], out.view(np.uint32), places)

    def write(self, name: str, rows: I64, values: NDArray[Any]) -> None:
        column = self.columns[name]
        # The kernel trusts these, and would write outside the record if they were wrong.
        if values.dtype != column.dtype or values.shape != (len(rows), column.width):
            raise ValueError(f"{values.dtype}{values.shape} does not fit column {name!r}")
        _scatter(self.layout, rows, self._offsets[name], values.view(np.uint32))

    def fill(self, name: str, rows: I64, value: float) -> None:
        column = self.columns[name]
        one_row = np.full((1, column.width), value, column.dtype)
        _scatter(self.layout, rows, self._offsets[name], one_row.view(np.uint32))
