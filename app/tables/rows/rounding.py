"""Kernels between float32 rows and narrow ones. They give the same bits on every CPU.

An encoder rounds to the nearest value, ties to even. Given a key for each row, it rounds up or
down at random instead, with the odds that make the mean exact. A narrow row may be wider than its
float32 one, by its padding. A decoder puts each row at its place in `out`, if it is given places.

numba widens every integer to 64 bits. The casts undo that, so that the loops are vectorized well.
"""

from typing import Any

import numpy as np
from numba import types
from numpy.typing import NDArray

from ..arrays import F32, I64, U64
from .compiled import f32, i64, inlined, kernel, reads, u32, u64, unsigned, writes
from .hashing import mix

Halves = NDArray[np.uint16]
Codes = NDArray[np.int8]

_MAGNITUDE = 0x7FFFFFFF
_LARGEST_BFLOAT16 = 0x7F7F0000
# As the bits of a float32: float16's largest and smallest normal values, and its exponent's offset.
_LARGEST_FLOAT16, _NORMAL_FLOAT16, _REBIAS = 0x477FE000, 0x38800000, 112 << 23
# A scale has 7 bits to spare, so its product with a code is exact, and encodes to the same again.
_SPARE_BITS = 7
_SMALLEST_SCALE, _LARGEST_SCALE = 0x00800000, 0x7C010200


@inlined
def _bits(value: Any) -> Any:
    return np.float32(value).view(np.int32)


@inlined
def _float(bits: Any) -> Any:
    return np.int32(bits).view(np.float32)


@inlined
def _noise(key: Any, column: Any) -> Any:
    """32 random bits. Multiply-add hashing makes any two columns' high bits independent."""
    return np.uint32(np.uint32(key) + np.uint32(column) * np.uint32(key >> np.uint64(32)))


@inlined
def _shortened(number: Any, dropped: int, noise: Any, is_random: bool) -> Any:
    """An int32 without its last bits, rounded."""
    to_even = np.int32((1 << (dropped - 1)) - 1 + ((number >> dropped) & 1))
    added = np.int32(noise >> np.uint32(32 - dropped)) if is_random else to_even
    return np.int32(np.int32(number + added) >> dropped)


@inlined
def _key(keys: U64, n: int) -> Any:
    return keys[n] if len(keys) else np.uint64(0)


@inlined
def _place(places: I64, n: int) -> Any:
    return unsigned(places[n] if len(places) else n)


@kernel(reads(u64), reads(i64), reads(u64), writes(u32, 2))
def next_keys(seeds: U64, ends: I64, ids: U64, counts: NDArray[np.uint32]) -> U64:
    """Count one more rounding of each row, and give its key. Each segment has one of `seeds`."""
    keys, start = np.empty(len(ids), np.uint64), 0
    for segment in range(len(ends)):
        seed = mix(~seeds[segment])  # unrelated to the initializer's numbers
        for n in range(start, ends[segment]):
            counts[n, 0] += 1
            keys[n] = mix(mix(seed ^ ids[n]) + np.uint64(counts[n, 0]))
        start = ends[segment]
    return keys


@kernel(reads(f32, 2), reads(u64), writes(types.uint16, 2), allocates=False)
def to_bfloat16(values: F32, keys: U64, out: Halves) -> None:
    for n in range(len(values)):
        key = _key(keys, n)
        for column in range(values.shape[1]):
            bits = _bits(values[n, column])
            size = min(np.int32(bits & _MAGNITUDE), np.int32(_LARGEST_BFLOAT16))
            half = _shortened(size, 16, _noise(key, column), len(keys) > 0)
            out[n, column] = half | ((bits >> 16) & 0x8000)


@kernel(reads(types.uint16, 2), reads(i64), writes(f32, 2), allocates=False)
def from_bfloat16(halves: Halves, places: I64, out: F32) -> None:
    for n in range(len(halves)):
        place = _place(places, n)
        for column in range(out.shape[1]):
            out[place, column] = _float(np.int32(halves[n, column]) << 16)


@kernel(reads(f32, 2), reads(u64), writes(types.uint16, 2), allocates=False)
def to_float16(values: F32, keys: U64, out: Halves) -> None:
    for n in range(len(values)):
        key = _key(keys, n)
        for column in range(values.shape[1]):
            bits = _bits(values[n, column])
            size = min(np.int32(bits & _MAGNITUDE), np.int32(_LARGEST_FLOAT16))
            # A subnormal is a multiple of 2^-24. The last bit tells a tie from a little more.
            scaled = _float(min(size, np.int32(_NORMAL_FLOAT16))) * np.float32(2.0**37)
            small = np.int32(np.int32(scaled) | (np.float32(np.int32(scaled)) != scaled))
            number = small if size < _NORMAL_FLOAT16 else np.int32(size - _REBIAS)
            half = _shortened(number, 13, _noise(key, column), len(keys) > 0)
            out[n, column] = half | ((bits >> 16) & 0x8000)


@kernel(reads(types.uint16, 2), reads(i64), writes(f32, 2), allocates=False)
def from_float16(halves: Halves, places: I64, out: F32) -> None:
    for n in range(len(halves)):
        place = _place(places, n)
        for column in range(out.shape[1]):
            half = np.int32(halves[n, column])
            size = np.int32(half & 0x7FFF)
            small = _bits(np.float32(size) * np.float32(2.0**-24))
            bits = small if size < 0x400 else np.int32((size << 13) + _REBIAS)
            out[place, column] = _float(bits | ((half & 0x8000) << 16))


@kernel(reads(f32, 2), reads(u64), writes(types.int8, 2), writes(f32, 2), allocates=False)
def to_int8(values: F32, keys: U64, out: Codes, scales: F32) -> None:
    """A row's largest weight gets the code 127 or -127."""
    for n in range(len(values)):
        key, top = _key(keys, n), np.int32(0)
        for column in range(values.shape[1]):
            top = max(top, np.int32(_bits(values[n, column]) & _MAGNITUDE))
        scale = min(_bits(_float(top) / np.float32(127)), np.int32(_LARGEST_SCALE))
        if scale < _SMALLEST_SCALE:
            out[n], scales[n, 0] = 0, 0
            continue
        scale = _shortened(scale, _SPARE_BITS, _noise(key, values.shape[1]), len(keys) > 0)
        scales[n, 0] = _float(scale << _SPARE_BITS)
        for column in range(values.shape[1]):
            share = np.divide(values[n, column], _float(top))
            number = np.int32(np.rint(share * np.float32(127 << 16)))
            out[n, column] = _shortened(number, 16, _noise(key, column), len(keys) > 0)


@kernel(reads(types.int8, 2), reads(f32, 2), reads(i64), writes(f32, 2), allocates=False)
def from_int8(codes: Codes, scales: F32, places: I64, out: F32) -> None:
    for n in range(len(codes)):
        place, scale = _place(places, n), scales[n, 0]
        for column in range(out.shape[1]):
            out[place, column] = np.float32(codes[n, column]) * scale
