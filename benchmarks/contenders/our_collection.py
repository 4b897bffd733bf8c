"""Many tables through `EmbeddingCollection`: forward, backward, prefetch and step."""

import argparse
from typing import Any

import numpy as np
import torch

import paramserver as ps
from paramserver.torch import Embedding, EmbeddingBag, EmbeddingCollection

from ..workloads import Contender, Rows, Workload, check_tables, obey, spread_ids
from .ours import open_table


class _Model:
    def __init__(self, communicator: Any, name: str, workload: Workload, first: Rows) -> None:
        self._workload, self._tables, features = workload, [], {}
        for number, (start, size) in enumerate(zip(workload.starts, workload.sizes, strict=False)):
            rows = range(0) if workload.starts_empty else range(start, start + size)
            table = open_table(communicator, f"{name}-{number}", workload.dim, rows)
            is_bag = workload.bag_sizes[number] > 1
            features[str(number)] = EmbeddingBag(table, mode="sum") if is_bag else Embedding(table)
            self._tables.append(table.table)
        self.collection = EmbeddingCollection(features)
        self.grads = torch.ones(workload.ids, workload.tables * workload.dim)
        self._drawn: list[Rows] = []
        self.draw(first)

    def draw(self, rows: Rows) -> None:
        """Make these the next step's `inputs`."""
        self._drawn.append(rows)
        parts = self._workload.by_table(spread_ids(rows).view(np.int64))
        self.inputs = {str(n): torch.from_numpy(ids).squeeze(1) for n, ids in enumerate(parts)}

    def verify(self) -> None:
        def read(number: int, rows: Rows) -> Any:
            return self._tables[number].pull(spread_ids(rows), training=False)

        check_tables(self._workload, self._drawn[:-1], read)


class OurCollection(Contender):
    def __init__(self, communicator: Any) -> None:
        self._communicator = communicator
        self._models: dict[Workload, _Model] = {}

    def prepare(self, workload: Workload, rows: Rows) -> Any:
        if workload not in self._models:
            name = f"model{len(self._models)}"
            self._models[workload] = _Model(self._communicator, name, workload, rows)
        model = self._models[workload]
        inputs = model.inputs
        model.draw(rows)
        return model, inputs, model.inputs

    def step(self, workload: Workload, prepared: Any) -> None:
        model, inputs, following = prepared
        torch.cat(list(model.collection(inputs).values()), 1).backward(model.grads)
        model.collection.prefetch(following)
        model.collection.step()

    def verify(self) -> None:
        for model in self._models.values():
            model.verify()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("mode", choices=["half-async", "sync"])
    mode = parser.parse_args().mode
    torch.set_num_threads(1)
    # The barrier must outlast the other contenders' turns.
    barrier = {"timeout": 3600}
    with ps.local(worker=0) as client, client.communicator(mode, barrier=barrier) as communicator:
        obey(OurCollection(communicator))


if __name__ == "__main__":
    main()
