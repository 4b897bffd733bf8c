"""The ids of a look-up, and what is counted for each."""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from ..protocol.arrays import Ids
from ..protocol.errors import InvalidInput

Tallies = dict[str, NDArray[Any]]  # by a push's field: `counts`, `shows`, `clicks`
Positions = NDArray[np.intp]

_MIXER = np.uint64(0x9E3779B97F4A7C15)
_NONE = np.empty(0, np.intp)


def ids_of(tensor: torch.Tensor) -> Ids:
    """Flat. It may share the tensor's memory."""
    if type(tensor) is torch.Tensor and tensor.dtype is torch.int64 and tensor.is_cpu:
        return tensor.numpy().view(np.uint64).reshape(-1)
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
    """The ids of one or more tables, end to end, with each table's repeats taken out."""

    all: Ids
    ids: Ids
    places: Positions  # of each of `all` in `ids`
    counts: Positions  # of each of `ids` in `all`
    # The defaults are for old pickles.
    order: Positions = _NONE  # the positions in `all`, sorted by their places
    given: Sequence[int] = ()  # how many of `all` each table has
    lengths: Sequence[int] = ()  # and of `ids`

    @classmethod
    def of(cls, ids: Ids, given: Sequence[int] = ()) -> "Distinct":
        given = given or [len(ids)]
        order, is_first = _sorted(ids, given)
        starts = is_first.nonzero()[0]  # It ends with len(ids).
        counts = starts[1:] - starts[:-1]
        places = np.empty(len(ids), np.intp)
        places[order] = is_first[:-1].cumsum() - 1
        ends = starts.searchsorted([0, *accumulate(given)]).tolist()
        lengths = [end - start for start, end in pairwise(ends)]
        return cls(ids, ids[order[starts[:-1]]], places, counts, order, given, lengths)

    def sums(self, values: NDArray[Any]) -> NDArray[Any]:
        """For each distinct id, the sum of the values of its occurrences."""
        return np.bincount(self.places, values, len(self.ids))


def _sorted(ids: Ids, given: Sequence[int]) -> tuple[Positions, NDArray[np.bool_]]:
    """An order that puts each table's repeats together, and where in it a new id starts.

    numpy sorts numbers several times as fast as it finds their order. So each id becomes one
    number: its table, a hash of the id, and its position.
    """
    low, high = np.uint64(len(ids).bit_length()), np.uint64(len(given).bit_length())
    tables = np.arange(len(given), dtype=np.uint64)
    keys = ids * _MIXER
    keys >>= high + low
    keys <<= low
    keys |= (tables << (np.uint64(64) - high)).repeat(given)
    keys |= np.arange(len(ids), dtype=np.uint64)
    keys.sort()
    order = (keys & np.uint64((1 << int(low)) - 1)).view(np.int64)
    keys >>= low
    is_first, in_order = np.ones(len(ids) + 1, bool), ids[order]
    np.not_equal(keys[1:], keys[:-1], out=is_first[1:-1])
    if ((in_order[1:] != in_order[:-1]) > is_first[1:-1]).any():  # Two ids have one hash.
        order = np.lexsort((ids, owners := tables.repeat(given)))
        in_order = ids[order]
        is_first[1:-1] = (in_order[1:] != in_order[:-1]) | (owners[1:] != owners[:-1])
    return order, is_first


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
