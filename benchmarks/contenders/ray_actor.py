"""A Ray actor, with a dict from id to row and numpy arrays.

On one machine Ray moves large arrays through shared memory, not through a socket.
"""

import os
import socket
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from ..workloads import (
    DENSE_SIZE,
    DIM,
    LEARNING_RATE,
    ROWS,
    Contender,
    Rows,
    Workload,
    obey,
    spread_ids,
)


class _Server:
    def __init__(self) -> None:
        self._row_of = dict(zip(spread_ids(np.arange(ROWS)).tolist(), range(ROWS), strict=True))
        self._weights, self._squares = np.zeros((2, ROWS, DIM), np.float32)
        self._dense = np.zeros(DENSE_SIZE, np.float32)

    def pull(self, ids: Any) -> Any:
        return self._dense if ids is None else self._weights[self._rows(ids)]

    def push(self, ids: Any, grads: Any) -> None:
        if ids is None:
            self._dense -= LEARNING_RATE * grads
            return
        rows = self._rows(ids)
        self._squares[rows] = squares = self._squares[rows] + grads * grads
        self._weights[rows] -= LEARNING_RATE * grads / (np.sqrt(squares) + 1e-10)

    def _rows(self, ids: Any) -> Any:
        return np.fromiter(map(self._row_of.__getitem__, ids.tolist()), np.intp, len(ids))


class RayActor(Contender):
    def __init__(self, ray: Any) -> None:
        self._get, self._server = ray.get, ray.remote(_Server).remote()
        self._ones = np.ones(DENSE_SIZE, np.float32)
        self._pushed: dict[Workload, Any] = {}

    def prepare(self, workload: Workload, rows: Rows) -> Any:
        if workload.ids == 0:
            return None, self._ones
        return spread_ids(rows), self._ones[: len(rows) * DIM].reshape(-1, DIM)

    def step(self, workload: Workload, prepared: Any) -> None:
        self._get(self._server.pull.remote(prepared[0]))
        if workload.pushes:
            self._get(self._server.push.remote(*prepared))
            self._pushed[workload] = prepared[0]

    def verify(self) -> None:
        for ids in self._pushed.values():
            if not (self._get(self._server.pull.remote(ids)) < 0).all():
                raise AssertionError("Ray lost a push")


def main() -> None:
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        sys.exit("Ray may look for outside addresses, so run it in a namespace with only loopback")
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as home:
        # These keep it from asking for cloud metadata, and a public DNS server for its address.
        Path(home, "ray_bootstrap_config.yaml").write_text("{}\n")
        off = [
            "RAY_USAGE_STATS_ENABLED",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER",
            "RAY_ENABLE_UV_RUN_RUNTIME_ENV",
        ]
        os.environ.update(dict.fromkeys(off, "0"), HOME=home)
        import ray

        quiet = {"include_dashboard": False, "log_to_driver": False, "logging_level": "error"}
        ray.init(
            "local",
            object_store_memory=1 << 30,
            _node_ip_address="127.0.0.1",
            _temp_dir=home,
            **quiet,
        )
        try:
            obey(RayActor(ray))
        finally:
            ray.shutdown()


if __name__ == "__main__":
    main()
