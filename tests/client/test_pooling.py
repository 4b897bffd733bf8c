"""Bags that the client pools itself have the bits of adding their rows one by one."""

import numpy as np
import pytest

from paramserver.protocol.bags import Bags

SIZES = {
    "none": [],
    "empty": [0] * 2000,
    "few": [3, 0, 40, 1],
    "equal": [20] * 1100,
    "uneven": [n * 7 % 23 for n in range(1500)],
    "a few large": [2, 0, 1] * 400 + [900, 3, 300] + [1, 4] * 300,
}


@pytest.mark.parametrize("dim", [1, 16, 1500])
@pytest.mark.parametrize("sizes", SIZES.values(), ids=SIZES)
def test_rows_are_added_in_order(sizes, dim):
    sizes = sizes[-700:] if dim > 1000 else sizes
    offsets, random = np.cumsum([0, *sizes]), np.random.default_rng(0)
    rows = random.random((offsets[-1], dim), np.float32) - np.float32(0.5)
    rows[::5] = -0.0
    weights = (10 ** random.uniform(-3, 3, len(rows))).astype(np.float32)
    expected = np.zeros((len(sizes), dim), np.float32)
    for bag, row, weight in zip(
        np.arange(len(sizes)).repeat(np.diff(offsets)), rows, weights, strict=True
    ):
        expected[bag] += weight * row

    pooled = Bags({"offsets": offsets, "weights": weights}, None).pool(rows)

    np.testing.assert_array_equal(pooled.view(np.uint32), expected.view(np.uint32), strict=True)
