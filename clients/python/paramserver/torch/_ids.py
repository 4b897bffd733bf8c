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

_MIXER = 0x9E3779B97F4A7C15
_SLOTS_PER_ID = 4


def ids_of(tensor: Any) -> Ids:
    """Flat. It may share the tensor's memory."""
    if type(tensor) is torch.Tensor and tensor.dtype is torch.int64 and tensor.is_cpu:
        return tensor.numpy().view(np.uint64).reshape(-1)
    if not isinstance(tensor, torch.Tensor):
        raise InvalidInput(
            f"the input must be a tensor of ids, or strings in a list or an array, not "
            f"{type(tensor).__name__}; for numbers, use torch.as_tensor"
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
    given: Sequence[int] = ()  # how many of `all` each table has
    lengths: Sequence[int] = ()  # and of `ids`

    @classmethod
    def of(cls, ids: Ids, given: Sequence[int] = ()) -> "Distinct":
        given = given or [len(ids)]
        positions = np.arange(len(ids))
        chosen = _representatives(ids, positions, given)
        kept = (chosen == positions).nonzero()[0]
        numbers = np.empty(len(ids), np.intp)
        numbers[kept] = positions[: len(kept)]
        places = numbers.take(chosen)
        ends = kept.searchsorted([0, *accumulate(given)]).tolist()
        lengths = [end - start for start, end in pairwise(ends)]
        return cls(ids, ids.take(kept), places, np.bincount(places), given, lengths)

    def order(self) -> Positions:
        """The positions in `all`, sorted by their places. Equal ones keep their order."""
        # numpy has a radix sort, but only for 16 bits at a time.
        shifts = range(0, len(self.ids).bit_length() or 1, 16)
        order: Positions = np.lexsort([(self.places >> n).astype(np.uint16) for n in shifts])
        return order

    def sums(self, values: NDArray[Any]) -> NDArray[Any]:
        """For each distinct id, the sum of the values of its occurrences."""
        return np.bincount(self.places, values, len(self.ids))


def _representatives(ids: Ids, positions: Positions, given: Sequence[int]) -> Positions:
    """For each id, one position at which its table has it: the same for all its repeats.

    Each table has a hash table, in which the last write to a slot wins. The few ids whose slot
    went to another id try again with another hash. That takes half the time of a sort.
    """
    own = np.array(given, np.uint64) * _SLOTS_PER_ID
    sizes, starts = own.repeat(given), (own.cumsum() - own).repeat(given)
    table = np.empty(len(ids) * _SLOTS_PER_ID, np.intp)
    chosen, multiplier = np.empty_like(positions), 1
    left: slice | Positions = slice(None)
    while len(trying := ids[left]):
        multiplier = multiplier * _MIXER % 2**64
        slots = trying * np.uint64(multiplier)
        slots >>= np.uint64(32)
        slots *= sizes[left]
        slots >>= np.uint64(32)
        slots += starts[left]
        table[slots.view(np.int64)] = positions[left]
        chosen[left] = winners = table.take(slots.view(np.int64))
        left = positions[left][ids.take(winners) != trying]
    return chosen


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
