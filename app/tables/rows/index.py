"""An open-addressing hash index from id to row number, with linear probing.

A slot is 4 bytes, and 0 when empty. With 2^k slots, its low k bits hold the row number plus one,
and the others hold bits of the id's hash, so that a probe seldom fetches a wrong record.
The ids themselves are only in the records, as their first 8 bytes.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..arrays import I64, U64
from .compiled import (
    i64,
    inlined,
    kernel,
    load,
    load_word,
    prefetch,
    reads,
    u32,
    u64,
    writes,
)
from .hashing import SALT, mix
from .pages import zeroed
from .records import GROUP, address, fetch, group_at, locator, move, reach

Slots = NDArray[np.uint32]
Location = tuple[int, int]  # the slots' address, and their count less one

_FULLEST = 2 / 3
_PAGE = 4096


@inlined
def _home(hashed: Any, mask: int) -> Any:
    return np.int64(hashed >> np.uint64(32)) & mask


@inlined
def _tag(hashed: Any, mask: int) -> Any:
    return np.int64(hashed) & 0xFFFFFFFF & ~mask


@inlined
def _candidate(slots: Location, slot: int, tag: int) -> Any:
    """The first slot from here that is empty or has this tag."""
    base, mask = slots
    while load_word(base + 4 * slot) & ~mask != tag and load_word(base + 4 * slot):
        slot = (slot + 1) & mask
    return slot


@inlined
def _row(slots: Location, slot: int) -> Any:
    return (load_word(slots[0] + 4 * slot) & slots[1]) - 1


@inlined
def _probe(slots: Location, salt: int, where: Any, id_: int) -> Any:
    mask, hashed = slots[1], mix(id_ ^ salt)
    slot = _candidate(slots, _home(hashed, mask), _tag(hashed, mask))
    while _row(slots, slot) >= 0 and load(address(where, _row(slots, slot))) != id_:
        slot = _candidate(slots, (slot + 1) & mask, _tag(hashed, mask))
    return _row(slots, slot)


@inlined
def find(
    slots: Location,
    salt: int,
    where: Any,
    ids: U64,
    span: tuple[int, int],
    rows: I64,
    spans: I64,
    words: int,
    places: I64,
) -> Any:
    """Set `rows` for this span of `ids`, and copy their columns. Returns how many are unknown.

    A group at a time: fetch the slots, guess the rows, fetch those, then check and copy.
    """
    mask, wanted, missing = slots[1], reach(spans), 0
    for first in range(span[0], span[1], GROUP):
        group = group_at(first, span[1])
        for n in group:
            rows[n] = np.int64(mix(ids[n] ^ salt))
            prefetch(slots[0] + 4 * _home(np.uint64(rows[n]), mask))
        for n in group:
            hashed = np.uint64(rows[n])
            rows[n] = _row(slots, _candidate(slots, _home(hashed, mask), _tag(hashed, mask)))
            if rows[n] >= 0:
                fetch(address(where, rows[n]), wanted)
        for n in group:
            if rows[n] >= 0 and load(address(where, rows[n])) != ids[n]:
                rows[n] = _probe(slots, salt, where, ids[n])
            missing += rows[n] < 0
        move(where, rows, group, spans, words, places, False)
    return missing


@kernel(writes(u32), u64, reads(u64), reads(i64), allocates=False)
def _insert(slots: Slots, salt: int, ids: U64, rows: I64) -> None:
    mask, base = len(slots) - 1, np.int64(slots.ctypes.data)
    for n in range(len(ids)):
        if n + GROUP < len(ids):
            prefetch(base + 4 * _home(mix(ids[n + GROUP] ^ salt), mask))
        hashed = mix(ids[n] ^ salt)
        slot = _home(hashed, mask)
        while slots[slot]:
            slot = (slot + 1) & mask
        slots[slot] = _tag(hashed, mask) | (rows[n] + 1)


@kernel(writes(u32), u64, reads(i64), reads(i64), allocates=False)
def _remove(slots: Slots, salt: int, layout: I64, rows: I64) -> None:
    mask, where = len(slots) - 1, locator(layout)
    for row in rows:
        hole = _home(mix(load(address(where, row)) ^ salt), mask)
        while slots[hole] & mask != row + 1:
            hole = (hole + 1) & mask
        # Pull later entries back over the hole, so that no tombstones build up.
        slot = (hole + 1) & mask
        while slots[slot]:
            home = _home(mix(load(address(where, (slots[slot] & mask) - 1)) ^ salt), mask)
            if (slot - home) & mask >= (slot - hole) & mask:
                slots[hole], hole = slots[slot], slot
            slot = (slot + 1) & mask
        slots[hole] = 0


class HashIndex:
    """Holds row numbers below `capacity`. To grow, build a larger one."""

    def __init__(self, at_least: int = 0) -> None:
        count = max(64, 1 << int(at_least / _FULLEST + 1).bit_length())
        self._slots = zeroed(4 * count).view(np.uint32)
        self.capacity = int(len(self._slots) * _FULLEST)
        self.nbytes = self._slots.nbytes
        self.location = self._slots.ctypes.data, len(self._slots) - 1

    def touch(self, start: int, stop: int) -> None:
        """Have the system supply these bytes now. Random inserts would ask for all at once."""
        self._slots[start // 4 : stop // 4 : _PAGE // 4] = 0

    def insert(self, ids: U64, rows: I64) -> None:
        """Add distinct ids that are not there yet."""
        _insert(self._slots, SALT, ids, rows)

    def remove(self, layout: I64, rows: I64) -> None:
        """Take out distinct rows that are there."""
        _remove(self._slots, SALT, layout, rows)
