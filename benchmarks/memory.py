"""The server's resident memory for each row: dim 16, Adagrad."""

import argparse

import numpy as np
import psutil

import paramserver as ps

from .workloads import DIM, IDS_PER_STEP, spread_ids

_CONFIG = {"dim": DIM, "optimizer": {"type": "adagrad"}}
_BATCH = IDS_PER_STEP["L"]


def resident() -> int:
    """The bytes of the server that this process started."""
    (server,) = psutil.Process().children()
    return server.memory_info().rss


def push_range(table: "ps.SparseTable[ps._modes.Blocking]", start: int, stop: int) -> None:
    grads = np.ones((_BATCH, DIM), np.float32)
    for first in range(start, stop, _BATCH):
        ids = spread_ids(np.arange(first, min(first + _BATCH, stop)))
        table.push(ids, grads[: len(ids)])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=2_000_000)
    rows = parser.parse_args().rows
    with ps.local() as client:
        warm_up = client.sparse_table("warm-up", **_CONFIG)
        push_range(warm_up, 0, IDS_PER_STEP["S"])
        warm_up.pull(np.arange(IDS_PER_STEP["S"]))
        warm_up.drop()
        table = client.sparse_table("table", **_CONFIG)
        empty = resident()
        push_range(table, 0, rows)
        grown, stats = resident() - empty, table.stats()
    if stats["rows"] != rows:
        raise AssertionError(f"{stats['rows']} rows, not {rows}")
    print(
        f"{rows:,} rows: resident memory grew by {grown / rows:.1f} bytes a row "
        f"(the table counts {stats['bytes'] / rows:.1f})"
    )


if __name__ == "__main__":
    main()
