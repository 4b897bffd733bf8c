"""The model. `DeepFM` itself knows nothing of the server."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from paramserver.torch import Embedding, EmbeddingBag, EmbeddingCollection

from .data import NO_ID, Examples

DIM, STD = 16, 0.01
TABLES = {"factors": DIM, "weights": 1}
SPARSE_RULE = {"type": "adagrad", "lr": 0.1, "initial_accumulator_value": 1e-3}
DENSE_RULE = {"type": "adam", "lr": 1e-3}


def open_tables(server: Any) -> list[Any]:
    start = {"type": "normal", "std": STD}
    config = {"optimizer": SPARSE_RULE, "initializer": start, "padding_id": NO_ID}
    return [server.sparse_table(name, dim=dim, **config) for name, dim in TABLES.items()]


def served_embeddings(factors: Any, weights: Any) -> EmbeddingCollection:
    return EmbeddingCollection({
        "factors": Embedding(factors), "bag_factors": EmbeddingBag(factors),
        "weights": Embedding(weights), "bag_weights": EmbeddingBag(weights),
    })  # fmt: skip


def features(batch: Examples) -> dict[str, Tensor]:
    bags = {"bag_factors": batch.bags, "bag_weights": batch.bags} if batch.bags.shape[1] else {}
    return {"factors": batch.ids, "weights": batch.ids, **bags}


class DeepFM(nn.Module):
    def __init__(self, embeddings: nn.Module, sample: Examples, layers: Sequence[int]) -> None:
        super().__init__()
        self.embeddings = embeddings
        fields = sample.ids.shape[1] + bool(sample.bags.shape[1])
        self.deep, width = nn.Sequential(), fields * DIM + sample.numbers.shape[1]
        for size in layers:
            self.deep.extend([nn.Linear(width, size), nn.ReLU()])
            width = size
        self.deep.append(nn.Linear(width, 1))

    def forward(self, batch: Examples) -> Tensor:
        found = self.embeddings(features(batch))
        factors, weights = found["factors"], found["weights"]
        if "bag_factors" in found:
            factors = torch.cat([factors, found["bag_factors"][:, None]], 1)
            weights = torch.cat([weights, found["bag_weights"][:, None]], 1)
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
