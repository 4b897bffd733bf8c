"""Many tables in the trainer's own process: FBGEMM's fused CPU kernel, or torch's own modules.

There is no network, and ids are row numbers, so nothing is hashed.
"""

import argparse
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from fbgemm_gpu import (  # type: ignore[import-not-found]
    split_table_batched_embeddings_ops_training as tbe,
)
from torch import Tensor, nn

from ..workloads import LEARNING_RATE, Contender, Rows, Workload, check_tables, obey


class _Fused:
    def __init__(self, workload: Workload) -> None:
        place = tbe.EmbeddingLocation.HOST, tbe.ComputeDevice.CPU
        self._module = tbe.SplitTableBatchedEmbeddingBagsCodegen(
            [(int(size), workload.dim, *place) for size in workload.sizes],
            optimizer=tbe.OptimType.EXACT_ADAGRAD,
            learning_rate=LEARNING_RATE,
        )
        self.weights: list[Tensor] = self._module.split_embedding_weights()
        lengths = np.repeat(workload.bag_sizes, workload.ids)
        self._offsets = torch.from_numpy(np.cumsum([0, *lengths]))

    def inputs(self, rows: list[Tensor]) -> Any:
        return torch.cat([own.reshape(-1) for own in rows])

    def step(self, inputs: Any, grads: Tensor) -> None:
        self._module(inputs, self._offsets).backward(grads)


class _Plain:
    def __init__(self, workload: Workload) -> None:
        self._modules = [
            nn.EmbeddingBag(int(size), workload.dim, mode="sum", sparse=True)
            if bag_size > 1
            else nn.Embedding(int(size), workload.dim, sparse=True)
            for size, bag_size in zip(workload.sizes, workload.bag_sizes, strict=True)
        ]
        self.weights: list[Tensor] = [module.weight for module in self._modules]
        self._optimizer = torch.optim.Adagrad(self.weights, LEARNING_RATE)

    def inputs(self, rows: list[Tensor]) -> Any:
        return [own.squeeze(1) for own in rows]

    def step(self, inputs: Any, grads: Tensor) -> None:
        outputs = [module(own) for module, own in zip(self._modules, inputs, strict=True)]
        torch.cat(outputs, 1).backward(grads)
        self._optimizer.step()
        self._optimizer.zero_grad()


class InProcess(Contender):
    def __init__(self, make: Callable[[Workload], _Fused | _Plain]) -> None:
        self._make = make
        self._models: dict[Workload, _Fused | _Plain] = {}
        self._pushed: dict[Workload, list[Rows]] = {}
        self._grads: dict[Workload, Tensor] = {}

    def prepare(self, workload: Workload, rows: Rows) -> Any:
        if workload not in self._models:
            self._models[workload], self._pushed[workload] = self._make(workload), []
            self._grads[workload] = torch.ones(workload.ids, workload.tables * workload.dim)
            for weights in self._models[workload].weights:
                weights.detach().zero_()
        self._pushed[workload].append(rows)
        parts = zip(workload.by_table(rows), workload.starts, strict=False)
        return self._models[workload].inputs([torch.from_numpy(a - start) for a, start in parts])

    def step(self, workload: Workload, prepared: Any) -> None:
        self._models[workload].step(prepared, self._grads[workload])

    def verify(self) -> None:
        for workload in self._models:
            self._verify(workload)

    def _verify(self, workload: Workload) -> None:
        def read(number: int, rows: Rows) -> Any:
            weights = self._models[workload].weights[number].detach().numpy()
            return weights[rows - workload.starts[number]]

        check_tables(workload, self._pushed[workload], read)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--plain", action="store_true")
    is_plain = parser.parse_args().plain
    torch.set_num_threads(1)
    obey(InProcess(_Plain if is_plain else _Fused))


if __name__ == "__main__":
    main()
