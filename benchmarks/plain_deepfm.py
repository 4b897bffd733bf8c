"""The DeepFM example's model in one plain PyTorch process, and the batches that it is timed on.

FBGEMM's environment imports this, so it needs only torch and numpy.
"""

import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from examples.deepfm.model import DENSE_RULE, NO_ID, SPARSE_RULE, STD, WIDTH, DeepFM, Examples

from .workloads import WORKLOADS, draw

CRITEO, LAYERS, STEPS = WORKLOADS["M"], [400, 400, 400], 10


def random_batches(seed: int, count: int) -> list[Examples]:
    """Ids are row numbers. The label follows the first, so only a model whose rows train learns."""
    random, batches = np.random.default_rng(seed), []
    for _ in range(count):
        rows = np.hstack(CRITEO.by_table(draw(CRITEO, random)))
        ids = torch.from_numpy(rows - CRITEO.starts[:-1])
        numbers = torch.from_numpy(random.random((CRITEO.ids, 13), np.float32))
        batches.append(Examples(ids, ids[:, :0], numbers, (ids[:, 0] % 2).float()))
    return batches


class Trainer(ABC):
    model: DeepFM

    @abstractmethod
    def step(self, batch: Examples, upcoming: Examples | None = None) -> None: ...

    def drain(self) -> None:
        """Wait until every step has been applied."""
        return None

    def turn(self, seed: int, threads: int) -> float:
        """Examples a second. The first step, which nothing has prefetched for, is not timed."""
        torch.set_num_threads(threads)
        batches = random_batches(seed, STEPS + 2)
        self.step(*batches[:2])
        start = time.perf_counter()
        for batch, upcoming in pairwise(batches[1:]):
            self.step(batch, upcoming)
        self.drain()
        return STEPS * CRITEO.ids / (time.perf_counter() - start)

    def verify(self) -> None:
        with torch.no_grad():
            loss = self.model.loss(random_batches(2**31, 1)[0]).item()
        if not loss < 0.6:
            raise AssertionError(f"the model has not learned: its loss is {loss}")


class LocalEmbeddings(nn.Module):
    def __init__(self, sizes: Sequence[int], sample: Examples) -> None:
        super().__init__()
        self.tables = nn.ModuleList(
            nn.EmbeddingBag(size, WIDTH, sparse=True, padding_idx=NO_ID)
            if name == "bag"
            else nn.Embedding(size, WIDTH, sparse=True)
            for name, size in zip(sample.by_field(), sizes, strict=True)
        )
        for weights in self.parameters():
            nn.init.normal_(weights, std=STD)

    def forward(self, batch: Examples) -> Tensor:
        inputs = zip(self.tables, batch.by_field().values(), strict=True)
        return torch.stack([table(ids) for table, ids in inputs], 1)


class PlainTrainer(Trainer):
    """Each field's ids must be row numbers below its size."""

    def __init__(self, sizes: Sequence[int], sample: Examples, layers: Sequence[int]) -> None:
        torch.sparse.check_sparse_tensor_invariants.disable()  # the default, which warns if unsaid
        self.model = DeepFM(LocalEmbeddings(sizes, sample), sample, layers)
        self._optimizers = [
            torch.optim.Adagrad(self.model.embeddings.parameters(), **_options(SPARSE_RULE)),
            dense_optimizer(self.model),
        ]

    def step(self, batch: Examples, upcoming: Examples | None = None) -> None:
        self.model.loss(batch).backward()
        for optimizer in self._optimizers:
            optimizer.step()
            optimizer.zero_grad()


def dense_optimizer(model: DeepFM) -> torch.optim.Optimizer:
    return torch.optim.Adam(model.deep.parameters(), **_options(DENSE_RULE))


def _options(rule: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in rule.items() if name != "type"}
