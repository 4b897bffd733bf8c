"""What text keys cost in memory, and in the time of a step."""

import argparse
import statistics
import time
from typing import Any

import numpy as np

import paramserver as ps

from . import report
from .memory import resident
from .workloads import LEARNING_RATE, WORKLOADS, draw

_WORKLOAD = WORKLOADS["S"]
_STEPS_A_TURN = 20
_KEY_BYTES = 17  # one over two words, so that the most is lost to rounding
_GRADS = np.random.default_rng(0).standard_normal((_WORKLOAD.ids, _WORKLOAD.dim), np.float32)

Table = ps.SparseTable[Any]


def _keys(rows: Any) -> list[str]:
    return [f"{row:0{_KEY_BYTES}}" for row in rows]


def _filled(client: ps.Client, name: str, keep_keys: bool, rows: int) -> Table:
    optimizer = {"type": "adagrad", "lr": LEARNING_RATE}
    table = client.sparse_table(name, dim=_WORKLOAD.dim, optimizer=optimizer, keep_keys=keep_keys)
    for start in range(0, rows, _WORKLOAD.ids):
        keys = _keys(range(start, min(start + _WORKLOAD.ids, rows)))
        table.push(keys=keys, grads=_GRADS[: len(keys)])
    return table


def row_bytes(keep_keys: bool) -> tuple[float, float]:
    """Resident, and as counted against --max-memory. Each table has a server of its own."""
    with ps.local() as client:
        _filled(client, "warm-up", keep_keys, _WORKLOAD.ids)
        before = resident()
        counted = _filled(client, "table", keep_keys, _WORKLOAD.rows).stats()["bytes"]
        return (resident() - before) / _WORKLOAD.rows, counted / _WORKLOAD.rows


def _turn(client: ps.Client, table: Table, field: str, batches: list[Any], hashes: bool) -> float:
    """The median step, in milliseconds."""
    times = [time.perf_counter()]
    pulled: dict[str, Any] = {field: ps.hash_ids(batches[0]) if hashes else batches[0]}
    for named in batches[1:]:
        pushed, pulled = pulled, {field: ps.hash_ids(named) if hashes else named}
        with client.batch() as batch:
            batch.push(table, grads=_GRADS, **pushed)
            batch.pull(table, **pulled)
        times.append(time.perf_counter())
    return 1e3 * float(np.median(np.diff(times)))


def step_times(turns: int) -> dict[str, list[float]]:
    random = np.random.default_rng(0)
    times: dict[str, list[float]] = {}
    with ps.local() as client:
        plain = _filled(client, "plain", False, _WORKLOAD.rows)
        kept = _filled(client, "kept", True, _WORKLOAD.rows)
        for _ in range(turns):
            keys = [_keys(draw(_WORKLOAD, random).tolist()) for _ in range(_STEPS_A_TURN + 1)]
            ids = [ps.hash_ids(batch) for batch in keys]
            ways: dict[str, tuple[Table, str, list[Any], bool]] = {
                "Ids, hashed beforehand": (plain, "ids", ids, False),
                "`hash_ids` in each step": (plain, "ids", keys, True),
                "`keys`": (plain, "keys", keys, False),
                "`keys`, with `keep_keys`": (kept, "keys", keys, False),
            }
            for way, arguments in ways.items():
                times.setdefault(way, []).append(_turn(client, *arguments))
    return times


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--turns", type=int, default=20)
    options = parser.parse_args()
    taken, counted = np.subtract(row_bytes(True), row_bytes(False))
    print(f"A kept key of {_KEY_BYTES} bytes takes {taken:.1f}, and counts as {counted:.1f}.\n")
    times = step_times(options.turns)
    with_ids = next(iter(times.values()))
    rows = [
        [way, f"{statistics.median(own):.2f}", f"{np.median(np.divide(own, with_ids)):.2f}"]
        for way, own in times.items()
    ]
    print(report.table(["Rows are named by", "S, in ms", "Over ids"], rows))


if __name__ == "__main__":
    main()
