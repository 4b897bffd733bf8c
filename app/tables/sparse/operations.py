"""Pulling, pushing, setting and deleting rows by id or by key."""

import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NotRequired, Self

import numpy as np
from pydantic import Field, model_validator

from paramserver.protocol.layout import slots_of
from paramserver.protocol.splitting import Split, TableLayout, summing
from paramserver.protocol.splitting.sparse import (
    split_delete,
    split_inspect,
    split_prefetch,
    split_pull_sparse,
    split_push_sparse,
    split_push_sparse_param,
)
from paramserver.protocol.text_keys import concatenate

from ..arrays import F32, I64, U64, Ids, Matrix, TextKeys, Vector, check_magnitudes
from ..model import Index
from ..operation import CheckContext, Claims, Fetch, Growth, Needs, Operation, public
from ..optimizers.base import STEP_COUNT, State
from ..plan import Plan, Result, ShardTask
from ..pushes import Push, SetIfUnset, applied
from ..refusals import Refusal, at_fault, invalid, misplaced
from ..remainders import Resumable
from ..rows.pages import aligned
from ..rows.segments import Mask, Segments
from .fetching import Hits, RowFetch
from .gradients import held_key_bytes, merge
from .naming import NamedRows
from .shard import SparseShard
from .shard_group import ShardGroup
from .table import SparseTable
from .table_group import OnTables

_SCRATCH_AN_ID = 96  # for sorting ids into shards, and for finding repeats


def _check_row_count(name: str, rows: F32, count: int, noun: str) -> None:
    if len(rows) != count:
        raise ValueError(f"{name} has {len(rows)} rows for {count} {noun}; send one row for each")


def _check_width(name: str, rows: F32, table: SparseTable) -> None:
    if len(rows) and rows.shape[1] != table.dim:
        raise invalid(f"{name} has rows of {rows.shape[1]} values, but dim is {table.dim}")


def _left(write: Resumable, ids: U64, kept: Mask | None = None) -> Mask | None:
    """Of the ids that are kept, those that an earlier attempt has not written."""
    return write.is_left(slots_of(ids)) & (True if kept is None else kept) if write.done else kept


class _OnIds(NamedRows, Operation[SparseTable]):
    target = SparseTable

    def check_owner(self, table: SparseTable, context: CheckContext) -> None:
        if context.is_part and not (owned := table.share.owns(self.ids)).all():
            raise misplaced(f"id {self.ids[owned.argmin()]}", table.share)

    def fetches(self, table: SparseTable) -> Sequence[Fetch]:
        return [
            RowFetch(each.disk_stores(), self.ids[span], self.writes, each.hits)
            for each, span in self.spans(table)
            if each.config.is_on_disk
        ]

    def needs_rows(self, table: SparseTable, growth: int) -> Needs:
        """For a write that may create a row for each of its ids."""
        growth += 2 * held_key_bytes(self.keys)  # They may be held, and then stored.
        return Needs(0, growth, len(self.ids) * (_SCRATCH_AN_ID + 8 * table.dim))


@public
class PullSparse(OnTables, _OnIds):
    """Read rows. It changes nothing: an unknown id gives the value that it will start from."""

    op = "pull_sparse"
    splitter = split_pull_sparse
    reply = {"values": Matrix}
    example = {"ids": [7, "18446744073709551615"]}

    training: bool = Field(True, description="If false, unknown ids give zeros.")

    def check(self, table: SparseTable, context: CheckContext) -> Needs:
        self.check_dims(table, self.alike(table))
        self.check_owner(table, context)
        return Needs(max(len(self.ids), self.row_count) * table.dim)

    def plan(self, table: SparseTable) -> Plan:
        groups, rows = self.alike(table), aligned(len(self.ids), table.dim)
        if (kept := self.kept(groups)) is not None:
            rows[~kept] = 0
        cost = (max(len(self.ids), self.row_count) * table.dim + 8 * len(self.ids)) // 2
        pull, now = partial(ShardGroup.pull, out=rows, training=self.training), time.monotonic()
        tasks: list[ShardTask] = []
        for alike in groups:
            for each, (start, stop, _) in zip(*alike, strict=True):
                each.activity.pulled_rows(self.ids, start, stop, now)
            tasks += alike.tasks(self.ids, kept, cost, pull)
        pooling = 0 if self.offsets is None else cost
        return Plan(tasks, lambda: {"values": self.pool(rows, kept)}, cost, pooling)


@public
class Prefetch(OnTables, _OnIds):
    """Start to read rows from disk for a pull or a push to come. It does not wait for them."""

    op = "prefetch"
    splitter = split_prefetch
    example = {"ids": [7]}

    def check(self, table: SparseTable, context: CheckContext) -> Needs:
        self.check_owner(table, context)
        return Needs()

    def fetches(self, table: SparseTable) -> Sequence[Fetch]:
        return ()

    def plan(self, table: SparseTable) -> Plan:
        fetches = [
            RowFetch(each.disk_stores(), self.ids[span], False, Hits())
            for each, span in self.spans(table)
            if each.config.is_on_disk
        ]

        def run() -> None:
            for fetch in fetches:
                try:
                    fetch.run(may_refuse=False)
                finally:
                    fetch.release()

        if fetches and table.disk is not None:
            table.disk.prefetch(run)
        return Plan()


@public
class PushSparse(Push, OnTables, _OnIds):
    """Step each id once with the sum of its gradients, creating its row if need be."""

    op = "push_sparse"
    splitter = split_push_sparse
    writes = stores_keys = True
    example = {"ids": [7], "grads": [[0.1, -0.2]]}

    grads: Matrix
    shows: Vector | None = Field(None, description="For the ctr accessor, one for each gradient.")
    clicks: Vector | None = None
    counts: Vector | None = Field(None, description="The occurrences summed in each gradient.")

    @model_validator(mode="after")
    def _grads_fit_ids(self) -> Self:
        pooled = self.offsets is not None
        for name, values in {"grads": self.grads, **self._tallies()}.items():
            _check_row_count(name, values, self.row_count, "bags" if pooled else "ids")
            self.check_row_magnitudes(name, values)
            if name != "grads" and (values < 0).any():
                raise ValueError(f"{name}[{values.argmin()}] is negative; send counts")
        if self.counts is not None and (self.counts < 1).any():
            raise ValueError(f"counts[{self.counts.argmin()}] is below 1; leave that id out")
        return self

    def check(self, table: SparseTable, context: CheckContext) -> Needs:
        _check_width("grads", self.grads, table)
        groups, growth = self.alike(table), 0
        self.check_dims(table, groups)
        for alike in groups:
            first = alike.tables[0]
            try:
                first.check_not_frozen()
                self._check_tallies(first)
                self.check_round(first, context)
            except Refusal as refusal:
                raise at_fault(refusal, first.name) from None
            growth += alike.id_count() * (first.row_bytes + first.held_id_bytes)
            growth += len(alike.tables) * first.held_overhead
        self.check_owner(table, context)
        return self.needs_rows(table, growth)

    def growth(self, table: SparseTable, claims: Claims) -> Growth:
        return Growth.total(
            each.growth(self.ids[span], self.keys_for(each, span), claims, held=True)
            for each, span in self.spans(table)
        )

    def plan(self, table: SparseTable) -> Plan:
        groups, id_cost, now = self.alike(table), table.dim + 8, time.monotonic()
        kept, cost = self.kept(groups), len(self.ids) * id_cost
        bags, scales = self.spread(kept)
        tasks: list[ShardTask] = []
        for alike in groups:
            for each, (start, stop, _) in zip(*alike, strict=True):
                worker = self.commit(each, (stop - start) * id_cost)
                if each.activity.pushed_rows(stop - start, now):
                    rows = (
                        slice(start, stop)
                        if bags is None
                        else slice(bags[start], bags[stop - 1] + 1)
                    )
                    each.activity.sample_push(self.grads[rows], self.ids[start:stop], now)
            push = self._work(alike.tables[0], worker, bags, scales)
            tasks += alike.tasks(self.ids, _left(self, self.ids, kept), cost, push)
        return Plan(tasks, cost=cost)

    def _work(
        self, table: SparseTable, worker: int | None, bags: I64 | None, scales: F32 | None
    ) -> Callable[[ShardGroup, Segments], None]:
        """For this table, and those like it."""
        config, write, given = table.config, table.write_context(self.rate(table)), self._tallies()
        names = config.pushed_tallies()
        # Unless told otherwise, each occurrence is one show and no click.
        tallies = {name: given.get(name, self._occurrences(name)) for name in names}

        def push(shards: ShardGroup, segments: Segments) -> None:
            ids, places, ends = segments
            sources = places if bags is None else bags[places]
            own_scales = None if scales is None else scales[places]
            own_tallies = {name: values[sources] for name, values in tallies.items()}
            keys = self.keys_for(table, places)
            pushed, ends = merge(ids, ends, self.grads, sources, own_scales, own_tallies, keys)
            if worker is None:
                shards.step(pushed, ends, write)
            else:
                shards.hold(pushed, ends, worker)

        return push

    def _check_tallies(self, table: SparseTable) -> None:
        for name in self._tallies():
            if name not in ("counts", *table.config.accessor.tallies):
                raise invalid(f'its accessor takes no {name}; create it with "accessor": "ctr"')

    def _occurrences(self, tally: str) -> F32:
        if tally == "clicks" or self.counts is None:
            return np.full(self.row_count, tally != "clicks", np.float32)
        return self.counts

    def _tallies(self) -> dict[str, F32]:
        given = {"shows": self.shows, "clicks": self.clicks, "counts": self.counts}
        return {name: values for name, values in given.items() if values is not None}


@public
class PushSparseParam(SetIfUnset, _OnIds):
    """Set rows, and by default keep the optimizer's state. The last of a repeated id wins."""

    op = "push_sparse_param"
    splitter = split_push_sparse_param
    writes = stores_keys = True
    reply = {"applied": bool}
    example = {"ids": [7], "values": [[1.0, 2.0]]}

    values: Matrix
    start: Index = Field(0, description="With `if_unset`: the rows of this set sent so far.")
    state: Matrix | None = Field(
        None, description="Sets the optimizer's state too: its arrays side by side, in order."
    )

    @model_validator(mode="after")
    def _values_fit_ids(self) -> Self:
        _check_row_count("values", self.values, self.id_count, "ids")
        check_magnitudes("values", self.values, self.ids)
        if self.state is not None:
            _check_row_count("state", self.state, self.id_count, "ids")
            check_magnitudes("state", self.state, self.ids)
        return self

    def check(self, table: SparseTable, context: CheckContext) -> Needs:
        table.check_not_frozen()
        _check_width("values", self.values, table)
        self._slots(table)
        self.check_owner(table, context)
        return self.needs_rows(table, len(self.ids) * table.row_bytes)

    def growth(self, table: SparseTable, claims: Claims) -> Growth:
        return table.growth(self.ids, self.keys, claims, held=False)

    def _slots(self, table: SparseTable) -> State:
        if self.state is None or len(self.ids) == 0:
            return {}
        slots = table.config.optimizer.slots()
        widths = {name: slot.width(table.dim) for name, slot in slots.items()}
        if self.state.shape[1] != sum(widths.values()):
            raise invalid(f"state has rows of {self.state.shape[1]} values; send {widths}")
        state = dict(
            zip(widths, np.hsplit(self.state, np.cumsum([*widths.values()])), strict=False)
        )
        for name, values in state.items():
            if slots[name] == STEP_COUNT and (values.min() < 0 or values.max() >= 2**32):
                raise invalid(f"state: {name} counts steps, so it must be from 0 to 2^32 - 1")
        return state

    def plan(self, table: SparseTable) -> Plan:
        whole = self.whole or (self.start, len(self.ids))
        if not (self.counted or table.accepts_set(self.if_unset, *whole)):
            return Plan(result=partial(applied, False))
        state, write = self._slots(table), table.write_context()

        def assign(shard: SparseShard, ids: U64, places: I64) -> None:
            group = ShardGroup([shard], write.config, [write.stamp])
            group.assign(ids, places, self.values, state, self.keys, write)

        tasks = table.tasks(self.ids, assign, _left(self, self.ids))
        return Plan(tasks, partial(applied, True), cost=len(self.ids) * (table.dim + 8))


@public
class Delete(Resumable, _OnIds):
    """Remove rows with their state. Ids that have no row are passed over."""

    op = "delete"
    splitter = split_delete
    writes = True
    reply = {"deleted": int, "checkpoints": NotRequired[list[str]]}
    example = {"ids": [7]}

    purge: bool | None = Field(
        None,
        description="Wait until the rows are in no file of the data directory, and name the "
        "`checkpoints` that may still hold them.",
    )

    @property
    def purges(self) -> bool:
        return bool(self.purge)

    def check(self, table: SparseTable, context: CheckContext) -> Needs:
        if not self.purge:  # Erasure must not have to wait until a model is trained again.
            table.check_not_frozen()
        self.check_owner(table, context)
        return Needs(scratch=len(self.ids) * _SCRATCH_AN_ID)

    def fetches(self, table: SparseTable) -> Sequence[Fetch]:
        """It reads no row, so it works on a full disk and on a damaged one."""
        return ()

    def plan(self, table: SparseTable) -> Plan:
        counts: list[int] = []
        write = table.write_context()

        def delete(shard: SparseShard, ids: U64, _: I64) -> None:
            counts.append(shard.delete(ids, write))
            if self.purge:
                shard.erase_held_keys(ids)

        tasks = table.tasks(self.ids, delete, _left(self, self.ids))
        return Plan(tasks, lambda: {"deleted": sum(counts)}, cost=16 * len(self.ids))


def _split_shrink(fields: Result, table: TableLayout) -> Split:
    return Split(table.everywhere(fields), summing("deleted"))


@public
class Shrink(Operation[SparseTable]):
    """Age every row by one and decay its score, then drop those too old or scoring too little."""

    op = "shrink"
    splitter = _split_shrink
    target = SparseTable
    writes = True
    reply = {"deleted": int}

    def check(self, table: SparseTable, context: CheckContext) -> Needs:
        table.check_not_frozen()
        return Needs()

    def plan(self, table: SparseTable) -> Plan:
        counts: list[int] = []
        table.shrinks += 1
        write = table.write_context()
        tasks = table.on_every_shard(lambda shard: counts.append(shard.shrink(write)))
        return Plan(tasks, lambda: {"deleted": sum(counts)}, cost=8 * table.row_count())


@public
class Inspect(_OnIds):
    """Read all that is kept for those of `ids` that have a row: weights, state, tallies, age."""

    op = "inspect"
    splitter = split_inspect
    reply = {"ids": Ids, "values": Matrix, "keys": NotRequired[TextKeys]}
    example = {"ids": [7]}

    def check(self, table: SparseTable, context: CheckContext) -> Needs:
        self.check_owner(table, context)
        return Needs(values=self._values(table))

    def _values(self, table: SparseTable) -> int:
        rows = table.shards[0].rows
        others = (rows.row_size - rows.all_columns["weights"].size) // 4 + table.key_values()
        return len(self.ids) * (table.dim + others)

    def plan(self, table: SparseTable) -> Plan:
        write, slots = table.write_context(), table.config.optimizer.slots()

        def facts(shard: SparseShard, rows: I64, places: I64) -> dict[str, Any]:
            batch = shard.rows.read(rows, "stamp", *shard.usage.columns, *shard.codec.names, *slots)
            state = {f"state_{name}": batch[name] for name in slots}
            usage = shard.usage.describe(batch, write) | {"age": write.stamp - batch["stamp"][:, 0]}
            named = {} if (keys := shard.rows.keys(rows)) is None else {"keys": keys}
            return {
                "places": places,
                "values": shard.codec.decode(batch),
                **named,
                **state,
                **usage,
            }

        def inspect(shard: SparseShard, ids: U64, places: I64) -> None:
            rows, _, _ = shard.rows.find(ids)
            parts.append(facts(shard, rows[rows >= 0], places[rows >= 0]))

        def result() -> Result:
            joined = {name: concatenate([part[name] for part in parts]) for name in parts[0]}
            order = np.argsort(joined["places"])
            joined["ids"] = self.ids[joined.pop("places")]
            return {name: values[order] for name, values in joined.items()}

        none = np.empty(0, np.int64)
        parts = [facts(table.shards[0], none, none)]
        cost = self._values(table)
        return Plan(table.tasks(self.ids, inspect), result, cost, cost)
