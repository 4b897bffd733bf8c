"""The types of ids and weights, and which values a table accepts."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Ids = NDArray[np.uint64]
Floats = NDArray[np.float32]

# Squared, this still fits a float32.
MAX_MAGNITUDE = 1e15


def first_unfit(values: NDArray[np.floating[Any]]) -> tuple[int, ...] | None:
    """The position of the first NaN, infinity or magnitude over the limit."""
    # One quick pass clears nearly everything: no square is larger than the sum of them all.
    if np.vdot(values, values) < MAX_MAGNITUDE**2 / 2:
        return None
    fits = np.abs(values) <= MAX_MAGNITUDE
    return None if fits.all() else tuple(map(int, np.unravel_index(fits.argmin(), values.shape)))
