"""The workloads, and the loop in which a contender's process runs them. It needs only numpy."""

import json
import sys
import time
from abc import ABC, abstractmethod
from typing import Any, NamedTuple, TextIO

import numpy as np
from numpy.typing import NDArray

ROWS, DIM, DENSE_SIZE, LEARNING_RATE = 1_000_000, 16, 4_000_000, 0.05
_WARM_UP_STEPS = 2

Rows = NDArray[np.int64]


class Workload(NamedTuple):
    """A step pulls and pushes `ids` in each of `tables`, with Adagrad. Without ids it is dense."""

    ids: int
    steps: int  # in one turn
    dim: int = DIM
    rows: int = ROWS
    tables: int = 1
    draw: str = "distinct"
    pushes: bool = True

    @property
    def model(self) -> tuple[int, int, int]:
        """Workloads that agree in this share their tables."""
        return self.dim, self.rows, self.tables


WORKLOADS = {
    "S": Workload(4096, 100),
    "L": Workload(65_536, 12),
    "D": Workload(0, 12),
    "T": Workload(1, 300, pushes=False),
    "Zipf": Workload(4096, 100, draw="zipf"),
    "dim 64": Workload(4096, 50, dim=64),
    "dim 128": Workload(4096, 30, dim=128),
    "26 tables": Workload(512, 20, rows=40_000, tables=26),
    "new ids": Workload(4096, 50, rows=0, draw="new"),
    "10M rows": Workload(4096, 100, rows=10_000_000),
    "50M rows": Workload(4096, 100, rows=50_000_000),
}


class Contender(ABC):
    # If so, a step may return before its push is applied, and only a whole turn is timed.
    is_pipelined = False

    @abstractmethod
    def prepare(self, workload: Workload, rows: Rows) -> Any:
        """A step's input for these row numbers, making its tables if need be. Not timed."""

    @abstractmethod
    def step(self, workload: Workload, prepared: Any) -> None: ...

    def drain(self) -> None:
        """Wait until every push has been applied."""
        return None

    @abstractmethod
    def verify(self) -> None:
        """Raise unless the pushes arrived."""


def spread_ids(rows: Rows) -> NDArray[np.uint64]:
    """A distinct id for each row number, over the whole 64-bit range."""
    return rows.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15)


def draw(workload: Workload, random: np.random.Generator) -> Rows:
    if workload.draw == "zipf":
        return random.zipf(1.1, workload.ids) % workload.rows
    if workload.draw == "new":
        return random.integers(0, 2**62, workload.ids)
    return random.choice(workload.rows, workload.ids, replace=False)


def obey(contender: Contender, replies: TextIO = sys.stdout) -> None:
    """For each workload named on stdin, take a turn, and print the milliseconds of its steps."""
    random = np.random.default_rng(0)
    print("ready", file=replies, flush=True)
    for line in sys.stdin:
        workload = WORKLOADS[line.strip()]
        # Draining has a cost of its own, which a longer turn spreads.
        count = workload.steps * (3 if contender.is_pipelined else 1)
        # All made first, so that no server gets a pause between steps to catch up in.
        inputs = [
            contender.prepare(workload, draw(workload, random))
            for _ in range(_WARM_UP_STEPS + count)
        ]
        for prepared in inputs[:_WARM_UP_STEPS]:
            contender.step(workload, prepared)
        contender.drain()
        times = [time.perf_counter()]
        for prepared in inputs[_WARM_UP_STEPS:]:
            contender.step(workload, prepared)
            times.append(time.perf_counter())
        contender.drain()
        seconds = (
            [(time.perf_counter() - times[0]) / count] if contender.is_pipelined else np.diff(times)
        )
        print(json.dumps([1e3 * each for each in seconds]), file=replies, flush=True)
    contender.verify()
