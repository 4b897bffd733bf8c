"""Many tables through `client.batch()`, or the same ids in one table."""

import argparse
import time
from collections import defaultdict
from typing import Any

import numpy as np

import paramserver as ps

from ..workloads import Contender, Rows, Workload, check_tables, obey, spread_ids
from .ours import add_durability, local, open_table


class OurBatch(Contender):
    def __init__(self, client: ps.Client, is_one_table: bool) -> None:
        self._client, self._is_one_table = client, is_one_table
        self._tables: dict[Workload, list[Any]] = {}
        self._drawn: dict[Workload, list[Rows]] = defaultdict(list)
        self._grads: dict[Workload, Any] = {}

    def prepare(self, workload: Workload, rows: Rows) -> Any:
        """A step pushes for the ids pulled the step before, and pulls the next. Each goes once."""
        starts = workload.starts[[0, -1]] if self._is_one_table else workload.starts
        drawn = self._drawn[workload]
        drawn.append(np.unique(rows))
        if workload not in self._tables:
            self._tables[workload] = [
                open_table(self._client, f"{workload.tables}-{number}", workload.dim, own)
                for number, own in enumerate(map(range, starts, starts[1:]))
            ]
            self._grads[workload] = np.ones((len(rows), workload.dim), np.float32)
            drawn.append(drawn[0])
        pushed, pulled = (np.searchsorted(each, starts[1:-1]) for each in drawn[-2:])
        return (
            self._tables[workload],
            np.split(spread_ids(drawn[-2]), pushed),
            np.split(self._grads[workload][: len(drawn[-2])], pushed),
            np.split(spread_ids(drawn[-1]), pulled),
        )

    def step(self, workload: Workload, prepared: Any) -> None:
        with self._client.batch() as batch:
            for table, pushed, grads, pulled in zip(*prepared, strict=True):
                batch.push(table, pushed, grads)
                batch.pull(table, pulled)

    def verify(self) -> None:
        for workload in self._tables:
            self._verify(workload)

    def _verify(self, workload: Workload) -> None:
        def read(number: int, rows: Rows) -> Any:
            table = self._tables[workload][0 if self._is_one_table else number]
            return table.pull(spread_ids(rows), training=False)

        check_tables(workload, self._drawn[workload][:-1], read)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--one-table", action="store_true")
    parser.add_argument("--servers", type=int, default=1)
    parser.add_argument("--cpu", action="store_true", help="Count this process's CPU time.")
    add_durability(parser)
    options = parser.parse_args()
    clock = time.process_time if options.cpu else time.perf_counter
    with local(options, options.servers) as client:
        obey(OurBatch(client, options.one_table), clock=clock)


if __name__ == "__main__":
    main()
