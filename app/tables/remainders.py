"""Writes that were applied in part before a resize moved data, and are now sent again.

Data lies in *spaces*: the slots that all sparse tables share, or one table's elements. A set of
places in a space is a sorted list of the bounds at which its runs begin and end.
"""

from bisect import bisect_right
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from pydantic.json_schema import SkipJsonSchema

from paramserver.protocol.layout import overlap

from .arrays import I64
from .model import Index, Model

SLOT_SPACE = ""
ALL = [0, 2**53]


def spliced(own: Sequence[int], span: range, theirs: Sequence[int]) -> list[int]:
    """`theirs` within the span, and `own` elsewhere."""
    bounds: list[int] = []
    for place in sorted({*own, *theirs, span.start, span.stop}):
        if bisect_right(theirs if place in span else own, place) % 2 != len(bounds) % 2:
            bounds.append(place)
    return bounds


class Resumable(Model):
    """A write that can leave out what an earlier attempt has done. Only the server sets these."""

    done: SkipJsonSchema[list[Index] | None] = None  # the places that have had it
    counted: SkipJsonSchema[bool | None] = None  # whether the table's own attributes have

    def is_left(self, places: I64) -> NDArray[np.bool_]:
        left: NDArray[np.bool_] = np.searchsorted(self.done or [], places, side="right") % 2 == 0
        return left

    def runs_left(self, span: range) -> list[range]:
        bounds = [0, *(self.done or ()), ALL[1]]
        runs = (overlap(span, range(*run)) for run in zip(bounds[::2], bounds[1::2], strict=False))
        return [run for run in runs if run]
