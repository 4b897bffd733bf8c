"""paramserver as users get it: default settings, the public client, TCP, retry keys on."""

import argparse
from tempfile import TemporaryDirectory
from typing import Any

import httpx
import numpy as np
from numpy.typing import NDArray

import paramserver as ps

from ..workloads import DENSE_SIZE, DIM, IDS_PER_STEP, LEARNING_RATE, ROWS, obey, spread_ids


class Ours:
    def __init__(self, client: ps.Client, batched: bool) -> None:
        self._client, self._batched = client, batched
        self._sparse = client.sparse_table(
            "sparse", dim=DIM, optimizer={"type": "adagrad", "lr": LEARNING_RATE}
        )
        self._dense = client.dense_table(
            "dense", size=DENSE_SIZE, optimizer={"type": "sgd", "lr": LEARNING_RATE}
        )
        for rows in np.array_split(np.arange(ROWS), 16):
            self._sparse.assign(spread_ids(rows), np.zeros((len(rows), DIM), np.float32))
        self._grads = np.ones((IDS_PER_STEP["L"], DIM), np.float32)
        self._dense_grads = np.ones(DENSE_SIZE, np.float32)
        self._pushes, self._dense_pushes = np.zeros(ROWS, np.int64), 0
        self._previous = {"S": np.arange(0), "L": np.arange(0)}

    def prepare(self, workload: str, rows: NDArray[np.int64]) -> Any:
        if workload not in self._previous:
            self._dense_pushes += workload == "D"
            return spread_ids(rows)
        # As in training: push for the ids pulled in the step before, and pull the next ones.
        pushed, self._previous[workload] = self._previous[workload], rows
        self._pushes[pushed] += 1
        return spread_ids(pushed), self._grads[: len(pushed)], spread_ids(rows)

    def step(self, workload: str, prepared: Any) -> None:
        if workload == "T":
            self._sparse.pull(prepared)
            return
        table: Any = self._dense if workload == "D" else self._sparse
        push, pull = ([self._dense_grads], []) if workload == "D" else (prepared[:2], prepared[2:])
        if self._batched:
            with self._client.batch() as batch:
                batch.push(table, *push)
                pulled = batch.pull(table, *pull)
            pulled.result()
        else:
            table.push(*push)
            table.pull(*pull)

    def verify(self) -> None:
        # With gradients of 1, Adagrad's nth step is lr / √n.
        moved = np.cumsum([0, *(LEARNING_RATE / np.sqrt(np.arange(1, self._pushes.max() + 1)))])
        rows = self._sparse.pull(spread_ids(np.arange(ROWS)))
        np.testing.assert_allclose(rows.T, np.tile(-moved[self._pushes], (DIM, 1)), rtol=1e-4)
        expected = -LEARNING_RATE * self._dense_pushes
        np.testing.assert_allclose(self._dense.pull(), expected, rtol=1e-4)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--separate", action="store_true", help="two requests a step")
    parser.add_argument("--stock-transport", action="store_true")
    parser.add_argument("--data-dir", action="store_true")
    options = parser.parse_args()
    transport = httpx.HTTPTransport() if options.stock_transport else None
    with (
        TemporaryDirectory() as folder,
        ps.local(data_dir=folder if options.data_dir else None) as owner,
        ps.Client(owner.url, transport=transport) as client,
    ):
        obey(Ours(client, batched=not options.separate))


if __name__ == "__main__":
    main()
