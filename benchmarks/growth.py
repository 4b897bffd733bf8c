"""A table that grows from nothing in steps of S: its memory for each row, and its longest step."""

import time
from typing import NamedTuple

import numpy as np

import paramserver as ps

from .memory import CONFIG, resident
from .workloads import DIM, WORKLOADS, spread_ids

_STEP = WORKLOADS["S"].ids


class Growth(NamedTuple):
    bytes_a_row: dict[int, float]  # over the warmed, empty server
    longest_ms: float


def measure(marks: tuple[int, ...] = (2_000_000, 20_000_000)) -> Growth:
    grads, sizes, longest, rows = np.ones((_STEP, DIM), np.float32), {}, 0.0, 0
    with ps.local() as client:
        warm_up = client.sparse_table("warm-up", **CONFIG)
        warm_up.push(np.arange(_STEP), grads)
        warm_up.pull(np.arange(_STEP))
        warm_up.drop()
        table, empty = client.sparse_table("table", **CONFIG), resident()
        for mark in marks:
            while rows < mark:
                ids = spread_ids(np.arange(rows, min(rows + _STEP, mark)))
                start = time.perf_counter()
                with client.batch() as batch:
                    batch.pull(table, ids)
                    batch.push(table, ids, grads[: len(ids)])
                longest, rows = max(longest, time.perf_counter() - start), rows + len(ids)
            if table.stats()["rows"] != mark:
                raise AssertionError("pushes were lost")
            sizes[mark] = (resident() - empty) / mark
    return Growth(sizes, 1e3 * longest)


if __name__ == "__main__":
    print(measure())
