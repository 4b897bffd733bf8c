"""The ids of many text keys at once, as `protocol/hashing.py` defines them.

The xxhash library takes one Python object a key, which would hold up the event loop.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from paramserver.protocol.hashing import seed_of
from paramserver.protocol.text_keys import Keys

from ..arrays import I64, U64
from .compiled import i64, inlined, kernel, reads, u8, u64, writes

_P1, _P2, _P3, _P4, _P5 = np.array(
    [
        0x9E3779B185EBCA87,
        0xC2B2AE3D27D4EB4F,
        0x165667B19E3779F9,
        0x85EBCA77C2B2AE63,
        0x27D4EB2F165667C5,
    ],
    np.uint64,
)
_ZERO = np.uint64(0)
Bytes = NDArray[np.uint8]


@inlined
def _rotated(value: Any, bits: int) -> Any:
    return (value << np.uint64(bits)) | (value >> np.uint64(64 - bits))


@inlined
def _word(data: Bytes, at: int, size: int) -> Any:
    word = _ZERO
    for n in range(size):
        word |= np.uint64(data[np.uint64(at + n)]) << np.uint64(8 * n)
    return word


@inlined
def _round(total: Any, word: Any) -> Any:
    return _rotated(total + word * _P2, 31) * _P1


@inlined
def _digest(data: Bytes, at: int, size: int, seed: Any) -> Any:
    end, total = at + size, seed + _P5
    if size >= 32:
        a, b, c, d = seed + _P1 + _P2, seed + _P2, seed, seed - _P1
        while at + 32 <= end:
            a, b = _round(a, _word(data, at, 8)), _round(b, _word(data, at + 8, 8))
            c, d = _round(c, _word(data, at + 16, 8)), _round(d, _word(data, at + 24, 8))
            at += 32
        total = _rotated(a, 1) + _rotated(b, 7) + _rotated(c, 12) + _rotated(d, 18)
        for lane in a, b, c, d:
            total = (total ^ _round(_ZERO, lane)) * _P1 + _P4
    total += np.uint64(size)
    while at + 8 <= end:
        total = _rotated(total ^ _round(_ZERO, _word(data, at, 8)), 27) * _P1 + _P4
        at += 8
    if at + 4 <= end:
        total = _rotated(total ^ (_word(data, at, 4) * _P1), 23) * _P2 + _P3
        at += 4
    for last in range(at, end):
        total = _rotated(total ^ (_word(data, last, 1) * _P5), 11) * _P1
    total = (total ^ (total >> np.uint64(33))) * _P2
    total = (total ^ (total >> np.uint64(29))) * _P3
    return total ^ (total >> np.uint64(32))


@kernel(reads(u8), reads(i64), reads(i64), u64, writes(u64), allocates=False)
def _hash(data: Bytes, starts: I64, sizes: I64, seed: int, ids: U64) -> None:
    for n in range(len(ids)):
        ids[n] = _digest(data, starts[n], sizes[n], seed)


@kernel(reads(u8), i64, reads(u64), writes(u64), allocates=False)
def hash_records(data: Bytes, size: int, seeds: U64, hashes: U64) -> None:
    """Of records that lie end to end, each without its first 8 bytes."""
    for n in range(len(hashes)):
        hashes[n] = _digest(data, n * size + 8, size - 8, seeds[n])


def hash_into(ids: U64, keys: Keys, span: slice, namespace: str) -> None:
    """Fill this span of `ids`. A null is taken for the empty key."""
    seed = np.uint64(seed_of(namespace))
    _hash(keys.data, keys.starts[span], keys.sizes[span], seed, ids[span])
