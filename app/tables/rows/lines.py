"""Kernels for rows whose values are apart from their records, in the *lines* of a cache.

Such a record starts with `id`, `stamp`, `line` and `slot`. Its `line` is that line's number plus
one, and its `slot` is its place in a file. Either may be 0. `layout` is always that of the records.
"""

from typing import Any

import numpy as np
from numba import from_dtype

from ..arrays import I64, U64
from .compiled import (
    boolean,
    i64,
    inlined,
    kernel,
    load,
    load_word,
    reads,
    store_word,
    u32,
    u64,
    writes,
)
from .records import GROUP, Words, address, fetch, group_at, locator, move, reach
from .segments import Mask

# How a line is used. It lies in one piece, since each visit is likely to miss the CPU's cache.
USE = np.dtype(
    [
        ("row", np.int64),  # -1 for a free line
        ("pins", np.int32),  # of the requests that are about to use it
        ("heat", np.uint8),  # Requests raise it, and the clock's hand lowers it.
        ("is_dirty", np.bool_),  # The file lacks it.
        ("is_leaving", np.bool_),  # A write takes this off again.
    ],
    align=True,
)
Uses = Any  # an array of those

_USES = writes(from_dtype(USE))
_STAMP, _LINE, _SLOT = 8, 16, 20
_HOTTEST = 7


@inlined
def _line_of(where: Any, row: int) -> Any:
    return load_word(address(where, row) + _LINE) - 1 if row >= 0 else -1


@kernel(
    *(reads(i64), reads(i64), reads(i64), i64, i64, reads(i64, 2), writes(u32), reads(i64)),
    *(boolean, writes(i64)),
    allocates=False,
)
def transfer(
    layout: I64,
    cache_layout: I64,
    rows: I64,
    start: int,
    stop: int,
    spans: I64,
    words: Words,
    places: I64,
    store: bool,
    lines: I64,
) -> int:
    """Copy a span of `rows` to a batch, or with `store` back. Returns how many lack a line.

    It sets their `lines`. Each of `spans` has a third number, which is 1 for a column of the line.
    """
    where, cached = locator(layout), locator(cache_layout)
    wanted, lacking = reach(spans), 0
    for first in range(start, stop, GROUP):
        group, batch = group_at(first, stop), np.int64(words.ctypes.data)
        for n in group:
            lines[n] = _line_of(where, rows[n])
        for n in group:
            if lines[n] >= 0:
                fetch(address(cached, lines[n]), wanted)
            lacking += lines[n] < 0 <= rows[n]
        for column in range(len(spans)):
            if spans[column, 2]:
                move(cached, lines, group, spans[column : column + 1], batch, places, store)
            else:
                move(where, rows, group, spans[column : column + 1], batch, places, store)
            batch += len(rows) * spans[column, 1]
    return lacking


@kernel(reads(i64), _USES, reads(i64), writes(i64), writes(i64), allocates=False)
def pin(layout: I64, uses: Uses, rows: I64, lines: I64, cold: I64) -> tuple[int, int]:
    """List the `lines` that it pins, and the places of the rows that are only in the file."""
    where, hits, misses = locator(layout), 0, 0
    for n in range(len(rows)):
        line = _line_of(where, rows[n])
        if line >= 0:
            lines[hits], hits = line, hits + 1
        elif rows[n] >= 0 and load_word(address(where, rows[n]) + _SLOT):
            cold[misses], misses = n, misses + 1
    for n in range(hits):
        use = uses[lines[n]]
        use.pins += 1
        use.heat = min(use.heat + 1, _HOTTEST)
    return hits, misses


@kernel(_USES, reads(i64), allocates=False)
def unpin(uses: Uses, lines: I64) -> None:
    for line in lines:
        uses[line].pins -= 1


@kernel(reads(i64), _USES, reads(i64), reads(i64), i64, allocates=False)
def link(layout: I64, uses: Uses, rows: I64, lines: I64, pins: int) -> None:
    """Give free lines to rows that have none."""
    where = locator(layout)
    for n in range(len(rows)):
        store_word(address(where, rows[n]) + _LINE, lines[n] + 1)
        use = uses[lines[n]]
        use.row, use.heat = rows[n], 0
        use.pins += pins


@kernel(reads(i64), _USES, reads(i64), allocates=False)
def unlink(layout: I64, uses: Uses, lines: I64) -> None:
    where = locator(layout)
    for line in lines:
        use = uses[line]
        store_word(address(where, use.row) + _LINE, 0)
        use.row, use.is_dirty, use.is_leaving = -1, False, False


@kernel(reads(i64), _USES, reads(i64), writes(i64), allocates=False)
def make_dirty(layout: I64, uses: Uses, rows: I64, slots: I64) -> int:
    """List the `slots` that these rows give up. Those without a line are passed over."""
    where, count = locator(layout), 0
    for row in rows:
        line = _line_of(where, row)
        if line >= 0:
            use, slot = uses[line], load_word(address(where, row) + _SLOT)
            use.is_dirty, use.is_leaving = True, False
            if slot:
                store_word(address(where, row) + _SLOT, 0)
                slots[count], count = slot, count + 1
    return count


@kernel(reads(i64), _USES, reads(i64), reads(i64), writes(boolean), allocates=False)
def make_clean(layout: I64, uses: Uses, lines: I64, slots: I64, is_stored: Mask) -> None:
    """These lines were written to these slots. That counts for those which are still leaving."""
    where = locator(layout)
    for n in range(len(lines)):
        use = uses[lines[n]]
        is_stored[n] = use.is_leaving
        if use.is_leaving:
            store_word(address(where, use.row) + _SLOT, slots[n])
            use.is_dirty = use.is_leaving = False


@kernel(
    reads(i64), reads(i64), reads(u64), reads(i64), reads(i64), writes(boolean), allocates=False
)
def compare(layout: I64, rows: I64, ids: U64, stamps: I64, slots: I64, is_same: Mask) -> None:
    """Whether each row still has this id, stamp and slot, and no line."""
    where = locator(layout)
    for n in range(len(rows)):
        record = address(where, rows[n])
        is_same[n] = (
            load(record) == ids[n]
            and np.int64(load(record + _STAMP)) == stamps[n]
            and load_word(record + _SLOT) == slots[n]
            and load_word(record + _LINE) == 0
        )


@kernel(_USES, i64, boolean, boolean, writes(i64), allocates=False)
def choose(uses: Uses, hand: int, by_heat: bool, only_clean: bool, chosen: I64) -> tuple[int, int]:
    """Fill `chosen` with idle lines from `hand` on, and mark them. Gives their count and the hand.

    `by_heat` is the clock algorithm: the hand goes round, and cools the lines that it spares.
    """
    count = 0
    for _ in range((_HOTTEST + 1 if by_heat else 1) * len(uses)):
        if count == len(chosen):
            break
        hand = hand if hand < len(uses) else 0
        use = uses[hand]
        is_busy = use.row < 0 or use.pins > 0 or use.is_leaving or (only_clean and use.is_dirty)
        if by_heat and use.heat:
            use.heat -= 1
        elif not is_busy:
            use.is_leaving, chosen[count] = True, hand
            count += 1
        hand += 1
    return count, hand
