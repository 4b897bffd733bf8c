"""The workloads, and the loop in which a contender's process runs them. It needs only numpy."""

import json
import sys
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TextIO

import numpy as np
from numpy.typing import NDArray

ROWS, DIM, DENSE_SIZE, LEARNING_RATE = 1_000_000, 16, 4_000_000, 0.05
BAG_SIZE, _WARM_UP_STEPS = 20, 2
# How many values each of Criteo's 26 fields has.
_CRITEO = [1460, 583, 10131227, 2202608, 305, 24, 12517, 633, 3, 93145, 5683, 8351593, 3194,
           27, 14992, 5461306, 10, 5652, 2173, 4, 7046547, 18, 15, 286181, 105, 142572]  # fmt: skip

Rows = NDArray[np.int64]


class Workload(NamedTuple):
    """A step pulls and pushes `ids` in each of `tables`, with Adagrad. Without ids it is dense."""

    ids: int
    steps: int  # in one turn
    dim: int = DIM
    rows: int = ROWS  # With several tables, the most that one has.
    tables: int = 1
    draw: str = "distinct"
    pushes: bool = True
    has_bags: bool = False  # If so, every second feature has a bag of ids for each example.
    starts_empty: bool = False

    @property
    def model(self) -> tuple[int, int, int, bool]:
        """Workloads that agree in this share their tables."""
        return self.dim, self.rows, self.tables, self.starts_empty

    @property
    def sizes(self) -> Rows:
        """The rows of each of several tables."""
        return np.resize([min(size, self.rows) for size in _CRITEO], self.tables)

    @property
    def starts(self) -> Rows:
        """Rows are numbered through all tables. This is each table's first, and then the total."""
        return np.cumsum([0, *self.sizes])

    @property
    def bag_sizes(self) -> Rows:
        return np.resize([BAG_SIZE if self.has_bags else 1, 1], self.tables)

    def by_table(self, rows: Rows) -> list[Rows]:
        """What `draw` gave, as an array of (examples, bag size) for each table."""
        parts = np.split(rows, self.ids * np.cumsum(self.bag_sizes[:-1]))
        return [part.reshape(self.ids, -1) for part in parts]


WORKLOADS = {
    "S": Workload(4096, 100),
    "L": Workload(65_536, 12),
    "D": Workload(0, 12),
    "T": Workload(1, 300, pushes=False),
    "Zipf": Workload(4096, 100, draw="zipf"),
    "dim 64": Workload(4096, 50, dim=64),
    "dim 128": Workload(4096, 30, dim=128),
    "new ids": Workload(4096, 50, rows=0, draw="new"),
    "10M rows": Workload(4096, 100, rows=10_000_000),
    "50M rows": Workload(4096, 100, rows=50_000_000),
    "M": Workload(512, 20, rows=200_000, tables=26),
    "M with bags": Workload(512, 8, rows=200_000, tables=26, has_bags=True),
    "M from empty": Workload(512, 20, rows=200_000, tables=26, starts_empty=True),
    "200 tables": Workload(512, 6, rows=25_000, tables=200),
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
    if workload.tables > 1:
        tables = np.repeat(np.arange(workload.tables), workload.ids * workload.bag_sizes)
        return workload.starts[tables] + random.zipf(1.1, len(tables)) % workload.sizes[tables]
    if workload.draw == "zipf":
        return random.zipf(1.1, workload.ids) % workload.rows
    if workload.draw == "new":
        return random.integers(0, 2**62, workload.ids)
    return random.choice(workload.rows, workload.ids, replace=False)


class Expected(NamedTuple):
    rows: Rows  # all that were pushed to, in order
    weights: NDArray[np.float64]
    squares: NDArray[np.float64]


def adagrad(pushed: Sequence[Rows]) -> Expected:
    """What Adagrad makes of weights of 0, given a gradient of 1 for each row in each push."""
    known = np.unique(np.concatenate([np.arange(0), *pushed]))
    squares, weights = np.zeros((2, len(known)))
    for rows in pushed:
        distinct, sums = np.unique(rows, return_counts=True)
        places = np.searchsorted(known, distinct)
        squares[places] += sums**2
        weights[places] -= LEARNING_RATE * sums / np.sqrt(squares[places])
    return Expected(known, weights, squares)


def check_tables(
    workload: Workload, pushed: Sequence[Rows], read: Callable[[int, Rows], Any]
) -> None:
    """Raise unless every push arrived. `read` gives the weights of a table's rows."""
    rows, weights, _ = adagrad(pushed)
    cuts = np.searchsorted(rows, workload.starts)
    for table, own in enumerate(map(slice, cuts, cuts[1:])):
        found = read(table, rows[own])
        expected = np.broadcast_to(weights[own, None], found.shape)
        np.testing.assert_allclose(found, expected, rtol=1e-4)


def obey(
    contender: Contender,
    replies: TextIO = sys.stdout,
    clock: Callable[[], float] = time.perf_counter,
) -> None:
    """For each workload named on stdin, take a turn, and print the milliseconds of its steps."""
    # One for each workload, so that contenders get the same ids whatever else they run.
    randoms = {each: np.random.default_rng(seed) for seed, each in enumerate(WORKLOADS.values())}
    print("ready", file=replies, flush=True)
    for line in sys.stdin:
        workload = WORKLOADS[line.strip()]
        # Draining has a cost of its own, which a longer turn spreads.
        count = workload.steps * (3 if contender.is_pipelined else 1)
        # All made first, so that no server gets a pause between steps to catch up in.
        inputs = [
            contender.prepare(workload, draw(workload, randoms[workload]))
            for _ in range(_WARM_UP_STEPS + count)
        ]
        for prepared in inputs[:_WARM_UP_STEPS]:
            contender.step(workload, prepared)
        contender.drain()
        times = [clock()]
        for prepared in inputs[_WARM_UP_STEPS:]:
            contender.step(workload, prepared)
            times.append(clock())
        contender.drain()
        seconds = [(clock() - times[0]) / count] if contender.is_pipelined else np.diff(times)
        print(json.dumps([1e3 * each for each in seconds]), file=replies, flush=True)
    contender.verify()
