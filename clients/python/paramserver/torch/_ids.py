"""The ids of a look-up, and what is counted for each."""

from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from ..protocol.arrays import Ids
from ..protocol.errors import InvalidInput

Tallies = dict[str, NDArray[Any]]  # by a push's field: `counts`, `shows`, `clicks`


def ids_of(tensor: torch.Tensor) -> Ids:
    if not isinstance(tensor, torch.Tensor):
        raise InvalidInput(
            f"ids must be a tensor, not {type(tensor).__name__}; use torch.as_tensor"
        )
    if tensor.is_floating_point() or tensor.is_complex() or tensor.dtype == torch.bool:
        raise InvalidInput(
            f"ids must be integers, not {tensor.dtype}, which loses digits; keep them as "
            "torch.int64 from the start, and use hash_ids for text"
        )
    ids: Ids = tensor.cpu().numpy().astype(np.uint64).reshape(-1)
    return ids


class Distinct(NamedTuple):
    all: Ids
    ids: Ids  # sorted
    places: NDArray[np.intp]  # of each of `all` in `ids`
    counts: NDArray[np.intp]

    @classmethod
    def of(cls, ids: Ids) -> "Distinct":
        return cls(ids, *np.unique(ids, return_inverse=True, return_counts=True))

    def sums(self, values: NDArray[Any]) -> NDArray[Any]:
        """For each distinct id, the sum of the values of its occurrences."""
        return np.bincount(self.places, values, len(self.ids))


def per_id(name: str, given: Any, input: torch.Tensor, bag_sizes: Any = None) -> NDArray[Any]:
    """`shows` or `clicks` for each id, from one for each id, bag or example, or one for all."""
    values = torch.as_tensor(given).detach().cpu().double().numpy()
    if not (np.isfinite(values) & (values >= 0)).all():
        raise InvalidInput(f"{name} must be finite counts from 0 up")
    shape, flat = tuple(input.shape), values.reshape(-1)
    if bag_sizes is not None and values.ndim and len(values) == len(flat) == len(bag_sizes):
        return np.repeat(flat, bag_sizes)
    while values.ndim > len(shape) and values.shape[-1] == 1:
        values = values[..., 0]
    try:
        leading = values.reshape(values.shape + (1,) * (len(shape) - values.ndim))
        return np.broadcast_to(leading, shape).reshape(-1)
    except ValueError:
        raise InvalidInput(
            f"{name} has the shape {values.shape}, and the ids {shape}; "
            "give one for each example, or one for each id"
        ) from None
