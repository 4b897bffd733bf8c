"""Ids grouped into bags, each of which is pulled and pushed as one pooled row."""

from typing import Literal, Self

import numpy as np
from pydantic import Field, model_validator

from ..arrays import F32, I64, Integers, Vector, check_boundaries, check_magnitudes
from ..rows.segments import Mask
from ..rows.sums import sum_rows
from .naming import NamedRows


class Bags(NamedRows):
    """Ids, and how they pool. Without `offsets`, each id stands alone."""

    offsets: Integers | None = Field(None, description="n + 1 boundaries in `ids` for n bags.")
    combiner: Literal["sum", "mean", "sqrtn"] = "sum"
    weights: Vector | None = Field(None, description="One for each id, with the `sum` combiner.")

    @model_validator(mode="after")
    def _bags_fit_ids(self) -> Self:
        if self.offsets is not None:
            check_boundaries("offsets", self.offsets, self.id_count)
        elif self.weights is not None or self.combiner != "sum":
            raise ValueError("`weights` and `combiner` apply to bags; give `offsets` too")
        if self.weights is not None:
            if self.combiner != "sum":
                raise ValueError(f"`weights` go with the combiner sum, not {self.combiner}")
            if len(self.weights) != self.id_count:
                raise ValueError(
                    f"{len(self.weights)} weights for {self.id_count} ids; give one each"
                )
            check_magnitudes("weights", self.weights, self.ids)
        return self

    @property
    def row_count(self) -> int:
        """How many rows a pull returns and a push takes."""
        return self.id_count if self.offsets is None else len(self.offsets) - 1

    def pool(self, rows: F32, kept: Mask | None) -> F32:
        """From a row for each id to a row for each bag. Padding is not `kept`."""
        if self.offsets is None:
            return rows
        bags = self._bag_of_each_id(self.offsets)
        sums = sum_rows(self.row_count, bags, rows, np.arange(len(bags)), self.weights)
        if self.combiner != "sum":
            sums /= self._divisors(bags, kept)[:, None]
        return sums

    def spread(self, kept: Mask | None) -> tuple[I64 | None, F32 | None]:
        """For each id, the row of the gradient that it takes, and the scale. None: its own, 1."""
        if self.offsets is None:
            return None, None
        bags = self._bag_of_each_id(self.offsets)
        if self.combiner == "sum":
            return bags, self.weights
        return bags, np.reciprocal(self._divisors(bags, kept))[bags]

    def _bag_of_each_id(self, offsets: I64) -> I64:
        return np.repeat(np.arange(self.row_count), np.diff(offsets))

    def _divisors(self, bags: I64, kept: Mask | None) -> F32:
        counted = bags if kept is None else bags[kept]
        sizes = np.maximum(np.bincount(counted, minlength=self.row_count), 1)
        return (np.sqrt(sizes) if self.combiner == "sqrtn" else sizes).astype(np.float32)
