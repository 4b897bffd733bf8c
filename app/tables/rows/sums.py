"""Adding rows together by group, which both merging gradients and pooling bags come down to."""

import numpy as np

from ..arrays import F32, I64
from .compiled import f32, i64, kernel, reads, writes

_LARGEST = np.finfo(np.float32).max
_UNSCALED = np.empty(0, np.float32)


@kernel(writes(f32, 2), reads(i64), reads(f32, 2), reads(i64), reads(f32))
def _add(sums: F32, groups: I64, values: F32, sources: I64, scales: F32) -> None:
    for n in range(len(groups)):
        total, row = sums[groups[n]], values[sources[n]]
        scale = scales[n] if len(scales) else np.float32(1)
        for column in range(len(total)):
            total[column] = min(max(total[column] + scale * row[column], -_LARGEST), _LARGEST)


def sum_rows(count: int, groups: I64, values: F32, sources: I64, scales: F32 | None = None) -> F32:
    """`count` sums: `scales[n] * values[sources[n]]` goes to `groups[n]`, in order, saturating."""
    sums = np.zeros((count, values.shape[1]), np.float32)
    _add(sums, groups, values, sources, _UNSCALED if scales is None else scales)
    return sums
