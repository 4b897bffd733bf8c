"""A sparse table's contents as a series of parts, and back. docs/formats.md describes them."""

from collections.abc import Iterator, Sequence
from copy import deepcopy
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from paramserver.protocol.layout import Share
from paramserver.protocol.text_keys import COLUMNS

from ..arrays import I64, U64
from ..disk.store import DiskStore
from ..disk.view import LinkedView
from ..plan import Result
from ..rows.codecs import STORED_NAMES, recoded
from ..rows.deletions import Deletions
from ..rows.segments import partition
from ..rows.store import RowStore
from ..rows.view import RowsView, as_part
from ..views import PART_BYTES, View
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


def view(
    shards: Sequence[SparseShard], since: int | None, with_open_round: bool, is_linked: bool = False
) -> View:
    layer: list[Result] = [] if since is None else [{"part": "layer"}]
    deleted = [_deletions(shard.deletions.copy(), since or 0) for shard in shards]
    pushes = [part for shard in shards if with_open_round for part in held(shard)]
    sources = [
        LinkedView(store, _stored_names(shard, store))
        if is_linked and isinstance(store, DiskStore)
        else RowsView(store, kind, _stored_names(shard, store), after)
        for shard in shards
        for kind, store, after in [
            ("rows", shard.rows, since or 0),
            ("pending", shard.pending.rows, 0),
        ]
        if len(store)
    ]
    return View(chain(layer, *deleted, pushes), sources)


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
        part = select(part, share.owns(part["ids"]))
    if kind == "rows" and doomed is not None:  # Their records would stay, though free.
        part = select(part, doomed.spares(part["ids"], part["stamps"]))
    if kind == "rows":
        part = recoded(part, shards[0].codec)
    segments = partition(part["ids"], [(0, len(part["ids"]), len(shards))])
    for shard, (ids, places) in zip(shards, segments.each(), strict=True):
        if len(ids) == 0:
            continue
        own = part if len(ids) == len(part["ids"]) else select(part, places)
        if kind == "deleted":
            _load_deletions(shard, ids, own["stamps"])
        elif kind == "held":
            tallies = {name: own[name] for name in own.keys() - {"worker", "ids", "grads", "keys"}}
            keys = own["keys"][:].packed() if "keys" in own else None
            shard.hold(Gradients(ids.copy(), own["grads"], tallies, keys), own["worker"])
        else:
            store = shard.pending.rows if kind == "pending" else shard.rows
            _load_records(store, _stored_names(shard, store), ids, own)


def _stored_names(shard: SparseShard, store: RowStore) -> dict[str, str]:
    """For each column, the name of its tensor. The 8-byte ones come first, to be aligned."""
    names = {"id": "ids", "stamp": "stamps"} | {name: name for name in shard.usage.columns}
    others = (name for name in store.all_columns if name not in (*names, "key"))
    return names | {name: STORED_NAMES.get(name, f"state_{name}") for name in others}


def part_of(shard: SparseShard, store: RowStore, kind: str, rows: I64) -> Result:
    names = _stored_names(shard, store)
    keys = store.keys(rows)
    return as_part(kind, names, store.read(rows, *names), [] if keys is None else [keys])


def held(shard: SparseShard) -> Iterator[Result]:
    for worker, pushes in shard.held.items():
        ids, grads, tallies, keys = deepcopy(combine(pushes))  # A pour may work in these arrays.
        named = {} if keys is None else {"keys": keys}
        yield {"part": "held", "worker": worker, "ids": ids, "grads": grads, **tallies, **named}


def _load_records(store: RowStore, names: dict[str, str], ids: U64, part: Result) -> None:
    if is_linked := "slots" in part:
        names = {name: stored for name, stored in names.items() if stored in part}
    for start in range(0, len(ids), _LOAD_BLOCK):
        block = slice(start, start + _LOAD_BLOCK)
        rows, _, new = store.find(ids[block])
        rows[new] = store.add(ids[block][new], stamp=1)
        columns = {
            name: part[stored][block].reshape(len(rows), -1) for name, stored in names.items()
        }
        store.set(rows, **columns)
        if "keys" in part:
            store.set_keys(rows, part["keys"][block])
        if is_linked and isinstance(store, DiskStore):
            store.attach(rows, part["slots"][block, 0])
        store.settle()


def _deletions(deletions: Deletions, since: int) -> Iterator[Result]:
    ids, stamps = deletions.listed(since)
    for start in range(0, len(ids), PART_BYTES // 16):
        span = slice(start, start + PART_BYTES // 16)
        yield {"part": "deleted", "ids": ids[span], "stamps": stamps[span]}


def _load_deletions(shard: SparseShard, ids: U64, stamps: Any) -> None:
    rows, _, _ = shard.rows.find(np.unique(ids))
    shard.rows.remove(rows[rows >= 0])
    distinct_stamps, starts = np.unique(stamps, return_index=True)
    for stamp, deleted in zip(distinct_stamps.tolist(), np.split(ids, starts[1:]), strict=True):
        shard.deletions.add(stamp, deleted.copy(), room=2**62)


def select(part: Result, places: Any) -> Result:
    return {
        name: value[places] if isinstance(value, COLUMNS) else value for name, value in part.items()
    }
