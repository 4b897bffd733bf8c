"""Gradients for distinct ids, on their way from a push to the rows."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ..arrays import F32, F64, I64, U64
from ..rows.segments import distinct_by_segment
from ..rows.sums import merge_rows


class Gradients(NamedTuple):
    ids: U64
    grads: F32
    tallies: dict[str, F64]  # each of (ids, 1)

    @property
    def nbytes(self) -> int:
        return self.ids.nbytes * (1 + len(self.tallies)) + self.grads.nbytes

    def apart(self, span: slice) -> "Gradients":
        """These of merged gradients, in arrays that keep no other memory alive."""
        ids = self.ids[span].copy()  # They are a view of an array with room for every repeat.
        if len(ids) == len(self.ids):
            return self._replace(ids=ids)
        tallies = {name: values[span].copy() for name, values in self.tallies.items()}
        return Gradients(ids, self.grads[span].copy(), tallies)

    def take(self, which: Any) -> "Gradients":
        tallies = {name: values[which] for name, values in self.tallies.items()}
        return Gradients(self.ids[which], self.grads[which], tallies)


def merge(
    ids: U64, ends: I64, grads: F32, sources: I64, scales: F32 | None, tallies: dict[str, Any]
) -> tuple[Gradients, I64]:
    """Add up the repeated ids of each segment, in order. Gives the segments' new ends too.

    The nth id's gradient is `scales[n] * grads[sources[n]]`.
    """
    unique, groups, ends = distinct_by_segment(ids, ends)
    sums = merge_rows(len(unique), groups, grads, sources, scales)
    totals: dict[str, Any] = {
        name: np.bincount(groups, values.reshape(-1))[:, None] for name, values in tallies.items()
    }
    return Gradients(unique, sums, totals), ends


def concatenate(parts: Sequence[Gradients]) -> Gradients:
    if len(parts) == 1:
        return parts[0]
    ids = np.concatenate([part.ids for part in parts])
    grads = np.concatenate([part.grads for part in parts])
    tallies = {
        name: np.concatenate([part.tallies[name] for part in parts]) for name in parts[0].tallies
    }
    return Gradients(ids, grads, tallies)


def combine_each(segments: Sequence[Sequence[Gradients]]) -> tuple[Gradients, I64]:
    """The sum of each segment's parts, and where each ends."""
    parts = [part for segment in segments for part in segment]
    ends = np.cumsum([sum([len(part.ids) for part in segment]) for segment in segments])
    ids, grads, tallies = whole = concatenate(parts)
    if max(map(len, segments)) == 1:
        return whole, ends
    return merge(ids, ends, grads, np.arange(len(ids)), None, tallies)


def combine(parts: Sequence[Gradients]) -> Gradients:
    return parts[0] if len(parts) == 1 else combine_each([parts])[0]
