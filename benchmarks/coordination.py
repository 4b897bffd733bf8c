"""The time of a barrier round, and of a poll for changes as the table grows."""

import multiprocessing
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from itertools import pairwise

import numpy as np

import paramserver as ps

from .memory import push_range
from .workloads import DIM, spread_ids

_WORKERS, _ROUNDS, _CHANGED = 64, 50, 100


def _go_round(url: str, worker: int) -> list[float]:
    """When each round ended for this worker."""
    with ps.Client(url, worker=worker, connect_timeout=60) as client:
        barrier, ends = client.barrier("round", workers=_WORKERS), []
        for _ in range(_ROUNDS):
            barrier.wait()
            ends.append(time.monotonic())
        return ends


def barrier_round(url: str) -> None:
    with ProcessPoolExecutor(_WORKERS, multiprocessing.get_context("spawn")) as pool:
        ends = np.max(list(pool.map(_go_round, [url] * _WORKERS, range(_WORKERS))), axis=0)
    times = [1e3 * (end - start) for start, end in pairwise(ends[:-1])]
    print(
        f"a round of {_WORKERS} worker processes: median {statistics.median(times):.0f} ms, "
        f"longest {max(times):.0f} ms"
    )


def poll(client: ps.Client, rows: int) -> None:
    table = client.sparse_table(f"rows{rows}", dim=DIM, optimizer={"type": "adagrad"})
    push_range(table, 0, rows)
    random, cursor, times = np.random.default_rng(0), table.changes("latest").cursor, []
    for _ in range(200):
        ids = spread_ids(random.choice(rows, _CHANGED, replace=False))
        table.push(ids, np.ones((_CHANGED, DIM)))
        start = time.perf_counter()
        changes = table.changes(cursor)
        times.append(1e3 * (time.perf_counter() - start))
        np.testing.assert_array_equal(np.sort(changes.ids), np.sort(ids))
        cursor = changes.cursor
    print(f"a poll for {_CHANGED} changes in {rows:,} rows: {statistics.median(times):.2f} ms")


def main() -> None:
    with ps.local() as client:
        barrier_round(client.url)
        for rows in (10_000, 4_000_000):
            poll(client, rows)


if __name__ == "__main__":
    main()
