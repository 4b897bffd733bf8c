"""Everything that is derived from an id's bits: its shard, its repeats, its random numbers."""

import secrets
from itertools import pairwise
from typing import Any

import numpy as np

from ..arrays import F64, I64, U64
from .compiled import i64, inlined, kernel, reads, u32, u64, writes

# Hash tables are salted, so that no list of ids is slow everywhere. No result depends on this.
SALT = secrets.randbits(63)


@inlined
def mix(bits: Any) -> Any:
    """The output function of SplitMix64."""
    bits += np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> np.uint64(31))


@kernel(u64, u64, reads(u64), i64)
def uniforms(seed: int, draw: int, ids: U64, width: int) -> F64:
    """`width` numbers in (0, 1) for each id. Stored tables rely on them never changing."""
    numbers = np.empty((len(ids), width), np.float64)
    stream = mix(mix(seed) + draw)
    for n in range(len(ids)):
        row = mix(stream ^ ids[n])
        for column in range(width):
            bits = mix(row + np.uint64(column)) >> np.uint64(12)
            numbers[n, column] = (np.int64(bits) + 0.5) * 2.0**-52
    return numbers


@inlined
def _shard_of(id_: int, shards: int) -> Any:
    spread = (id_ ^ (id_ >> np.uint64(32))) * np.uint64(0xD6E8FEB86659FD93)
    return ((spread >> np.uint64(32)) * np.uint64(shards)) >> np.uint64(32)


@kernel(reads(u64), writes(u64), writes(i64), writes(i64), allocates=False)
def _partition(ids: U64, grouped: U64, places: I64, ends: I64) -> None:
    for id_ in ids:
        ends[_shard_of(id_, len(ends))] += 1
    start = 0
    for shard in range(len(ends)):
        ends[shard], start = start, start + ends[shard]
    for n in range(len(ids)):
        shard = _shard_of(ids[n], len(ends))
        place = np.uint64(ends[shard])
        grouped[place], places[place], ends[shard] = ids[n], n, np.int64(place) + 1


def partition(ids: U64, shards: int) -> list[tuple[U64, I64]]:
    """For each shard, its ids in their order, and their places in `ids`."""
    grouped, places = np.empty_like(ids), np.empty(len(ids), np.int64)
    ends = np.zeros(shards, np.int64)
    _partition(ids, grouped, places, ends)
    return [(grouped[start:end], places[start:end]) for start, end in pairwise([0, *ends.tolist()])]


@kernel(reads(u64), u64, writes(u32), writes(u64), writes(i64), allocates=False)
def _distinct(ids: U64, salt: int, seen: Any, unique: U64, groups: I64) -> int:
    mask, count = np.uint64(len(seen) - 1), 0
    for n in range(len(ids)):
        slot = mix(ids[n] ^ salt) & mask
        while seen[slot] and unique[seen[slot] - 1] != ids[n]:
            slot = (slot + np.uint64(1)) & mask
        if not seen[slot]:
            unique[count] = ids[n]
            count += 1
            seen[slot] = count
        groups[n] = seen[slot] - 1
    return count


def distinct(ids: U64) -> tuple[U64, I64]:
    """Each id once, in order of first appearance, and where each of `ids` is among those."""
    seen = np.zeros(4 << len(ids).bit_length(), np.uint32)
    unique, groups = np.empty_like(ids), np.empty(len(ids), np.int64)
    return unique[: _distinct(ids, SALT, seen, unique, groups)], groups
