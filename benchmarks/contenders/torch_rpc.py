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
from torch.distributed import rpc

from ..workloads import DENSE_SIZE, LEARNING_RATE, Contender, Rows, Workload, obey

Model = tuple[int, int, int, bool]
_held: dict[object, Any] = {"dense": torch.zeros(DENSE_SIZE)}


def _create(model: Model) -> None:
    dim, rows, *_ = model
    if model not in _held:
        table = torch.nn.Embedding(rows, dim, sparse=True)
        _held[model] = table, torch.optim.Adagrad(table.parameters(), LEARNING_RATE)


def _pull(model: Model | None, ids: Any) -> Any:
    with torch.no_grad():
        return _held["dense"] if model is None else _held[model][0](ids)


def _push(model: Model | None, ids: Any, grads: Any) -> None:
    if model is None:
        _held["dense"].add_(grads, alpha=-LEARNING_RATE)
        return
    table, optimizer = _held[model]
    shape = table.weight.shape
    table.weight.grad = torch.sparse_coo_tensor(ids[None], grads, shape, check_invariants=False)
    optimizer.step()


def _call(function: Any, *arguments: Any) -> Any:
    return rpc.rpc_sync("server", function, arguments)


class TorchRpc(Contender):
    def __init__(self) -> None:
        self._grads: dict[Workload, Any] = {}

    def prepare(self, workload: Workload, rows: Rows) -> Any:
        if workload not in self._grads:
            _call(_create, workload.model)
            shape = (workload.ids, workload.dim) if workload.ids else (DENSE_SIZE,)
            self._grads[workload] = torch.ones(shape)
        return workload.model if workload.ids else None, torch.from_numpy(rows)

    def step(self, workload: Workload, prepared: Any) -> None:
        if workload.pushes:
            _call(_push, *prepared, self._grads[workload])
        _call(_pull, *prepared)

    def verify(self) -> None:
        for workload in (workload for workload in self._grads if workload.pushes):
            prepared = self.prepare(workload, np.arange(workload.ids))
            before = _call(_pull, *prepared)
            self.step(workload, prepared)
            if not (_call(_pull, *prepared) < before).all():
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
