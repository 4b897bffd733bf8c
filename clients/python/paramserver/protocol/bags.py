"""Pooling bags outside the table, with bit-for-bit the same result as the table's."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .arrays import Floats
from .errors import InvalidInput

FIELDS = frozenset({"offsets", "combiner", "weights"})
_LEAST_PER_PASS = 1024  # With fewer numbers to add, a pass costs more than `np.add.at`.


def check_bags(fields: Mapping[str, Any]) -> None:
    """The server checks bags too. This is for those that the client takes apart first."""
    if "offsets" not in fields:
        if "weights" in fields or fields.get("combiner", "sum") != "sum":
            raise InvalidInput("`weights` and `combiner` apply to bags; give `offsets` too")
        return
    offsets, count = fields["offsets"], len(fields["ids"])
    if len(offsets) == 0 or offsets[0] != 0 or offsets[-1] != count or (np.diff(offsets) < 0).any():
        raise InvalidInput(f"offsets must rise from 0 to {count}: n + 1 boundaries for n bags")
    combiners = ["sum"] if "weights" in fields else ["sum", "mean", "sqrtn"]
    if fields.get("combiner", "sum") not in combiners:
        raise InvalidInput(f"the combiner must be one of {combiners} here")
    if "weights" in fields and len(fields["weights"]) != count:
        raise InvalidInput(f"give one of `weights` for each of the {count} ids")


class Bags:
    """The bags of a pull or a push whose fields have been checked."""

    def __init__(self, fields: Mapping[str, Any], padding_id: Any) -> None:
        self.count = len(fields["offsets"]) - 1
        self._starts, self._sizes = fields["offsets"][:-1], np.diff(fields["offsets"])
        self._weights: Floats | None = fields.get("weights")
        self._divisors: Floats | None = None
        self.counted: NDArray[np.bool_] | None = None  # the ids that the divisors count
        if (combiner := fields.get("combiner", "sum")) != "sum":
            ids = fields["ids"]
            if "tables" in fields:  # Each has a `padding_id` of its own.
                kept = not_padding_in_group(ids, fields["lengths"], padding_id)
            else:
                kept = not_padding(ids, padding_id)
            self.counted, counted = kept, self.of_each_id[kept]
            sizes = np.maximum(np.bincount(counted, minlength=self.count), 1)
            self._divisors = (np.sqrt(sizes) if combiner == "sqrtn" else sizes).astype(np.float32)

    @cached_property
    def of_each_id(self) -> NDArray[np.intp]:
        return np.repeat(np.arange(self.count), self._sizes)

    def scales(self) -> Floats | None:
        """Each id's share in its bag's gradient, or None if that is all of it."""
        if self._divisors is None:
            return self._weights
        shares: Floats = np.reciprocal(self._divisors)[self.of_each_id]
        return shares

    def pool(self, rows: Floats) -> Floats:
        """From a row for each id to a row for each bag."""
        with np.errstate(over="ignore", invalid="ignore"):
            terms = rows if self._weights is None else self._weights[:, None] * rows
            sums = _sums_in_order(terms, self._starts, self._sizes)
        if not np.isfinite(sums).all():
            np.nan_to_num(sums, copy=False)
        if self._divisors is not None:
            sums /= self._divisors[:, None]
        return sums


def _sums_in_order(rows: Floats, starts: NDArray[np.int64], sizes: NDArray[np.int64]) -> Floats:
    """Each bag's rows, added one by one. numpy's reductions may add them in another order."""
    dim, order = rows.shape[1], np.argsort(-sizes, kind="stable")
    starts, sizes = starts[order], sizes[order]
    sums = np.zeros((len(order), dim), np.float32)
    # A pass adds the next row of every bag that has one. Those bags come first.
    passes = int(sizes[enough]) if (enough := _LEAST_PER_PASS // dim) < len(sizes) else 0
    for n, count in enumerate(np.searchsorted(-sizes, -np.arange(passes)).tolist()):
        sums[:count] += rows.take(starts[:count] + n, axis=0)
    # What is left of the largest bags. `at` also adds in order, and is quick only on flat arrays.
    left = sizes[sizes > passes] - passes
    bags = np.repeat(np.arange(len(left)), left)
    rest = np.arange(len(bags)) + (starts[: len(left)] + passes + left - left.cumsum())[bags]
    positions = (bags[:, None] * dim + np.arange(dim)).reshape(-1)
    np.add.at(sums.reshape(-1), positions, rows.take(rest, axis=0).reshape(-1))
    return sums.take(np.argsort(order, kind="stable"), axis=0)


def not_padding(ids: NDArray[np.uint64], padding_id: str | None) -> NDArray[np.bool_]:
    return np.ones(len(ids), bool) if padding_id is None else ids != np.uint64(padding_id)


def not_padding_in_group(
    ids: NDArray[np.uint64], lengths: Sequence[int], padding_ids: Sequence[str | None]
) -> NDArray[np.bool_]:
    paddings = np.array([int(each or 0) for each in padding_ids], np.uint64).repeat(lengths)
    has_none = np.repeat([each is None for each in padding_ids], lengths)
    kept: NDArray[np.bool_] = (ids != paddings) | has_none
    return kept
