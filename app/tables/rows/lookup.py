"""Finding and storing the rows of many stores in one call.

Each store is given by its *header*, and owns a *segment* of the ids: `ends` says where each stops.
"""

import struct
from collections.abc import Iterable
from typing import Any

import numpy as np

from ..arrays import I64, U64
from .compiled import i64, inlined, kernel, load, reads, u32, u64, writes
from .hashing import SALT
from .index import HashIndex, find
from .records import Words, transfer

_HEADER = struct.Struct("3q")
NONE = np.empty(0, np.int64)
_NO_COLUMNS = np.empty((0, 2), np.int64), np.empty(0, np.uint32)


def header(index: HashIndex, layout: I64) -> bytes:
    """Where a store's index and records are. It goes stale when either grows."""
    return _HEADER.pack(*index.location, layout.ctypes.data)


@inlined
def _locator(layout: int) -> Any:
    return np.int64(load(layout)), np.int64(load(layout + 8)), layout + 16


@kernel(
    *(reads(i64), reads(i64), u64, reads(u64), writes(i64), reads(i64, 2), writes(u32), reads(i64)),
    allocates=False,
)
def _find(
    headers: I64, ends: I64, salt: int, ids: U64, rows: I64, spans: I64, words: Words, places: I64
) -> int:
    start, missing, batch = 0, 0, np.int64(words.ctypes.data)
    for n in range(len(ends)):
        slots, where = (headers[3 * n], headers[3 * n + 1]), _locator(headers[3 * n + 2])
        missing += find(slots, salt, where, ids, (start, ends[n]), rows, spans, batch, places)
        start = ends[n]
    return missing


@kernel(reads(i64), reads(i64), reads(i64), reads(i64, 2), writes(u32), allocates=False)
def _store(headers: I64, ends: I64, rows: I64, spans: I64, words: Words) -> None:
    start, batch = 0, np.int64(words.ctypes.data)
    for n in range(len(ends)):
        transfer(_locator(headers[3 * n + 2]), rows, (start, ends[n]), spans, batch, True)
        start = ends[n]


def find_rows(
    headers: Iterable[bytes], ends: I64, ids: U64, spans: I64, words: Words, places: I64 = NONE
) -> tuple[I64, I64]:
    """Each id's row or -1, and where those are. Columns of the rows found go to `words`."""
    rows = np.empty(len(ids), np.int64)
    missing = _find(_joined(headers), ends, SALT, ids, rows, spans, words, places)
    return rows, np.flatnonzero(rows < 0) if missing else NONE


def rows_of(headers: Iterable[bytes], ends: I64, ids: U64) -> tuple[I64, I64]:
    """As `find_rows`, with no columns."""
    return find_rows(headers, ends, ids, *_NO_COLUMNS)


def store_rows(headers: Iterable[bytes], ends: I64, rows: I64, spans: I64, words: Words) -> None:
    _store(_joined(headers), ends, rows, spans, words)


def _joined(headers: Iterable[bytes]) -> I64:
    return np.frombuffer(b"".join(headers), np.int64)
