"""PyTorch modules whose weights are on the server. It needs the `torch` extra."""

from . import _torch_optimizers
from ._collection import EmbeddingCollection
from ._embeddings import Embedding, EmbeddingBag
from ._layout import load_dense
from ._optimizer import Optimizer

__all__ = ["Embedding", "EmbeddingBag", "EmbeddingCollection", "Optimizer", "load_dense"]

_torch_optimizers.watch()
