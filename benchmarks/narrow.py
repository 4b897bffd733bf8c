"""What each `dtype` saves in memory, and costs in time and in accuracy."""

import argparse
import math
import statistics
import time
from pathlib import Path
from typing import Any

import numpy as np

import paramserver as ps
from paramserver.app.cli.demo.model import BATCH_SIZE, TABLE_CONFIG, Recommender, gradients
from paramserver.app.cli.demo.ratings import Ratings
from paramserver.app.cli.demo.reader import read_ratings

from . import report
from .memory import resident
from .workloads import LEARNING_RATE, WORKLOADS, draw, spread_ids

DTYPES = ["float32", "bfloat16", "float16", "int8"]
_WORKLOAD = WORKLOADS["dim 64"]  # S, with wider rows
_RULE = {"type": "rowwise_adagrad"}
_STEPS_A_TURN, _EPOCHS = 20, 6
_RATINGS = Path(__file__).parents[2] / "shared/data/movietweetings/ratings.dat.gz"
_GRADS = np.random.default_rng(0).standard_normal((_WORKLOAD.ids, _WORKLOAD.dim), np.float32)

Table = ps.SparseTable[Any]


def _filled(client: ps.Client, name: str, dtype: str, rows: int) -> Table:
    optimizer = _RULE | {"lr": LEARNING_RATE}
    table = client.sparse_table(name, dim=_WORKLOAD.dim, dtype=dtype, optimizer=optimizer)
    for start in range(0, rows, _WORKLOAD.ids):
        ids = spread_ids(np.arange(start, min(start + _WORKLOAD.ids, rows)))
        table.push(ids, _GRADS[: len(ids)])
    return table


def _turn(client: ps.Client, table: Table, batches: list[Any]) -> float:
    """The median step, in milliseconds."""
    times = [time.perf_counter()]
    for step in range(_STEPS_A_TURN):
        with client.batch() as batch:
            batch.push(table, batches[step], _GRADS)
            batch.pull(table, batches[step + 1])
        times.append(time.perf_counter())
    return 1e3 * float(np.median(np.diff(times)))


def row_bytes(dtype: str) -> float:
    """On a server of its own, where it cannot reuse what another table has freed."""
    with ps.local() as client:
        _filled(client, "warm-up", dtype, _WORKLOAD.ids)
        before = resident()
        _filled(client, "table", dtype, _WORKLOAD.rows)
        return (resident() - before) / _WORKLOAD.rows


def step_times(turns: int) -> dict[str, list[float]]:
    """All on one server, since two would differ in speed by more than the types do."""
    random = np.random.default_rng(0)
    times: dict[str, list[float]] = {dtype: [] for dtype in DTYPES}
    with ps.local() as client:
        tables = {dtype: _filled(client, dtype, dtype, _WORKLOAD.rows) for dtype in DTYPES}
        for _ in range(turns):
            batches = [spread_ids(draw(_WORKLOAD, random)) for _ in range(_STEPS_A_TURN + 1)]
            for dtype in random.permutation(DTYPES):
                times[dtype].append(_turn(client, tables[dtype], batches))
    return times


def rmse(ratings: Ratings, dtype: str) -> float:
    """Of the demo's recommender, widened. Each type gets the same first values and batches."""
    training, test = ratings.split()
    recommender = Recommender(training)
    optimizer = TABLE_CONFIG["optimizer"] | _RULE
    config = TABLE_CONFIG | {"dim": _WORKLOAD.dim, "dtype": dtype, "optimizer": optimizer}
    with ps.local() as client:
        users, items = (client.sparse_table(name, **config) for name in ("users", "items"))
        steps = _EPOCHS * math.ceil(len(training) / BATCH_SIZE)
        for batch in recommender.examples.batches(steps, seed=0):
            grads = gradients(batch, users.pull(batch.users), items.pull(batch.items))
            users.push(batch.users, grads[0])
            items.push(batch.items, grads[1])
        return float(np.sqrt(np.mean(np.square(recommender.predict(client, test) - test.values))))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ratings", type=Path, default=_RATINGS, help="of MovieTweetings")
    parser.add_argument("--turns", type=int, default=30)
    options = parser.parse_args()
    sizes, times = {dtype: row_bytes(dtype) for dtype in DTYPES}, step_times(options.turns)
    headings = ["`dtype`", "Resident bytes a row", "S, in ms", "S, over float32"]
    rows = {}
    for dtype, own in times.items():
        ratio = statistics.median(np.divide(own, times["float32"]))
        rows[dtype] = [
            dtype,
            f"{sizes[dtype]:.0f}",
            f"{statistics.median(own):.2f}",
            f"{ratio:.2f}",
        ]
    if options.ratings.exists():
        ratings = read_ratings(options.ratings)
        errors = {dtype: rmse(ratings, dtype) for dtype in DTYPES}
        headings += ["Test RMSE", "RMSE, over float32"]
        for dtype, error in errors.items():
            rows[dtype] += [f"{error:.4f}", f"{error / errors['float32'] - 1:+.3%}"]
    else:
        print(f"There is no {options.ratings}. For the RMSE, name the file with --ratings.")
    print(report.table(headings, rows.values()))


if __name__ == "__main__":
    main()
