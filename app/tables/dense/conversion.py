"""A dense table's contents, as parts that a table with another config can load."""

from collections.abc import Iterator, Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np

from paramserver.protocol.layout import overlap

from ..optimizers import Slot
from ..plan import Result
from ..refusals import invalid, quoted
from .config import DenseConfig
from .shard import DenseShard


class Move(NamedTuple):
    """A run of elements that the new table keeps."""

    old: range
    shift: int  # to where they lie in the new one


def moves(old: DenseConfig, new: DenseConfig) -> list[Move]:
    """Refuses a config in which elements cannot be matched."""
    if old.shapes is None or new.shapes is None:
        if old.length != new.length and (old.shapes or new.shapes):
            raise invalid(
                f"shapes: entries are matched by name, so when adding or removing `shapes`, keep "
                f"the size at {old.length}; then change the size with another PATCH"
            )
        return [Move(range(min(old.length, new.length)), 0)]
    before = old.entries()
    found: list[Move] = []
    for name, entry in new.entries().items():
        if name not in before:
            continue
        start, size, shape = before[name]
        if shape != entry.shape:
            raise invalid(
                f"shapes: entry {quoted(name)} has the shape {list(shape)}, and its weights do not "
                f"fit {list(entry.shape)}; to start it afresh, give it another name"
            )
        shift = entry.start - start
        follows = found and (found[-1].old.stop, found[-1].shift) == (start, shift)
        found.append(Move(range(found.pop().old.start if follows else start, start + size), shift))
    return found


def parts(
    shards: Sequence[DenseShard],
    old: DenseConfig,
    new: DenseConfig,
    section: range,
    with_open_round: bool,
) -> Iterator[Result]:
    """What that section of the new table takes from these shards."""
    runs, kept = moves(old, new), new.optimizer.slots_kept_from(old.optimizer)
    for shard in shards:
        for part in chain(shard.parts(), shard.held_parts() if with_open_round else ()):
            yield from _pieces(part, runs, section, kept)


def _pieces(
    part: Result, runs: Sequence[Move], section: range, slots: dict[str, Slot]
) -> Iterator[Result]:
    """What a new `section` takes of a part, with the state of these slots. Nothing is copied."""
    state = {f"state_{name}": slot for name, slot in slots.items()}
    fields = {k: own for k, own in part.items() if k in state or not k.startswith("state_")}
    by_element = [
        name
        for name, value in fields.items()
        if isinstance(value, np.ndarray) and not (name in state and state[name].per_row)
    ]
    first = part["start"]
    has = range(first, first + len(fields[by_element[0]]))

    def piece(span: range, shift: int) -> Result:
        own = slice(span.start - first, span.stop - first)
        return fields | {"start": span.start + shift} | {k: fields[k][own] for k in by_element}

    is_empty = True
    for old, shift in runs:
        wanted = range(section.start - shift, section.stop - shift)
        if span := overlap(overlap(old, has), wanted):
            is_empty = False
            yield piece(span, shift)
    if is_empty and section:  # A shard with only new elements still keeps the count of steps.
        yield piece(range(first, first), 0)
