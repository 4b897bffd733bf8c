"""The server's resident memory while new ids stream through a bounded table."""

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


if __name__ == "__main__":
    stream(20_000_000, max_rows=1_000_000)
