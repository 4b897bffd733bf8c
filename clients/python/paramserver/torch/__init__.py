"""PyTorch modules whose weights are on the server. It needs the `torch` extra."""

from ._collection import EmbeddingCollection
from ._embeddings import Embedding, EmbeddingBag
from ._optimizer import Optimizer

__all__ = ["Embedding", "EmbeddingBag", "EmbeddingCollection", "Optimizer"]
