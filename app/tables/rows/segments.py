"""Ids sorted into segments, one for each shard, and the repeats within a segment."""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..arrays import I64, U64
from .compiled import boolean, i64, kernel, reads, u64, unsigned, writes
from .hashing import SALT, mix, shard_of

Mask = NDArray[np.bool_]
_EMPTY = 2**32 - 1
_ALL = np.empty(0, np.bool_)


class Segments(NamedTuple):
    ids: U64  # each segment's in their order
    places: I64  # of each, among the ids that were given
    ends: I64  # of each segment

    def between(self, first: int, stop: int) -> "Segments":
        start, end = self.ends[first - 1] if first else 0, self.ends[stop - 1]
        return Segments(self.ids[start:end], self.places[start:end], self.ends[first:stop] - start)

    def each(self) -> Iterator[tuple[U64, I64]]:
        return ((self.ids[span], self.places[span]) for span in spans(self.ends))


def spans(ends: I64) -> list[slice]:
    return [slice(start, end) for start, end in pairwise([0, *ends.tolist()])]


@kernel(
    *(reads(u64), reads(i64, 2), reads(boolean), writes(u64), writes(i64), writes(i64)),
    allocates=False,
)
def _partition(ids: U64, tables: I64, kept: Mask, grouped: U64, places: I64, ends: I64) -> int:
    first, start = 0, 0
    for table in range(len(tables)):
        own, shards = (
            range(unsigned(tables[table, 0]), unsigned(tables[table, 1])),
            tables[table, 2],
        )
        for n in own:
            ends[unsigned(first) + shard_of(ids[n], shards)] += len(kept) == 0 or kept[n]
        for shard in range(first, first + shards):
            ends[shard], start = start, start + ends[shard]
        for n in own:
            if len(kept) == 0 or kept[n]:
                segment = unsigned(first) + shard_of(ids[n], shards)
                place = unsigned(ends[segment])
                grouped[place], places[place], ends[segment] = ids[n], n, np.int64(place) + 1
        first += shards
    return start


def partition(ids: U64, tables: list[tuple[int, int, int]], kept: Mask | None = None) -> Segments:
    """A segment for each shard of each table, given as its start and stop in `ids`, and its shards.

    Ids that are not `kept` are left out.
    """
    size = count = 0
    for start, stop, shards in tables:
        size, count = size + stop - start, count + shards
    grouped, places = np.empty(size, np.uint64), np.empty(size, np.int64)
    ends = np.zeros(count, np.int64)
    size = _partition(ids, np.array(tables), _ALL if kept is None else kept, grouped, places, ends)
    return Segments(grouped[:size], places[:size], ends)


@kernel(reads(u64), writes(i64), u64, writes(u64), writes(i64))
def _distinct(ids: U64, ends: I64, salt: int, unique: U64, groups: I64) -> int:
    start, count = 0, 0
    for segment in range(len(ends)):
        size = 4
        while size < 4 * (ends[segment] - start):
            size *= 2
        seen: Any = np.full(size, _EMPTY, np.uint32)
        mask = np.uint64(size - 1)
        for n in range(unsigned(start), unsigned(ends[segment])):
            # An empty slot stands for the next place, so that new ids and repeats take one branch.
            slot, unique[unsigned(count)] = mix(ids[n] ^ salt) & mask, ids[n]
            while unique[unsigned(min(np.int64(seen[slot]), count))] != ids[n]:
                slot = (slot + np.uint64(1)) & mask
            place: Any = min(np.int64(seen[slot]), count)
            seen[slot] = groups[n] = place
            count += place == count
        start, ends[segment] = ends[segment], count
    return count


def distinct_by_segment(ids: U64, ends: I64) -> tuple[U64, I64, I64]:
    """As `distinct`, within each segment. Gives the segments' new ends too."""
    unique, groups, ends = np.empty_like(ids), np.empty(len(ids), np.int64), ends.copy()
    return unique[: _distinct(ids, ends, SALT, unique, groups)], groups, ends


def distinct(ids: U64) -> tuple[U64, I64]:
    """Each id once, in order of first appearance, and where each of `ids` is among those."""
    return distinct_by_segment(ids, np.array([len(ids)]))[:2]
