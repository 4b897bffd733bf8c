"""paramserver as users get it: default settings, the public client, TCP, retry keys on."""

import argparse
from contextlib import ExitStack
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

import paramserver as ps

from ..workloads import DENSE_SIZE, LEARNING_RATE, Contender, Rows, Workload, obey, spread_ids

_CHUNK, _MOST_VERIFIED = 65_536, 1_000_000


class _Model:
    """A workload's tables, and every row that was pushed to them."""

    def __init__(self, server: Any, workload: Workload) -> None:
        config = {
            "dim": workload.dim,
            "optimizer": {"type": "adagrad", "lr": LEARNING_RATE},
            "initializer": {"type": "uniform", "low": -1e-9, "high": 1e-9},
        }
        name = "-".join(map(str, workload.model))
        self.tables = [server.sparse_table(f"{name}-{n}", **config) for n in range(workload.tables)]
        self.handles = [getattr(table, "table", table) for table in self.tables]
        zeros = np.zeros((_CHUNK, workload.dim), np.float32)
        for start in range(0, workload.rows, _CHUNK):
            ids = spread_ids(np.arange(start, min(start + _CHUNK, workload.rows)))
            for handle in self.handles:
                handle.assign(ids, zeros[: len(ids)])
        self.pushed: list[Rows] = []

    def verify(self, is_exact: bool) -> None:
        """Against Adagrad worked out here, for gradients of 1."""
        known = np.unique(np.concatenate([np.arange(0), *self.pushed]))
        squares, weights = np.zeros((2, len(known)))
        for rows in self.pushed:
            places, sums = np.unique(np.searchsorted(known, rows), return_counts=True)
            squares[places] += sums**2
            weights[places] -= LEARNING_RATE * sums / np.sqrt(squares[places])
        for handle in self.handles:
            found = handle.inspect(spread_ids(known[: _MOST_VERIFIED // handle.dim]))
            rows, state = found["values"], found["state_sum"]
            expected = weights[: _MOST_VERIFIED // handle.dim, None]
            if is_exact:
                np.testing.assert_allclose(rows, np.broadcast_to(expected, rows.shape), rtol=1e-4)
            elif not (rows < 0).all() or (state < squares[: len(expected), None]).any():
                raise AssertionError("pushes were lost")  # Merging them only adds to the squares.


class Ours(Contender):
    def __init__(self, client: ps.Client, way: str) -> None:
        self._client, self._way = client, way
        self.is_pipelined = way == "async"
        self._server: Any = client.communicator("async") if self.is_pipelined else client
        rule = {"type": "sgd", "lr": LEARNING_RATE}
        self._dense = self._server.dense_table("dense", size=DENSE_SIZE, optimizer=rule)
        self._dense_pushes = 0
        self._models: dict[object, _Model] = {}
        self._grads: dict[Workload, Any] = {}
        self._last: dict[Workload, Rows] = {}

    def prepare(self, workload: Workload, rows: Rows) -> Any:
        """As in training, a step pushes for the ids pulled the step before, and pulls the next."""
        if workload not in self._grads:
            shape = (workload.ids, workload.dim) if workload.ids else DENSE_SIZE
            self._grads[workload] = np.ones(shape, np.float32)
        if workload.ids == 0:
            self._dense_pushes += 1
            return [self._dense], [self._grads[workload]], [], []
        if workload.model not in self._models:
            self._models[workload.model] = _Model(self._server, workload)
        model = self._models[workload.model]
        last, self._last[workload] = self._last.get(workload, rows), rows
        model.pushed += [last] * workload.pushes
        before = spread_ids(last)
        return model.tables, [before, self._grads[workload]], [spread_ids(rows)], [before]

    def step(self, workload: Workload, prepared: Any) -> None:
        tables, push, pull, pulled_before = prepared
        if not workload.pushes:
            tables[0].pull(*pull)
        elif self._way == "batch":
            with self._client.batch() as batch:
                for table in tables:
                    batch.push(table, *push)
                    batch.pull(table, *pull)
        elif self._way == "separate":
            for table in tables:
                table.push(*push)
                table.pull(*pull)
        else:
            for table in tables:
                table.pull(*pulled_before)
                table.prefetch(*pull)
                table.push(*push)
            self._server.step()

    def drain(self) -> None:
        if self.is_pipelined:
            self._server.flush()

    def verify(self) -> None:
        for model in self._models.values():
            model.verify(is_exact=not self.is_pipelined)
        with ps.Client(self._client.url) as exact:
            weights = exact.table("dense").pull()
        np.testing.assert_allclose(weights, -LEARNING_RATE * self._dense_pushes, rtol=1e-4)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("way", choices=["batch", "separate", "async"])
    parser.add_argument("--data-dir", action="store_true")
    parser.add_argument("--precision", default="float32")
    options = parser.parse_args()
    with ExitStack() as stack:
        folder = stack.enter_context(TemporaryDirectory()) if options.data_dir else None
        url = stack.enter_context(ps.local(data_dir=folder)).url
        obey(Ours(stack.enter_context(ps.Client(url, precision=options.precision)), options.way))


if __name__ == "__main__":
    main()
