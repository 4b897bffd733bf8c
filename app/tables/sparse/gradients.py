"""Gradients for distinct ids, on their way from a push to the rows."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ..arrays import F32, F64, I64, U64
from ..rows.hashing import distinct
from ..rows.sums import sum_rows


class Gradients(NamedTuple):
    ids: U64
    grads: F32
    tallies: dict[str, F64]  # each of (ids, 1)

    @property
    def nbytes(self) -> int:
        return self.ids.nbytes * (1 + len(self.tallies)) + self.grads.nbytes

    def take(self, which: Any) -> "Gradients":
        tallies = {name: values[which] for name, values in self.tallies.items()}
        return Gradients(self.ids[which], self.grads[which], tallies)


def merge(
    ids: U64, grads: F32, sources: I64, scales: F32 | None, tallies: dict[str, Any]
) -> Gradients:
    """Add up repeated ids, in order. The nth id's gradient is `scales[n] * grads[sources[n]]`."""
    unique, groups = distinct(ids)
    if len(unique) == len(ids) and scales is None:
        sums = grads.take(sources, axis=0)
    else:
        sums = sum_rows(len(unique), groups, grads, sources, scales)
    totals: dict[str, Any] = {
        name: np.bincount(groups, values.reshape(-1))[:, None] for name, values in tallies.items()
    }
    return Gradients(unique, sums, totals)


def combine(parts: Sequence[Gradients]) -> Gradients:
    if len(parts) == 1:
        return parts[0]
    ids = np.concatenate([part.ids for part in parts])
    grads = np.concatenate([part.grads for part in parts])
    tallies = {
        name: np.concatenate([part.tallies[name] for part in parts]) for name in parts[0].tallies
    }
    return merge(ids, grads, np.arange(len(ids)), None, tallies)
