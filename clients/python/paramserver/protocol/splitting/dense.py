"""Operations on a dense table, of which each server has one contiguous section."""

import math

import numpy as np

from ..layout import overlap
from ..wire import Message
from .base import ByRank, Split, TableLayout, first


def _entry(fields: Message, table: TableLayout) -> tuple[tuple[int, ...], list[range]]:
    """The shape of the entry or table that is meant, and each section counted from its start."""
    size, origin, shape = 0, 0, None
    for entry in table.config["shapes"] or ():
        if entry["name"] == fields.get("name"):
            origin, shape = size, tuple(entry["shape"])
        size += math.prod(entry["shape"])
    size = size or table.config["size"]
    sections = [table.share.of(rank).section(size) for rank in range(table.servers)]
    shifted = [range(section.start - origin, section.stop - origin) for section in sections]
    return (size,) if shape is None else shape, shifted


def _spans(start: int, count: int, sections: list[range]) -> list[range]:
    wanted = range(start, start + count)
    return [overlap(wanted, section) or range(start, start) for section in sections]


def _sliced(fields: Message, name: str, sections: list[range]) -> ByRank:
    flat, start = fields[name].reshape(-1), fields.get("start", 0)
    return {
        rank: fields | {"start": span.start, name: flat[span.start - start : span.stop - start]}
        for rank, span in enumerate(_spans(start, len(flat), sections))
    }


def split_pull_dense(fields: Message, table: TableLayout) -> Split:
    shape, sections = _entry(fields, table)
    start = fields.get("start", 0)
    spans = _spans(start, fields.get("count", math.prod(shape) - start), sections)

    def join(replies: ByRank) -> Message:
        ranks = sorted(replies, key=lambda rank: spans[rank].start)
        values = np.concatenate([replies[rank]["values"] for rank in ranks])
        is_part = start or "count" in fields
        return first(replies) | {"values": values if is_part else values.reshape(shape)}

    parts = [fields | {"start": span.start, "count": len(span)} for span in spans]
    idle = frozenset(rank for rank, span in enumerate(spans) if not span)
    return Split(dict(enumerate(parts)), join, idle)


def split_push_dense(fields: Message, table: TableLayout) -> Split:
    shape, sections = _entry(fields, table)
    if "rows" not in fields:
        return Split(_sliced(fields, "grads", sections))
    rows, width, parts = fields["rows"], math.prod(shape[1:]), {}
    for rank, section in enumerate(sections):
        wanted = ((rows + 1) * width > section.start) & (rows * width < section.stop)
        wanted[:1] = True  # A push with no rows would not count as a step there.
        parts[rank] = fields | {"rows": rows[wanted], "grads": fields["grads"][wanted]}
    return Split(parts)


def split_push_dense_param(fields: Message, table: TableLayout) -> Split:
    _, sections = _entry(fields, table)
    whole = [fields.get("start", 0), fields["values"].size]
    return Split(_sliced(fields | {"whole": whole}, "values", sections))
