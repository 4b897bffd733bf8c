"""The DeepFM example's model in one plain PyTorch process, for comparison."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from examples.deepfm.data import NO_ID, Examples
from examples.deepfm.model import DENSE_RULE, SPARSE_RULE, STD, TABLES, DeepFM


class LocalEmbeddings(nn.Module):
    def __init__(self, rows: int) -> None:
        super().__init__()
        self.tables = nn.ModuleDict(
            {name: nn.Embedding(rows, dim, NO_ID, sparse=True) for name, dim in TABLES.items()}
        )
        for weights in self.parameters():
            nn.init.normal_(weights[NO_ID + 1 :], std=STD)

    def forward(self, inputs: dict[str, Tensor]) -> dict[str, Tensor]:
        found = {name: self.tables[name.removeprefix("bag_")](ids) for name, ids in inputs.items()}
        for name in found.keys() - TABLES.keys():
            sizes = (inputs[name] != NO_ID).sum(1, keepdim=True).clamp(min=1)
            found[name] = found[name].sum(1) / sizes
        return found


class PlainTrainer:
    """Its examples' ids must be row numbers below `rows`."""

    def __init__(self, rows: int, sample: Examples, layers: Sequence[int]) -> None:
        torch.sparse.check_sparse_tensor_invariants.disable()  # the default, which warns if unsaid
        self.model = DeepFM(LocalEmbeddings(rows), sample, layers)
        self._optimizers = [
            torch.optim.Adagrad(self.model.embeddings.parameters(), **_options(SPARSE_RULE)),
            torch.optim.Adam(self.model.deep.parameters(), **_options(DENSE_RULE)),
        ]

    def step(self, batch: Examples) -> None:
        self.model.loss(batch).backward()
        for optimizer in self._optimizers:
            optimizer.step()
            optimizer.zero_grad()


def _options(rule: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in rule.items() if name != "type"}
