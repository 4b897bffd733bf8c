"""An open-addressing hash index from id to row number, with linear probing.

A slot is 4 bytes, and 0 when empty. With 2^k slots, its low k bits hold the row number plus one,
and the others hold bits of the id's hash, so that a probe seldom fetches a wrong record.
The ids themselves are only in the records, as their first 8 bytes.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..arrays import I64, U64
from .compiled import i64, inlined, kernel, load, prefetch, reads, u32, u64, writes
from .hashing import SALT, mix
from .records import address, fetch

Slots = NDArray[np.uint32]

_FULLEST = 2 / 3
# Ids are looked up this many at a time, so that their cache misses overlap.
_GROUP = 32


@inlined
def _home(hashed: Any, mask: int) -> Any:
    return np.int64(hashed >> np.uint64(32)) & mask


@inlined
def _tag(hashed: Any, mask: int) -> Any:
    return np.int64(hashed) & 0xFFFFFFFF & ~mask


@inlined
def _candidate(slots: Slots, slot: int, tag: int) -> Any:
    """The first slot from here that is empty or has this tag."""
    mask = len(slots) - 1
    while slots[slot] and slots[slot] & ~mask != tag:
        slot = (slot + 1) & mask
    return slot


@kernel(reads(u32), u64, reads(i64), reads(u64), i64)
def _find(slots: Slots, salt: int, layout: I64, ids: U64, reach: int) -> I64:
    mask, base = len(slots) - 1, np.int64(slots.ctypes.data)
    rows = np.empty(len(ids), np.int64)
    tags = np.empty(_GROUP, np.int64)
    for first in range(0, len(ids), _GROUP):
        last = min(first + _GROUP, len(ids))
        for n in range(first, last):
            hashed = mix(ids[n] ^ salt)
            rows[n], tags[n - first] = _home(hashed, mask), _tag(hashed, mask)
            prefetch(base + 4 * rows[n])
        for n in range(first, last):
            rows[n] = _candidate(slots, rows[n], tags[n - first])
            if slots[rows[n]]:
                fetch(address(layout, (slots[rows[n]] & mask) - 1), reach)
        for n in range(first, last):
            slot = rows[n]
            while slots[slot] and load(address(layout, (slots[slot] & mask) - 1)) != ids[n]:
                slot = _candidate(slots, (slot + 1) & mask, tags[n - first])
            rows[n] = (slots[slot] & mask) - 1
    return rows


@kernel(writes(u32), u64, reads(u64), reads(i64))
def _insert(slots: Slots, salt: int, ids: U64, rows: I64) -> None:
    mask, base = len(slots) - 1, np.int64(slots.ctypes.data)
    for n in range(len(ids)):
        if n + _GROUP < len(ids):
            prefetch(base + 4 * _home(mix(ids[n + _GROUP] ^ salt), mask))
        hashed = mix(ids[n] ^ salt)
        slot = _home(hashed, mask)
        while slots[slot]:
            slot = (slot + 1) & mask
        slots[slot] = _tag(hashed, mask) | (rows[n] + 1)


@kernel(writes(u32), u64, reads(i64), reads(i64))
def _remove(slots: Slots, salt: int, layout: I64, rows: I64) -> None:
    mask = len(slots) - 1
    for row in rows:
        hole = _home(mix(load(address(layout, row)) ^ salt), mask)
        while slots[hole] & mask != row + 1:
            hole = (hole + 1) & mask
        # Pull later entries back over the hole, so that no tombstones build up.
        slot = (hole + 1) & mask
        while slots[slot]:
            home = _home(mix(load(address(layout, (slots[slot] & mask) - 1)) ^ salt), mask)
            if (slot - home) & mask >= (slot - hole) & mask:
                slots[hole], hole = slots[slot], slot
            slot = (slot + 1) & mask
        slots[hole] = 0


class Index:
    """Holds row numbers below `capacity`. To grow, build a larger one."""

    def __init__(self, at_least: int = 0) -> None:
        self._slots = np.zeros(max(64, 1 << int(at_least / _FULLEST + 1).bit_length()), np.uint32)
        self.capacity = int(len(self._slots) * _FULLEST)
        self.nbytes = self._slots.nbytes

    def find(self, layout: I64, ids: U64, reach: int) -> I64:
        rows: I64 = _find(self._slots, SALT, layout, ids, reach)
        return rows

    def insert(self, ids: U64, rows: I64) -> None:
        """Add distinct ids that are not there yet."""
        _insert(self._slots, SALT, ids, rows)

    def remove(self, layout: I64, rows: I64) -> None:
        """Take out distinct rows that are there."""
        _remove(self._slots, SALT, layout, rows)
