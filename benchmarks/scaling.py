"""Each server's CPU time and memory, for the same total work on 1, 2 and 4 servers.

This says nothing of wall-clock time, which needs a machine for each server.
"""

import argparse
import os
import statistics
from contextlib import ExitStack
from typing import Any

import numpy as np
import psutil

import paramserver as ps

from .memory import CONFIG, push_range
from .workloads import DENSE_SIZE, DIM, WORKLOADS, spread_ids

_STEPS = {"S": 800, "L": 80, "D": 80}  # CPU time is counted in ticks of 10 ms.


class Measured:
    def __init__(self, running: ExitStack, count: int, rows: int) -> None:
        others = set(psutil.Process().children(recursive=True))
        self.client = running.enter_context(ps.local(servers=count))
        started = set(psutil.Process().children(recursive=True)) - others
        self.servers = [process for process in started if "serve" in process.cmdline()]
        self.rows = rows
        self.table = self.client.sparse_table("table", **CONFIG)
        empty = self.resident()
        push_range(self.table, 0, rows)
        self.grown = max(now - before for now, before in zip(self.resident(), empty, strict=True))
        if self.table.stats()["rows"] != rows:
            raise AssertionError("pushes were lost")
        self.tower = self.client.dense_table("tower", size=DENSE_SIZE, optimizer={"type": "sgd"})

    def resident(self) -> list[int]:
        return [server.memory_info().rss for server in self.servers]

    def cpu(self) -> Any:
        return np.array([sum(server.cpu_times()[:2]) for server in self.servers])

    def cpu_ms_per_step(self, workload: str, random: np.random.Generator) -> float:
        """Of the busiest server."""
        count = WORKLOADS[workload].ids
        grads = np.ones((count, DIM) if count else DENSE_SIZE, np.float32)
        before = self.cpu()
        for _ in range(_STEPS[workload]):
            with self.client.batch() as batch:
                if count:
                    pushed, pulled = spread_ids(random.integers(0, self.rows, (2, count)))
                    batch.push(self.table, pushed, grads)
                    batch.pull(self.table, pulled)
                else:
                    batch.push(self.tower, grads)
                    batch.pull(self.tower)
        return float((self.cpu() - before).max() * 1e3 / _STEPS[workload])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=8_000_000)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    random = np.random.default_rng(0)
    with ExitStack() as running:
        layouts = {count: Measured(running, count, options.rows) for count in (1, 2, 4)}
        figures = {"MiB grown": {count: each.grown / 2**20 for count, each in layouts.items()}}
        # Processes that run at the same moment slow each other down, which would count as CPU time.
        core = min(os.sched_getaffinity(0))
        for process in [psutil.Process(), *psutil.Process().children(recursive=True)]:
            for thread in process.threads():
                os.sched_setaffinity(thread.id, {core})
        for workload in _STEPS:
            rounds = [
                {count: each.cpu_ms_per_step(workload, random) for count, each in layouts.items()}
                for _ in range(options.rounds)
            ]
            figures[f"CPU ms, {workload}"] = {
                count: statistics.median(each[count] for each in rounds) for count in layouts
            }
    print("| Busiest server (share) | 1 server | 2 servers | 4 servers |\n|---|---|---|---|")
    for name, row in figures.items():
        cells = [f"{value:.4g} ({value / row[1]:.2f})" for value in row.values()]
        print(f"| {name} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
