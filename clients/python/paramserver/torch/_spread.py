"""From distinct rows to the outputs of many features, and back, as one node of autograd."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from ..protocol.text_keys import Keys
from ._ids import Distinct, Positions, Tallies
from ._rows import Rows


class Output(NamedTuple):
    """How a feature's ids make its output."""

    shape: tuple[int, ...]  # without the dim
    rows: int
    bag_sizes: Positions | None = None  # None if each id gives a row
    is_mean: bool = False


class Spread:
    def __init__(
        self, distinct: Distinct, outputs: Sequence[Output], kept: NDArray[np.bool_] | None
    ) -> None:
        """`kept` says which distinct ids are not padding."""
        self._distinct, self._kept = distinct, kept
        self._counts = [each.rows for each in outputs]
        self._sizes: Positions | None = None  # for each row of the outputs
        self._divisors: NDArray[np.float32] | None = None
        if any(each.bag_sizes is not None for each in outputs):
            own = [
                np.ones(o.rows, np.intp) if o.bag_sizes is None else o.bag_sizes for o in outputs
            ]
            self._sizes = sizes = np.concatenate(own)
            if any(is_mean := [each.is_mean for each in outputs]):
                if kept is not None:
                    sizes = np.diff(_offsets(kept[distinct.places])[_offsets(sizes)])
                divisors = np.where(np.repeat(is_mean, self._counts), np.maximum(sizes, 1), 1)
                self._divisors = divisors.astype(np.float32)[:, None]

    def forward(self, rows: Tensor) -> Sequence[Tensor]:
        if self._sizes is None:
            together = rows.index_select(0, _on(rows, self._distinct.places))
        else:
            together = self._divided(_sums(rows, self._distinct.places, self._sizes))
        # Not views, so that each may be changed in place, as the output of nn.Embedding may.
        return torch.unsafe_split_with_sizes(together, self._counts)

    def backward(self, grads: Sequence[Tensor | None]) -> Tensor:
        like = next(each for each in grads if each is not None)
        parts = [
            like.new_zeros(count, like.shape[1]) if each is None else each
            for each, count in zip(grads, self._counts, strict=True)
        ]
        sources = self._distinct.order()
        if self._sizes is not None:
            sources = np.arange(len(self._sizes)).repeat(self._sizes)[sources]
        sums = _sums(self._divided(torch.cat(parts)), sources, self._distinct.counts)
        if self._kept is not None:
            sums[_on(sums, np.flatnonzero(~self._kept))] = 0
        return sums

    def _divided(self, rows: Tensor) -> Tensor:
        return rows if self._divisors is None else rows.div_(_on(rows, self._divisors))


def _sums(rows: Tensor, sources: Positions, sizes: Positions) -> Tensor:
    """The sum of each run of `rows[sources]`. torch's backward kernels would sort them again."""
    indexes, offsets = _on(rows, sources), _on(rows, _offsets(sizes))
    return nn.functional.embedding_bag(indexes, rows, offsets, mode="sum", include_last_offset=True)


def _offsets(sizes: NDArray[Any]) -> Positions:
    offsets = np.zeros(len(sizes) + 1, np.intp)
    sizes.cumsum(out=offsets[1:])
    return offsets


def _on(tensor: Tensor, array: NDArray[Any]) -> Tensor:
    return torch.from_numpy(array).to(tensor.device)


class Tracked(NamedTuple):
    """A look-up whose gradient is wanted."""

    pulled: Tensor
    distinct: Distinct
    keys: Keys | None  # of the distinct ids
    tallies: Tallies
    tables: Sequence[tuple[Rows, int]]  # each with its number of features
    spread: Spread | None  # Without one there is one table, and the output is its rows.


class Gather(torch.autograd.Function):
    """Makes the outputs depend on the modules' placeholders, and gathers each table's gradient."""

    @staticmethod
    def forward(ctx: Any, look_up: Tracked, *placeholders: Tensor) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)  # A table whose outputs go unused must not step.
        pulled, ctx.distinct, ctx.keys, ctx.tallies, ctx.tables, ctx.spread = look_up
        ctx.placeholders = placeholders
        return (pulled,) if ctx.spread is None else tuple(ctx.spread.forward(pulled))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        try:
            is_wanted = torch._C._will_engine_execute_node
            trained = [
                placeholder if is_wanted(node) and placeholder.requires_grad else None
                for (node, _), placeholder in zip(ctx.next_functions, ctx.placeholders, strict=True)
            ]
        except RuntimeError:  # This is autograd.grad(), which accumulates nothing.
            return None, *map(torch.zeros_like, ctx.placeholders)
        if any(each is not None for each in grads):
            with torch.no_grad():
                _gather(ctx, grads, trained)
        return (None,) * (1 + len(ctx.placeholders))


def _gather(ctx: Any, grads: Sequence[Any], trained: Sequence[Tensor | None]) -> None:
    distinct, spread = ctx.distinct, ctx.spread
    sums = grads[0].detach() if spread is None else spread.backward(grads)
    each = zip(
        ctx.tables,
        distinct.lengths,
        torch.unsafe_split_with_sizes(sums, distinct.lengths),
        strict=True,
    )
    first = start = 0
    for (rows, features), length, values in each:
        own, span = slice(first, first := first + features), slice(start, start := start + length)
        placeholders = [each for each in trained[own] if each is not None]
        if placeholders and (spread is None or any(each is not None for each in grads[own])):
            tallies = {name: counted[span] for name, counted in ctx.tallies.items()}
            keys = ctx.keys[span] if ctx.keys and ctx.keys.present[span].any() else None
            rows.gather(distinct.ids[span], keys, values, tallies, placeholders)
