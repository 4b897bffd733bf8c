"""Operations on ids, each of which goes to the server that has its slot."""

from itertools import accumulate

import numpy as np
from numpy.typing import NDArray

from ..bags import FIELDS, Bags
from ..text_keys import COLUMNS, with_nulls
from ..wire import Message
from .base import ByRank, Split, TableLayout, first, summing

Positions = NDArray[np.intp]


def _positions(fields: Message, table: TableLayout) -> list[Positions]:
    """For each rank, where its ids are in the request, in order."""
    ranks = table.share.owners(fields["ids"])
    return [(ranks == rank).nonzero()[0] for rank in range(table.servers)]


def _rows_at(fields: Message, positions: Positions) -> Message:
    return {
        name: value.take(positions, axis=0) if isinstance(value, COLUMNS) else value
        for name, value in fields.items()
    }


def _by_id(fields: Message, positions: list[Positions]) -> ByRank:
    parts = {rank: _rows_at(fields, own) for rank, own in enumerate(positions)}
    return _with_lengths(parts, fields, positions)


def _with_lengths(parts: ByRank, fields: Message, positions: list[Positions]) -> ByRank:
    """In a group, each part says how many of its ids each table has."""
    if "lengths" in fields:
        bounds = np.array([*accumulate(fields["lengths"], initial=0)])
        for rank, own in enumerate(positions):
            cuts = own.searchsorted(bounds)
            parts[rank]["lengths"] = (cuts[1:] - cuts[:-1]).tolist()
    return parts


def _without_bags(fields: Message) -> Message:
    return {name: value for name, value in fields.items() if name not in FIELDS}


def _idle(positions: list[Positions]) -> frozenset[int]:
    return frozenset(rank for rank, own in enumerate(positions) if len(own) == 0)


def split_pull_sparse(fields: Message, table: TableLayout) -> Split:
    positions = _positions(fields, table)

    def join(replies: ByRank) -> Message:
        rows = np.empty((len(fields["ids"]), first(replies)["values"].shape[1]), np.float32)
        for rank, reply in replies.items():
            _as_records(rows).put(positions[rank], _as_records(reply["values"]))
        if "offsets" in fields:  # Pooled here, so that the bits do not depend on the layout.
            rows = Bags(fields, table.config["padding_id"]).pool(rows)
        return first(replies) | {"values": rows}

    return Split(_by_id(_without_bags(fields), positions), join, _idle(positions))


def split_prefetch(fields: Message, table: TableLayout) -> Split:
    positions = _positions(fields, table)
    return Split(_by_id(_without_bags(fields), positions), first, _idle(positions))


def _as_records(rows: NDArray[np.float32]) -> NDArray[np.void]:
    """numpy moves a row several times faster as one element."""
    return rows.reshape(-1).view(f"V{4 * rows.shape[1]}")


def split_push_sparse(fields: Message, table: TableLayout) -> Split:
    positions = _positions(fields, table)
    if "offsets" not in fields:
        return Split(_by_id(fields, positions))
    bags = Bags(fields, table.config["padding_id"])
    scales, per_bag = bags.scales(), _without_bags(fields)
    per_id: Message = {name: per_bag.pop(name) for name in ("ids", "keys") if name in per_bag}
    if (kept := bags.counted) is not None:
        # So a part that arrives after `padding_id` has changed does what it would have done before.
        positions = [own[kept[own]] for own in positions]
    parts = {}
    for rank, own in enumerate(positions):
        of_each_id = bags.of_each_id[own]
        starts = np.flatnonzero(np.diff(of_each_id, prepend=-1))
        parts[rank] = _rows_at(per_bag, of_each_id[starts])
        parts[rank] |= _rows_at(per_id, own) | {"offsets": np.append(starts, len(own))}
        if scales is not None:
            parts[rank]["weights"] = scales[own]
    return Split(_with_lengths(parts, fields, positions))


def split_push_sparse_param(fields: Message, table: TableLayout) -> Split:
    whole = [fields.get("start", 0), len(fields["ids"])]
    return Split(_by_id(fields | {"whole": whole}, _positions(fields, table)))


def split_delete(fields: Message, table: TableLayout) -> Split:
    def join(replies: ByRank) -> Message:
        reply = summing("deleted")(replies)
        if fields.get("purge"):
            reply["checkpoints"] = sorted(
                {n for own in replies.values() for n in own["checkpoints"]}
            )
        return reply

    return Split(_by_id(fields, _positions(fields, table)), join)


def split_inspect(fields: Message, table: TableLayout) -> Split:
    positions = _positions(fields, table)

    def join(replies: ByRank) -> Message:
        found = [
            positions[rank][np.isin(fields["ids"][positions[rank]], reply["ids"])]
            for rank, reply in replies.items()
        ]
        return _rows_at(concatenated(replies), np.argsort(np.concatenate(found)))

    return Split(_by_id(fields, positions), join, _idle(positions))


def concatenated(replies: ByRank) -> Message:
    """The first reply, with each array followed by those of the others."""
    joined = {
        name: np.concatenate([reply[name] for reply in replies.values()])
        if isinstance(value, np.ndarray)
        else value
        for name, value in first(replies).items()
    }
    # Only some have keys if a PATCH came between them.
    each = [(reply.get("keys"), len(reply["ids"])) for reply in replies.values()]
    if (keys := with_nulls(each)) is not None:
        joined["keys"] = keys
    return joined
