"""The model and its examples. It knows nothing of the server."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

DIM, STD = 15, 0.01
WIDTH = DIM + 1  # A row has an id's factors, and then its weight in the linear part.
NO_ID = 0  # fills up short bags
SPARSE_RULE = {"type": "adagrad", "lr": 0.1, "initial_accumulator_value": 1e-3}
DENSE_RULE = {"type": "adam", "lr": 1e-3}


class Examples(NamedTuple):
    ids: Tensor  # (examples, fields)
    bags: Tensor  # (examples, longest bag)
    numbers: Tensor  # (examples, numeric fields)
    labels: Tensor

    def take(self, which: Any) -> "Examples":
        return Examples(*(column[which] for column in self))

    def by_field(self) -> dict[str, Tensor]:
        """Each field's ids, by the name of its table."""
        single = {f"field{n}": ids for n, ids in enumerate(self.ids.T.contiguous())}
        return single | ({"bag": self.bags} if self.bags.shape[1] else {})


class DeepFM(nn.Module):
    def __init__(self, embeddings: nn.Module, sample: Examples, layers: Sequence[int]) -> None:
        """`embeddings` turns a batch into its rows: (examples, fields, WIDTH)."""
        super().__init__()
        self.embeddings = embeddings
        self.deep, width = nn.Sequential(), len(sample.by_field()) * DIM + sample.numbers.shape[1]
        for size in layers:
            self.deep.extend([nn.Linear(width, size), nn.ReLU()])
            width = size
        self.deep.append(nn.Linear(width, 1))

    def forward(self, batch: Examples) -> Tensor:
        factors, weights = self.embeddings(batch).split([DIM, 1], 2)
        pairs = (factors.sum(1) ** 2 - (factors**2).sum(1)).sum(1) / 2
        deep = self.deep(torch.cat([factors.flatten(1), batch.numbers], 1))
        logits: Tensor = weights.sum((1, 2)) + pairs + deep[:, 0]
        return logits

    def loss(self, batch: Examples) -> Tensor:
        return nn.functional.binary_cross_entropy_with_logits(self(batch), batch.labels)


def auc(scores: Tensor, labels: Tensor) -> float:
    """The chance that a positive example outscores a negative one."""
    negatives, positives = scores[labels == 0].sort().values, scores[labels == 1]
    below, up_to = (torch.searchsorted(negatives, positives, right=tie) for tie in (False, True))
    return float((below + up_to).sum() / (2 * len(negatives) * len(positives)))
