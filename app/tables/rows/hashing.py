"""Everything that is derived from an id's bits: its shard, its repeats, its random numbers."""

import secrets
from typing import Any

import numpy as np

from ..arrays import F64, I64, U64
from .compiled import i64, inlined, kernel, reads, u64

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


@kernel(reads(u64), i64)
def partition(ids: U64, shards: int) -> tuple[I64, I64]:
    """The positions of `ids` grouped by shard, in their order, and the groups' boundaries."""
    owners = np.empty(len(ids), np.uint8)
    bounds = np.zeros(shards + 1, np.int64)
    for n in range(len(ids)):
        # The high half: the low half chooses the server.
        owners[n] = ((mix(ids[n]) >> np.uint64(32)) * np.uint64(shards)) >> np.uint64(32)
        bounds[owners[n] + 1] += 1
    bounds = np.cumsum(bounds)
    cursors, positions = bounds.copy(), np.empty(len(ids), np.int64)
    for n in range(len(ids)):
        positions[cursors[owners[n]]] = n
        cursors[owners[n]] += 1
    return positions, bounds


@kernel(reads(u64), u64)
def _distinct(ids: U64, salt: int) -> tuple[U64, I64]:
    size = 16
    while size < 4 * len(ids):
        size *= 2
    seen = np.zeros(size, np.uint32)
    unique, groups, count = np.empty(len(ids), np.uint64), np.empty(len(ids), np.int64), 0
    for n in range(len(ids)):
        slot = np.int64(mix(ids[n] ^ salt)) & (size - 1)
        while seen[slot] and unique[seen[slot] - 1] != ids[n]:
            slot = (slot + 1) & (size - 1)
        if not seen[slot]:
            unique[count] = ids[n]
            count += 1
            seen[slot] = count
        groups[n] = seen[slot] - 1
    return unique[:count], groups


def distinct(ids: U64) -> tuple[U64, I64]:
    """Each id once, in order of first appearance, and where each of `ids` is among those."""
    found: tuple[U64, I64] = _distinct(ids, SALT)
    return found
