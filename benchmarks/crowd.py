"""Steps of S a second, from several client processes at once."""

import multiprocessing
import statistics
import time
from concurrent.futures import ProcessPoolExecutor

import numpy as np

import paramserver as ps

from .memory import CONFIG, push_range
from .workloads import DIM, ROWS, WORKLOADS, draw, spread_ids

COUNTS = (1, 2, 4, 8, 16, 32)
_SECONDS = 1.5


def _step_until(url: str, seed: int, start: float) -> tuple[int, int]:
    """The steps that ended within the turn, and all that it made."""
    random, workload = np.random.default_rng(seed), WORKLOADS["S"]
    batches = [spread_ids(draw(workload, random)) for _ in range(32)]
    grads, steps = np.ones((workload.ids, DIM), np.float32), 0
    with ps.Client(url) as client:
        table = client.table("table")
        time.sleep(max(0, start - time.time()))
        while time.time() < start + _SECONDS:
            with client.batch() as batch:
                batch.push(table, batches[steps % 32], grads)
                batch.pull(table, batches[(steps + 1) % 32])
            steps += 1
    return max(0, steps - 1), steps


def measure(rounds: int) -> dict[int, float]:
    rates: dict[int, list[float]] = {count: [] for count in COUNTS}
    with (
        ps.local() as client,
        ProcessPoolExecutor(max(COUNTS), multiprocessing.get_context("fork")) as pool,
    ):
        table = client.sparse_table("table", **CONFIG)
        push_range(table, 0, ROWS)
        writes = table.stats()["version"]
        for _ in range(rounds):
            for count, own in rates.items():
                start = time.time() + 0.2 + 0.02 * count
                jobs = [pool.submit(_step_until, client.url, n, start) for n in range(count)]
                own.append(sum(job.result()[0] for job in jobs) / _SECONDS)
                writes += sum(job.result()[1] for job in jobs)
        if table.stats()["version"] != writes:
            raise AssertionError("pushes were lost")
    return {count: statistics.median(own) for count, own in rates.items()}


if __name__ == "__main__":
    print(measure(rounds=3))
