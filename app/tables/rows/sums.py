"""Adding rows together by group, which both merging gradients and pooling bags come down to."""

import numpy as np

from ..arrays import F32, I64
from .compiled import add_scaled, f32, i64, inlined, kernel, reads, writes

_NONE = np.empty(0, np.float32)


@inlined
def _add_rows(
    sums: F32, groups: I64, values: F32, sources: I64, scales: F32, zeros: F32, size: int
) -> None:
    fresh = 0 if len(zeros) else -1  # the next group that has no term yet
    for n in range(len(groups)):
        target = np.int64(sums.ctypes.data) + size * groups[n]
        new = np.int64(values.ctypes.data) + size * sources[n]
        # Whether an id is a repeat cannot be predicted, so both cases take the same instructions.
        old = np.int64(zeros.ctypes.data) if groups[n] == fresh else target
        fresh += groups[n] == fresh
        scale = scales[n] if len(scales) else np.float32(1)
        for offset in range(0, size - size % 32, 32):
            add_scaled(target + offset, old + offset, new + offset, scale, 8)
        for offset in range(size - size % 32, size, 4):
            add_scaled(target + offset, old + offset, new + offset, scale, 1)


@kernel(
    writes(f32, 2), reads(i64), reads(f32, 2), reads(i64), reads(f32), reads(f32), allocates=False
)
def _add(sums: F32, groups: I64, values: F32, sources: I64, scales: F32, zeros: F32) -> None:
    """With `zeros`, `sums` are unset, and each starts from that row."""
    if sums.shape[1] == 16:  # A width known to the compiler needs no loop.
        _add_rows(sums, groups, values, sources, scales, zeros, 64)
    else:
        _add_rows(sums, groups, values, sources, scales, zeros, 4 * sums.shape[1])


def sum_rows(count: int, groups: I64, values: F32, sources: I64, scales: F32 | None = None) -> F32:
    """`count` sums: `scales[n] * values[sources[n]]` goes to `groups[n]`, in order, saturating."""
    sums = np.zeros((count, values.shape[1]), np.float32)
    _add(sums, groups, values, sources, _NONE if scales is None else scales, _NONE)
    return sums


def merge_rows(count: int, groups: I64, values: F32, sources: I64, scales: F32 | None) -> F32:
    """`sum_rows`, for groups that all occur, and are numbered in order of first appearance."""
    sums, zeros = np.empty((count, values.shape[1]), np.float32), np.empty(values.shape[1], "f")
    zeros.fill(-0.0 if scales is None else 0.0)  # Adding to -0 keeps every bit of a lone term.
    _add(sums, groups, values, sources, _NONE if scales is None else scales, zeros)
    return sums
