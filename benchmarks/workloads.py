"""The workloads, and the loop in which a contender's process runs them.

S, L  pull and push 4,096 or 65,536 distinct ids, dim 16, Adagrad, in a table of 1M rows
D     push, then pull, 4M floats, SGD
T     pull one id
"""

import json
import sys
import time
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

ROWS, DIM, DENSE_SIZE, LEARNING_RATE = 1_000_000, 16, 4_000_000, 0.05
IDS_PER_STEP = {"S": 4_096, "L": 65_536, "D": 0, "T": 1}
_WARM_UP_STEPS = 2


class Contender(Protocol):
    def prepare(self, workload: str, rows: NDArray[np.int64]) -> Any:
        """A step's input for these row numbers. Not timed."""

    def step(self, workload: str, prepared: Any) -> None: ...

    def verify(self) -> None:
        """Raise unless the pushes arrived."""


def spread_ids(rows: NDArray[np.int64]) -> NDArray[np.uint64]:
    """A distinct id for each row number, over the whole 64-bit range."""
    return rows.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15)


def obey(contender: Contender) -> None:
    """For each line `WORKLOAD SECONDS` on stdin, print the milliseconds that each step took."""
    random = np.random.default_rng(0)
    print("ready", flush=True)
    for line in sys.stdin:
        workload, seconds = line.split()
        samples: list[float] = []
        deadline = time.monotonic() + float(seconds)
        while len(samples) < _WARM_UP_STEPS + 3 or time.monotonic() < deadline:
            rows = random.choice(ROWS, IDS_PER_STEP[workload], replace=False)
            prepared = contender.prepare(workload, rows)
            start = time.perf_counter()
            contender.step(workload, prepared)
            samples.append((time.perf_counter() - start) * 1e3)
        print(json.dumps(samples[_WARM_UP_STEPS:]), flush=True)
    contender.verify()
