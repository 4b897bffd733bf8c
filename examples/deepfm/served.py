"""The model's embeddings on the server, with a table for each field."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from paramserver.torch import Embedding, EmbeddingBag, EmbeddingCollection

from .model import NO_ID, SPARSE_RULE, STD, WIDTH, Examples


def create_table(server: Any, name: str) -> Any:
    start = {"type": "normal", "std": STD}
    padding = {"padding_id": NO_ID} if name == "bag" else {}
    return server.sparse_table(name, dim=WIDTH, optimizer=SPARSE_RULE, initializer=start, **padding)


class ServedEmbeddings(nn.Module):
    def __init__(self, open_table: Callable[[str], Any], sample: Examples) -> None:
        super().__init__()
        self.fields = EmbeddingCollection({
            name: (EmbeddingBag if name == "bag" else Embedding)(open_table(name))
            for name in sample.by_field()
        })  # fmt: skip

    def forward(self, batch: Examples) -> Tensor:
        return torch.stack(list(self.fields(batch.by_field()).values()), 1)

    def prefetch(self, batch: Examples) -> None:
        self.fields.prefetch(batch.by_field())
