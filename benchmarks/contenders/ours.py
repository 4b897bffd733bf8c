"""paramserver as users get it: default settings, the public client, TCP, retry keys on."""

import argparse
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

import paramserver as ps

from ..workloads import (
    DENSE_SIZE,
    LEARNING_RATE,
    Contender,
    Rows,
    Workload,
    adagrad,
    obey,
    spread_ids,
)

_CHUNK, _MOST_VERIFIED = 65_536, 1_000_000


def open_table(server: Any, name: str, dim: int, rows: range) -> Any:
    """A table of a client or a communicator, in which these rows exist, with weights of 0."""
    table = server.sparse_table(
        name,
        dim=dim,
        optimizer={"type": "adagrad", "lr": LEARNING_RATE},
        initializer={"type": "uniform", "low": -1e-9, "high": 1e-9},
    )
    for start in rows[::_CHUNK]:
        ids = spread_ids(np.arange(start, min(start + _CHUNK, rows.stop)))
        handle_of(table).assign(ids, np.zeros((len(ids), dim), np.float32))
    return table


def handle_of(table: Any) -> Any:
    return getattr(table, "table", table)


class _Model:
    """A workload's table, and every row that was pushed to it."""

    def __init__(self, server: Any, workload: Workload) -> None:
        name = "-".join(map(str, workload.model))
        self.table = open_table(server, name, workload.dim, range(workload.rows))
        self.pushed: list[Rows] = []

    def verify(self, is_exact: bool) -> None:
        handle = handle_of(self.table)
        known, weights, squares = (a[: _MOST_VERIFIED // handle.dim] for a in adagrad(self.pushed))
        found = handle.inspect(spread_ids(known.astype(np.int64)))
        rows, state = found["values"], found["state_sum"]
        if is_exact:
            expected = np.broadcast_to(weights[:, None], rows.shape)
            np.testing.assert_allclose(rows, expected, rtol=1e-4)
        elif not (rows < 0).all() or (state < squares[:, None]).any():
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
            return self._dense, [self._grads[workload]], [], []
        if workload.model not in self._models:
            self._models[workload.model] = _Model(self._server, workload)
        model = self._models[workload.model]
        last, self._last[workload] = self._last.get(workload, rows), rows
        model.pushed += [last] * workload.pushes
        before = spread_ids(last)
        return model.table, [before, self._grads[workload]], [spread_ids(rows)], [before]

    def step(self, workload: Workload, prepared: Any) -> None:
        table, push, pull, pulled_before = prepared
        if not workload.pushes:
            table.pull(*pull)
        elif self._way == "batch":
            with self._client.batch() as batch:
                batch.push(table, *push)
                batch.pull(table, *pull)
        elif self._way == "separate":
            table.push(*push)
            table.pull(*pull)
        else:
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


def add_durability(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--data-dir", action="store_true")
    parser.add_argument("--standbys", action="store_true")


@contextmanager
def local(options: argparse.Namespace, servers: int = 1) -> Iterator[ps.Client]:
    # An earlier commit's `local` would pass even `standbys=False` on to the server.
    flags: dict[str, Any] = {"standbys": True} if options.standbys else {}
    with (
        TemporaryDirectory() if options.data_dir else nullcontext() as folder,
        ps.local(servers=servers, data_dir=folder, **flags) as client,
    ):
        yield client
        if options.standbys:  # A pair that had lost its standby would look quick.
            pair: Any = client.info().get("pair")
            assert (pair["in_sync"], pair["term"]) == (True, 1), pair


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("way", choices=["batch", "separate", "async"])
    parser.add_argument("--precision", default="float32")
    add_durability(parser)
    options = parser.parse_args()
    with local(options) as server, ps.Client(server.url, precision=options.precision) as client:
        obey(Ours(client, options.way))


if __name__ == "__main__":
    main()
