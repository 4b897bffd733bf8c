"""Gradients for distinct ids, on their way from a push to the rows."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from paramserver.protocol.text_keys import Keys, with_nulls

from ..arrays import F32, F64, I64, U64
from ..rows.segments import distinct_by_segment
from ..rows.sums import merge_rows


def held_key_bytes(keys: Keys | None) -> int:
    """With the start and size of each, which `Keys` remembers."""
    return 0 if keys is None else keys.nbytes + 16 * len(keys)


class Gradients(NamedTuple):
    ids: U64
    grads: F32
    tallies: dict[str, F64]  # each of (ids, 1)
    keys: Keys | None = None  # of the ids, for a table that keeps them

    @property
    def nbytes(self) -> int:
        arrays = self.ids.nbytes * (1 + len(self.tallies)) + self.grads.nbytes
        return arrays + held_key_bytes(self.keys)

    def apart(self, span: slice | I64) -> "Gradients":
        """These of merged gradients, in arrays that keep no other memory alive."""
        ids = self.ids[span].copy()  # They are a view of an array with room for every repeat.
        keys = None if self.keys is None else self.keys[span].packed()
        if len(ids) == len(self.ids):
            return self._replace(ids=ids, keys=keys)
        tallies = {name: values[span].copy() for name, values in self.tallies.items()}
        return Gradients(ids, self.grads[span].copy(), tallies, keys)

    def take(self, which: Any) -> "Gradients":
        tallies = {name: values[which] for name, values in self.tallies.items()}
        keys = None if self.keys is None else self.keys[which]
        return Gradients(self.ids[which], self.grads[which], tallies, keys)


def merge(
    ids: U64,
    ends: I64,
    grads: F32,
    sources: I64,
    scales: F32 | None,
    tallies: dict[str, Any],
    keys: Keys | None,
) -> tuple[Gradients, I64]:
    """Add up the repeated ids of each segment, in order. Gives the segments' new ends too.

    The nth id's gradient is `scales[n] * grads[sources[n]]`.
    """
    unique, groups, ends = distinct_by_segment(ids, ends)
    sums = merge_rows(len(unique), groups, grads, sources, scales)
    totals: dict[str, Any] = {
        name: np.bincount(groups, values.reshape(-1))[:, None] for name, values in tallies.items()
    }
    keys = None if keys is None else keys.of_groups(groups, len(unique))
    return Gradients(unique, sums, totals, keys), ends


def concatenate(parts: Sequence[Gradients]) -> Gradients:
    if len(parts) == 1:
        return parts[0]
    ids = np.concatenate([part.ids for part in parts])
    grads = np.concatenate([part.grads for part in parts])
    tallies = {
        name: np.concatenate([part.tallies[name] for part in parts]) for name in parts[0].tallies
    }
    keys = with_nulls([(part.keys, len(part.ids)) for part in parts])
    return Gradients(ids, grads, tallies, keys)


def combine_each(segments: Sequence[Sequence[Gradients]]) -> tuple[Gradients, I64]:
    """The sum of each segment's parts, and where each ends."""
    parts = [part for segment in segments for part in segment]
    ends = np.cumsum([sum([len(part.ids) for part in segment]) for segment in segments])
    ids, grads, tallies, keys = whole = concatenate(parts)
    if max(map(len, segments)) == 1:
        return whole, ends
    return merge(ids, ends, grads, np.arange(len(ids)), None, tallies, keys)


def combine(parts: Sequence[Gradients]) -> Gradients:
    return parts[0] if len(parts) == 1 else combine_each([parts])[0]
