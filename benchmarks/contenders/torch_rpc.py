"""torch.distributed.rpc over TCP, holding a sparse nn.Embedding with torch.optim.Adagrad.

Its ids are row numbers, so it does no hashing. Gradients are sent directly, without
distributed autograd.
"""

import multiprocessing
import os
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.distributed import rpc

from ..workloads import DENSE_SIZE, DIM, IDS_PER_STEP, LEARNING_RATE, ROWS, obey

_held: dict[str, Any] = {}


def _create() -> None:
    _held["table"] = torch.nn.Embedding(ROWS, DIM, sparse=True)
    _held["optimizer"] = torch.optim.Adagrad(_held["table"].parameters(), LEARNING_RATE)
    _held["dense"] = torch.zeros(DENSE_SIZE)


def _pull(ids: Any) -> Any:
    with torch.no_grad():
        return _held["table"](ids)


def _push(ids: Any, grads: Any) -> None:
    sparse = torch.sparse_coo_tensor(ids[None], grads, (ROWS, DIM), check_invariants=False)
    _held["table"].weight.grad = sparse
    _held["optimizer"].step()


def _pull_dense() -> Any:
    return _held["dense"]


def _push_dense(grads: Any) -> None:
    _held["dense"].add_(grads, alpha=-LEARNING_RATE)


def _call(function: Any, *arguments: Any) -> Any:
    return rpc.rpc_sync("server", function, arguments)


class TorchRpc:
    def __init__(self) -> None:
        _call(_create)
        # A slice would send its whole storage, so each size has a tensor of its own.
        self._grads = {name: torch.ones(IDS_PER_STEP[name], DIM) for name in "SL"}
        self._grads["D"] = torch.ones(DENSE_SIZE)

    def prepare(self, workload: str, rows: NDArray[np.int64]) -> Any:
        return torch.from_numpy(rows)

    def step(self, workload: str, prepared: Any) -> None:
        if workload == "D":
            _call(_push_dense, self._grads["D"])
            _call(_pull_dense)
            return
        _call(_pull, prepared)
        if workload != "T":
            _call(_push, prepared, self._grads[workload])

    def verify(self) -> None:
        ids = torch.arange(IDS_PER_STEP["S"])
        before = _call(_pull, ids), _call(_pull_dense)
        self.step("S", ids)
        self.step("D", None)
        if not ((_call(_pull, ids) < before[0]).all() and (_call(_pull_dense) < before[1]).all()):
            raise AssertionError("torch RPC lost a push")


def _join(name: str, rank: int, store: str) -> None:
    torch.set_num_threads(1)
    options = rpc.TensorPipeRpcBackendOptions(
        init_method=store, rpc_timeout=60, _transports=["uv"], _channels=["basic"]
    )
    rpc.init_rpc(name, rank=rank, world_size=2, rpc_backend_options=options)


def _serve(store: str) -> None:
    _join("server", 0, store)
    rpc.shutdown(timeout=3600)


def main() -> None:
    os.environ.update(GLOO_SOCKET_IFNAME="lo", TP_SOCKET_IFNAME="lo")
    with tempfile.TemporaryDirectory() as folder:
        store = Path(folder, "store").as_uri()
        spawn = multiprocessing.get_context("spawn")
        server = spawn.Process(target=_serve, args=[store], daemon=True)
        server.start()
        _join("client", 1, store)
        try:
            obey(TorchRpc())
        finally:
            rpc.shutdown(timeout=30)
            server.join(10)


if __name__ == "__main__":
    main()
