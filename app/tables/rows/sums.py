"""Adding rows together by group, which both merging gradients and pooling bags come down to."""

import numpy as np

from ..arrays import F32, I64
from .compiled import boolean, copy, f32, i64, inlined, kernel, reads, unsigned, writes

_LARGEST = np.finfo(np.float32).max
_UNSCALED = np.empty(0, np.float32)


@inlined
def _add_rows(
    sums: F32, groups: I64, values: F32, sources: I64, scales: F32, unset: bool, width: int
) -> None:
    fresh = 0 if unset else -1  # the next group that has no term yet
    for n in range(len(groups)):
        group, source = unsigned(groups[n]), unsigned(sources[n])
        if groups[n] == fresh:
            fresh += 1
            if len(scales) == 0:
                target = np.int64(sums.ctypes.data) + 4 * width * groups[n]
                copy(target, np.int64(values.ctypes.data) + 4 * width * sources[n], 4 * width)
                continue
            sums[group, :] = 0
        scale = scales[n] if len(scales) else np.float32(1)
        for column in range(unsigned(width)):
            total = sums[group, column] + scale * values[source, column]
            sums[group, column] = min(max(total, -_LARGEST), _LARGEST)


@kernel(writes(f32, 2), reads(i64), reads(f32, 2), reads(i64), reads(f32), boolean, allocates=False)
def _add(sums: F32, groups: I64, values: F32, sources: I64, scales: F32, unset: bool) -> None:
    if sums.shape[1] == 16:  # A width known to the compiler becomes a few vector instructions.
        _add_rows(sums, groups, values, sources, scales, unset, 16)
    else:
        _add_rows(sums, groups, values, sources, scales, unset, sums.shape[1])


def sum_rows(count: int, groups: I64, values: F32, sources: I64, scales: F32 | None = None) -> F32:
    """`count` sums: `scales[n] * values[sources[n]]` goes to `groups[n]`, in order, saturating."""
    sums = np.zeros((count, values.shape[1]), np.float32)
    _add(sums, groups, values, sources, _UNSCALED if scales is None else scales, False)
    return sums


def merge_rows(count: int, groups: I64, values: F32, sources: I64, scales: F32 | None) -> F32:
    """`sum_rows`, for groups that all occur, and are numbered in order of first appearance."""
    sums = np.empty((count, values.shape[1]), np.float32)
    _add(sums, groups, values, sources, _UNSCALED if scales is None else scales, True)
    return sums
