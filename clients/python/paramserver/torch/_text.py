"""Text keys as a module's input, in place of a tensor of ids."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from .._tables.sparse import SparseTable
from ..protocol.errors import InvalidInput
from ..protocol.text_keys import Keys

Input = Tensor | str | Sequence[Any] | NDArray[Any]


def is_text(given: Any) -> bool:
    """Whether it is meant as keys. They are checked when they are hashed."""
    if isinstance(given, list | tuple):
        return not given or any(map(is_text, given))
    kind = getattr(getattr(given, "dtype", None), "kind", None)
    return isinstance(given, str | bytes) or kind in ("U", "T", "O", "S")


def hashed(text: Any, table: SparseTable[Any]) -> tuple[Tensor, Keys]:
    """The ids in the shape of `text`, and the keys flat."""
    if len(set(list_lengths(text) or ())) > 1:
        raise InvalidInput(
            "the lists of keys differ in length; pad them, or pool them with an EmbeddingBag"
        )
    fields, shape = table._named(None, text)
    return torch.from_numpy(fields["ids"].view(np.int64).reshape(shape)), fields["keys"]


def list_lengths(text: Any) -> list[int] | None:
    """If `text` holds lists of keys, and is not already a matrix, the length of each."""
    if isinstance(text, str | bytes) or getattr(text, "ndim", 1) != 1:
        return None
    if not all(isinstance(row, list | tuple | np.ndarray) for row in text):
        return None
    return [len(row) for row in text]
