"""The server's resident memory for each row: dim 16, Adagrad."""

import argparse
from typing import Any

import numpy as np
import psutil

import paramserver as ps

from .workloads import DIM, WORKLOADS, spread_ids

CONFIG: dict[str, Any] = {"dim": DIM, "optimizer": {"type": "adagrad"}}
_BATCH = WORKLOADS["L"].ids


def resident() -> int:
    """The bytes of the server that this process started."""
    (server,) = psutil.Process().children()
    return server.memory_info().rss


def push_range(table: ps.SparseTable[Any], start: int, stop: int) -> None:
    grads = np.ones((_BATCH, DIM), np.float32)
    for first in range(start, stop, _BATCH):
        ids = spread_ids(np.arange(first, min(first + _BATCH, stop)))
        table.push(ids, grads[: len(ids)])


def stream(ids: int, max_rows: int) -> None:
    with ps.local() as client:
        table = client.sparse_table("table", eviction={"max_rows": max_rows}, **CONFIG)
        for start in range(0, ids, ids // 10):
            push_range(table, start, start + ids // 10)
            rows, size = table.stats()["rows"], resident() / 2**20
            print(f"{start + ids // 10:>12,} ids: {rows:,} rows, {size:.0f} MiB resident")


def per_row(rows: int) -> None:
    with ps.local() as client:
        warm_up = client.sparse_table("warm-up", **CONFIG)
        push_range(warm_up, 0, WORKLOADS["S"].ids)
        warm_up.pull(np.arange(WORKLOADS["S"].ids))
        warm_up.drop()
        table = client.sparse_table("table", **CONFIG)
        empty = resident()
        push_range(table, 0, rows)
        grown, stats = resident() - empty, table.stats()
    if stats["rows"] != rows:
        raise AssertionError(f"{stats['rows']} rows, not {rows}")
    print(
        f"{rows:,} rows: resident memory grew by {grown / rows:.1f} bytes a row "
        f"(the table counts {stats['bytes'] / rows:.1f})"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=2_000_000)
    parser.add_argument("--stream", action="store_true", help="20M ids through max_rows of 1M")
    options = parser.parse_args()
    if options.stream:
        stream(20_000_000, 1_000_000)
    else:
        per_row(options.rows)


if __name__ == "__main__":
    main()
