"""A sparse table's contents as a series of parts, and back. docs/formats.md describes them."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from paramserver.protocol.layout import Share

from ..arrays import I64, U64
from ..base import PART_BYTES
from ..plan import Result
from ..rows.segments import partition
from ..rows.store import RowStore
from .gradients import Gradients, combine
from .shard import SparseShard

_LOAD_BLOCK = 4096


class DeletedLater(NamedTuple):
    """The ids that a chain's deltas delete, sorted, and when each was last deleted."""

    ids: U64
    stamps: I64

    @classmethod
    def among(cls, parts: Iterator[Result]) -> "DeletedLater | None":
        deleted = [part for part in parts if part["part"] == "deleted"]
        if not deleted:
            return None
        ids, stamps = (np.concatenate([part[key] for part in deleted]) for key in ("ids", "stamps"))
        order = np.lexsort((-stamps, ids))
        return cls(ids[order], stamps[order])

    def spares(self, ids: U64, stamps: I64) -> Any:
        places = np.minimum(np.searchsorted(self.ids, ids), len(self.ids) - 1)
        return (self.ids[places] != ids) | (self.stamps[places] <= stamps)


def serialize(
    shards: Sequence[SparseShard], since: int | None, with_open_round: bool
) -> Iterator[Result]:
    if since is not None:
        yield {"part": "layer"}
    for shard in shards:
        yield from _deletions(shard, since or 0)
        yield from _records("rows", shard.rows, _stored_names(shard, shard.rows), since or 0)
        pending = shard.pending.rows
        yield from _records("pending", pending, _stored_names(shard, pending), 0)
        for worker, pushes in shard.held.items() if with_open_round else ():
            ids, grads, tallies = combine(pushes)
            yield {"part": "held", "worker": worker, "ids": ids, "grads": grads, **tallies}


def load(
    shards: Sequence[SparseShard],
    part: Result,
    origin: Share,
    share: Share,
    doomed: DeletedLater | None,
) -> None:
    kind = part.pop("part")
    if kind == "layer":  # A delta follows, and it lists its server's pending ids in full.
        for pending in (shard.pending.rows for shard in shards):
            for rows in pending.sweep():
                pending.remove(rows[origin.owns(pending.ids(rows))])
        return
    if origin != share:
        part = _select(part, share.owns(part["ids"]))
    if kind == "rows" and doomed is not None:  # Their records would stay, though free.
        part = _select(part, doomed.spares(part["ids"], part["stamps"]))
    segments = partition(part["ids"], [(0, len(part["ids"]), len(shards))])
    for shard, (ids, places) in zip(shards, segments.each(), strict=True):
        if len(ids) == 0:
            continue
        own = part if len(ids) == len(part["ids"]) else _select(part, places)
        if kind == "deleted":
            _load_deletions(shard, ids, own["stamps"])
        elif kind == "held":
            tallies = {name: own[name] for name in own.keys() - {"worker", "ids", "grads"}}
            shard.hold(Gradients(ids.copy(), own["grads"], tallies), own["worker"])
        else:
            store = {"rows": shard.rows, "pending": shard.pending.rows}[kind]
            _load_records(store, _stored_names(shard, store), ids, own)


def _stored_names(shard: SparseShard, store: RowStore) -> dict[str, str]:
    """For each column, the name of its tensor. The 8-byte ones come first, to be aligned."""
    names = {"id": "ids", "stamp": "stamps"} | {name: name for name in shard.usage.columns}
    others = (name for name in store.columns if name not in names)
    return names | {name: "values" if name == "weights" else f"state_{name}" for name in others}


def _records(kind: str, store: RowStore, names: dict[str, str], since: int) -> Iterator[Result]:
    size = max(1, PART_BYTES // store.record_size)
    found: list[Any] = []
    for rows in store.sweep(after=since, chunk=size):
        # A delta finds few rows in each chunk, and they should not get a file each.
        if found and sum(map(len, found)) + len(rows) > size:
            yield _part(kind, store, names, np.concatenate(found))
            found = []
        found += [rows] if len(rows) else []
    if found:
        yield _part(kind, store, names, np.concatenate(found))


def _part(kind: str, store: RowStore, names: dict[str, str], rows: Any) -> Result:
    part = {names[name]: values for name, values in store.read(rows, *names).items()}
    return part | {"part": kind, "ids": part["ids"][:, 0], "stamps": part["stamps"][:, 0]}


def _load_records(store: RowStore, names: dict[str, str], ids: U64, part: Result) -> None:
    for start in range(0, len(ids), _LOAD_BLOCK):
        block = slice(start, start + _LOAD_BLOCK)
        rows, _, new = store.find(ids[block])
        rows[new] = store.add(ids[block][new], stamp=1)
        columns = {
            name: part[stored][block].reshape(len(rows), -1) for name, stored in names.items()
        }
        store.set(rows, **columns)


def _deletions(shard: SparseShard, since: int) -> Iterator[Result]:
    ids, stamps = shard.deletions.listed(since)
    for start in range(0, len(ids), PART_BYTES // 16):
        span = slice(start, start + PART_BYTES // 16)
        yield {"part": "deleted", "ids": ids[span], "stamps": stamps[span]}


def _load_deletions(shard: SparseShard, ids: U64, stamps: Any) -> None:
    rows, _, _ = shard.rows.find(np.unique(ids))
    shard.rows.remove(rows[rows >= 0])
    distinct_stamps, starts = np.unique(stamps, return_index=True)
    for stamp, deleted in zip(distinct_stamps.tolist(), np.split(ids, starts[1:]), strict=True):
        shard.deletions.add(stamp, deleted.copy(), room=2**62)


def _select(part: Result, places: Any) -> Result:
    return {
        name: value[places] if isinstance(value, np.ndarray) else value
        for name, value in part.items()
    }
