"""The serving workload: 512 random rows of dim 64, out of a million, read into one array."""

import time
from collections.abc import Callable, Iterator

import numpy as np
from numpy.typing import NDArray

from ..workloads import spread_ids

ROWS, DIM, BATCH = 1_000_000, 64, 512
_READS_A_TURN, _CHUNK = 200, 5000

Ids = NDArray[np.uint64]
Weights = NDArray[np.float32]
Read = Callable[[Ids], Weights]


def chunks() -> Iterator[tuple[Ids, Weights]]:
    random = np.random.default_rng(0)
    for start in range(0, ROWS, _CHUNK):
        ids = spread_ids(np.arange(start, start + _CHUNK))
        yield ids, random.random((_CHUNK, DIM), np.float32)


def check(read: Read, tolerance: float) -> None:
    for ids, weights in chunks():
        np.testing.assert_allclose(read(ids[:8]), weights[:8], rtol=0, atol=tolerance)


def turn(read: Read, seed: int) -> list[float]:
    """The milliseconds of each read."""
    times = []
    for rows in np.random.default_rng(seed).integers(0, ROWS, (_READS_A_TURN, BATCH)):
        ids, start = spread_ids(rows), time.perf_counter()
        read(ids)
        times.append(1e3 * (time.perf_counter() - start))
    return times
