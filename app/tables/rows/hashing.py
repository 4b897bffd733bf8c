"""Everything that is derived from an id's bits: its shard, and its random numbers."""

import secrets
from typing import Any

import numpy as np

from ..arrays import F64, U64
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


@kernel(reads(u64), u64, reads(u64), i64)
def uniforms(seeds: U64, draw: int, ids: U64, width: int) -> F64:
    """`width` numbers in (0, 1) for each id and its seed. Stored tables rely on these very bits."""
    numbers = np.empty((len(ids), width), np.float64)
    for n in range(len(ids)):
        row = mix(mix(mix(seeds[n]) + draw) ^ ids[n])
        for column in range(width):
            bits = mix(row + np.uint64(column)) >> np.uint64(12)
            numbers[n, column] = (np.int64(bits) + 0.5) * 2.0**-52
    return numbers


@inlined
def shard_of(id_: int, shards: int) -> Any:
    spread = (id_ ^ (id_ >> np.uint64(32))) * np.uint64(0xD6E8FEB86659FD93)
    return ((spread >> np.uint64(32)) * np.uint64(shards)) >> np.uint64(32)
