"""What the benchmarks of tables on disk train: rows whose weights can be worked out."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import psutil
from numpy.typing import NDArray

import paramserver as ps

from .workloads import Rows, spread_ids

Ids = NDArray[np.uint64]
Values = NDArray[np.float32]

DIM, RATE, STEP_IDS = 64, 0.1, 4096
ROW_BYTES = 2 * 4 * DIM  # the weights, and Adagrad's sums
CONFIG: dict[str, Any] = {
    "dim": DIM,
    "optimizer": {"type": "adagrad", "lr": RATE},
    "initializer": {"type": "constant", "value": 0.0},
}
_BATCH = 16_384


class Contender(Protocol):
    def push(self, ids: Ids, grads: Values) -> object: ...

    def pull(self, ids: Ids) -> Values: ...

    def step(self, ids: Ids, grads: Values, next_ids: Ids) -> object:
        """Push for the ids that were pulled last, and pull the next."""


class Table:
    def __init__(self, client: ps.Client, name: str, memory: int | None = None) -> None:
        storage = {"type": "disk", "memory": memory} if memory else {"type": "memory"}
        self._client, self.handle = client, client.sparse_table(name, storage=storage, **CONFIG)

    def push(self, ids: Ids, grads: Values) -> None:
        self.handle.push(ids, grads)

    def pull(self, ids: Ids) -> Values:
        return np.asarray(self.handle.pull(ids))

    def step(self, ids: Ids, grads: Values, next_ids: Ids) -> None:
        with self._client.batch() as batch:
            batch.push(self.handle, ids, grads)
            batch.pull(self.handle, next_ids)


def gradients(ids: Ids) -> Values:
    """1 or -1 for each bit of the id, so that no row can pass for another."""
    bits = np.unpackbits(ids.view(np.uint8)).reshape(-1, DIM)
    return (2 * bits.view(np.int8) - 1).astype(np.float32)


class Training:
    """Trains a contender. A row's weights stay one multiple of its gradient, which this follows."""

    def __init__(self, contender: Contender, rows: int) -> None:
        self.contender, self.rows = contender, rows
        self._multiples, self._sums = np.zeros((2, rows), np.float32)
        self._pulled: Rows = np.empty(0, np.int64)

    def fill(self) -> None:
        for rows in _batches(self.rows):
            ids = spread_ids(rows)
            self.contender.push(ids, gradients(ids))
            self._note(rows)

    def next_step(self, rows: Rows) -> tuple[Ids, Values, Ids]:
        """The arguments of the `step` that pulls these rows. It must then be taken."""
        ids = spread_ids(self._pulled)
        self._note(self._pulled)
        self._pulled = rows
        return ids, gradients(ids), spread_ids(rows)

    def verify(self, every: int = 1) -> None:
        for rows in _batches(self.rows, every):
            ids = spread_ids(rows)
            expected = self._multiples[rows, None] * gradients(ids)
            if not np.abs(self.contender.pull(ids) / expected - 1).max() < 1e-4:
                raise AssertionError(f"a row from {rows[0]:,} to {rows[-1]:,} has wrong weights")

    def _note(self, pushed: Rows) -> None:
        rows, counts = np.unique(pushed, return_counts=True)
        self._sums[rows] += np.square(counts)
        self._multiples[rows] -= RATE * counts / np.sqrt(self._sums[rows])


def _batches(stop: int, every: int = 1) -> Iterator[Rows]:
    for first in range(0, stop, _BATCH * every):
        yield np.arange(first, min(first + _BATCH * every, stop), every)


def resident(process: psutil.Process) -> tuple[int, int]:
    """Its bytes now, and the most that it has had. Linux only."""
    lines = Path(f"/proc/{process.pid}/status").read_text().splitlines()
    fields = {line.split()[0]: line.split()[1] for line in lines if line.startswith("Vm")}
    return int(fields["VmRSS:"]) << 10, int(fields["VmHWM:"]) << 10


def size_of(folder: Path, pattern: str) -> int:
    """Of the files that match. One that is removed meanwhile counts as empty."""
    total = 0
    for path in folder.glob(pattern):
        try:
            total += path.stat().st_size
        except FileNotFoundError:
            continue
    return total
