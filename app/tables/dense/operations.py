"""What can be done to a dense table."""

import re
from functools import partial
from typing import Any, Self

import numpy as np
from pydantic import Field, model_validator

from paramserver.protocol.splitting.dense import (
    split_pull_dense,
    split_push_dense,
    split_push_dense_param,
)

from ..arrays import F32, I64, Floats, Integers, check_magnitudes, check_rows
from ..barrier import JoinNumber, Worker
from ..model import Count, Index, Number
from ..operation import NOTHING, CheckContext, Claims, Growth, Needs, Operation, public
from ..plan import Plan, ShardTask
from ..pushes import Push, SetIfUnset, applied
from ..refusals import Refusal, invalid, misplaced
from ..rows.sums import sum_rows
from ..trainable import HELD_OVERHEAD, PUSHER_OVERHEAD
from .shard import DenseShard
from .table import DenseTable

_DATA_NORM = re.compile(r"\.batch_(size|sum|square_sum)(@GRAD|$)")
# A step for some positions gathers their weights and state, beside the 8-byte positions themselves.
_COPIES_OF_A_PART = 12


def _buffer_size(array: F32) -> int:
    """The bytes that stay alive for as long as this array does."""
    owner: Any = array
    while (base := getattr(owner, "base", getattr(owner, "obj", None))) is not None:
        owner = base
    return memoryview(owner).nbytes


class _OfEntry(Operation[DenseTable]):
    target = DenseTable
    example_table = "tower"

    name: str | None = Field(None, description="One entry of `shapes`, in place of the table.")
    layout: str | None = Field(None, description="Refuse this unless the table has this `layout`.")

    def check_layout(self, table: DenseTable, context: CheckContext) -> None:
        if self.layout is None and table.has_moved and context.is_part and not context.is_decided:
            detail = "its elements have moved between servers, and this part names no `layout`"
            raise Refusal("stale_layout", f"{detail}; upgrade the client, or give it direct=False")
        is_flat_write = self.writes and self.name is None and not context.is_decided
        if self.layout is None and is_flat_write and table.is_reordered:
            detail = "it once had other `shapes` of the same size, which these values may be for"
            raise Refusal("stale_layout", f"{detail}; send its `layout`, or name an entry")
        if self.layout not in (None, table.layout):
            detail = "its shapes, its size or its servers have changed since it was opened"
            raise Refusal("stale_layout", f"{detail}; lay the values out as its config now says")

    def check_shape(self, field: str, values: F32, table: DenseTable) -> None:
        entry = table.entry(self.name)
        if values.shape in (entry.shape, (entry.size,)):
            return
        if self.name is None and values.ndim == 1:
            raise invalid(f"{field} has {len(values)} values, but the table's size is {entry.size}")
        raise invalid(f"{field} has the shape {list(values.shape)}; send {list(entry.shape)}")

    def check_range(self, start: int, count: int, table: DenseTable) -> None:
        size = table.entry(self.name).size
        if start + count > size:
            whose = "the table's" if self.name is None else "the entry's"
            raise invalid(f"{count} values from start {start} go past {whose} size, {size}")

    def check_section(self, start: int | None, count: int, table: DenseTable) -> None:
        first = table.entry(self.name).start + (start or 0)
        for element in (first, first + count - 1) if count else ():
            if element not in table.section:
                raise misplaced(f"element {element}", table.share)


@public
class PullDense(_OfEntry):
    """Read the weights: all of them, flat, or one entry in its shape."""

    op = "pull_dense"
    splitter = split_pull_dense
    reply = {"values": Floats}

    start: Index = Field(0, description="With `count`, reads a flat part of a large table.")
    count: Index | None = None

    def check(self, table: DenseTable, context: CheckContext) -> Needs:
        self.check_layout(table, context)
        count = self._count(table)
        self.check_range(self.start, count, table)
        if context.is_part:
            self.check_section(self.start, count, table)
        return Needs(values=count)

    def _count(self, table: DenseTable) -> int:
        rest = max(0, table.entry(self.name).size - self.start)
        return rest if self.count is None else self.count

    def plan(self, table: DenseTable) -> Plan:
        entry, values = table.entry(self.name), np.empty(self._count(table), np.float32)
        start = entry.start + self.start
        table.activity.pulled()
        tasks = [ShardTask([shard], partial(shard.read, start, values)) for shard in table.shards]
        shaped = values.reshape(entry.shape) if self.count is None and not self.start else values
        return Plan(tasks, lambda: {"values": shaped}, cost=len(values) // 4)


@public
class PushDense(Push, _OfEntry):
    """Take one optimizer step: for the table, for one entry, or for selected rows of one."""

    op = "push_dense"
    splitter = split_push_dense
    writes = True
    example = {"grads": [0.1, -0.2, 0.3]}

    grads: Floats
    rows: Integers | None = Field(None, description="With `name`: the rows that `grads` is for.")
    start: Index | None = Field(None, description="Where `grads` go, if they are a flat part.")
    skip: list[str] | None = Field(None, description="Entries that this step leaves as they are.")
    batch_size: Count | None = None
    scale_data_norm: Number = Field(-1, description="From 0 up, scales data-norm entries.")

    @model_validator(mode="after")
    def _is_complete(self) -> Self:
        check_magnitudes("grads", self.grads)
        if self.rows is not None and self.name is None:
            raise ValueError("`rows` are those of an entry of `shapes`; give its `name`")
        if self.rows is not None and self.start is not None:
            raise ValueError("give either `rows` or `start`")
        if self.skip and self.name is not None:
            raise ValueError("give either `name` or `skip`")
        if self.scale_data_norm >= 0 and (self.batch_size is None or self.rows is not None):
            raise ValueError("scale_data_norm needs `batch_size`, and whole entries")
        return self

    def check(self, table: DenseTable, context: CheckContext) -> Needs:
        table.check_not_frozen()
        self.check_layout(table, context)
        if self.start is not None:
            self.check_range(self.start, self.grads.size, table)
        elif self.rows is None:
            self.check_shape("grads", self.grads, table)
        else:
            height, *row_shape = table.entry(self.name).shape or (1,)
            wanted = (len(self.rows), *row_shape)
            if self.grads.shape != wanted and (len(self.rows) or self.grads.size):
                raise invalid(f"grads has the shape {list(self.grads.shape)}; send {list(wanted)}")
            try:
                check_rows(self.rows, height)
            except ValueError as error:
                raise invalid(str(error)) from None
        for name in self.skip or ():
            table.entry(name)
        self.check_round(table, context)
        # Rows may straddle sections, and each server takes what is its own.
        if context.is_part and self.rows is None:
            self.check_section(self.start, self.grads.size, table)
        held = self._most_held(table) if table.config.mode == "sync" else 0
        in_blocks = self._covers_section(table) and not table.config.optimizer.needs_whole_rows()
        copies = 1 if in_blocks else _COPIES_OF_A_PART
        return Needs(growth=held, scratch=copies * self.grads.nbytes + 2 * held)

    def growth(self, table: DenseTable, claims: Claims) -> Growth:
        if table.config.mode != "sync" or (self.grads.size == 0 and self.start is None):
            return Growth()
        worker = table.holder(self.worker)
        held = PUSHER_OVERHEAD * (worker not in table.held_pushes)
        for shard in table.shards:
            before = claims[shard, worker] or shard.held_sizes.get(worker, 0)
            claims[shard, worker] = max(before, shard.size_held(self._covers_section(table)))
            held += claims[shard, worker] - before
        return Growth(held=held)

    def _most_held(self, table: DenseTable) -> int:
        sums = (4 if self._covers_section(table) else 8) * len(table.section)
        return sums + HELD_OVERHEAD * len(table.shards) + PUSHER_OVERHEAD

    def _covers_section(self, table: DenseTable) -> bool:
        return self.rows is None and not self.skip and self.grads.size == len(table.section)

    def plan(self, table: DenseTable) -> Plan:
        # An empty part still counts as a step, as it does for a shard that a push leaves out.
        if self.grads.size == 0 and self.start is None:
            return Plan()
        cost = self.grads.size // 2 if self.name is None and not self.skip else 4 * self.grads.size
        worker = self.commit(table, max(cost, len(table.section) // 2))
        table.note_written(self.name)
        table.activity.pushed(self.grads)
        grads, positions = self._gradient(table)
        if self.done:
            every = (
                np.arange(positions, positions + len(grads))
                if isinstance(positions, int)
                else positions
            )
            grads, positions = grads[left := self.is_left(every)], every[left]
        optimizer, factor = table.optimizer_at(self.rate(table)), table.factor()
        copy = worker is not None and not (
            self._covers_section(table) and _buffer_size(grads) <= grads.nbytes + HELD_OVERHEAD // 2
        )

        def push(shard: DenseShard) -> None:
            own, places = shard.share(grads, positions)
            if self.done and len(own) == 0:  # It has taken this step.
                return
            if worker is None:
                shard.step(own, places, optimizer, factor)
            else:
                shard.hold(own, places, worker, copy)

        return Plan([ShardTask([shard], partial(push, shard)) for shard in table.shards], cost=cost)

    def _gradient(self, table: DenseTable) -> tuple[F32, I64 | int]:
        """Flat, with the distinct positions that it is for, or the first of a run of them."""
        entry = table.entry(self.name)
        if self.rows is None:
            start = entry.start + (self.start or 0)
            grads = self._scaled(self.grads.reshape(-1), start, table)
            if not self.skip:
                return grads, start
            kept = np.ones(len(grads), bool)
            for first, size, _ in map(table.entry, set(self.skip)):
                kept[max(0, first - start) : max(0, first + size - start)] = False
            return grads[kept], start + np.flatnonzero(kept)
        rows, groups = np.unique(self.rows, return_inverse=True)
        each = self.grads.reshape(len(groups), -1)
        sums = sum_rows(len(rows), groups, each, np.arange(len(groups)))
        width = sums.shape[1]
        return sums.reshape(-1), (entry.start + width * rows[:, None] + np.arange(width)).ravel()

    def _scaled(self, grads: F32, start: int, table: DenseTable) -> F32:
        """What PaddlePaddle's push_dense operator does to the statistics of data_norm layers."""
        if self.scale_data_norm < 0 or self.batch_size is None:
            return grads
        grads, size = grads.copy(), self.batch_size
        for name, entry in table.entries.items():
            if self.name in (None, name) and (match := _DATA_NORM.search(name)):
                part = grads[max(0, entry.start - start) : max(0, entry.start + entry.size - start)]
                shift = size * self.scale_data_norm if match[1] == "square_sum" else 0.0
                part[:] = (part.astype(np.float64) - shift) / size + shift
        return grads


@public
class PushDenseParam(SetIfUnset, _OfEntry):
    """Set the weights, and keep the optimizer's state."""

    op = "push_dense_param"
    splitter = split_push_dense_param
    writes = True
    reply = {"applied": bool}
    example = {"values": [1.0, 2.0, 3.0]}

    values: Floats
    start: Index | None = Field(None, description="Where the values go, if they are a part.")
    worker: Worker | None = None
    round: Index | None = Field(None, description="Hold the values until this round closes.")
    join: JoinNumber = None

    @model_validator(mode="after")
    def _is_complete(self) -> Self:
        check_magnitudes("values", self.values)
        if (self.worker is None) != (self.round is None):
            raise ValueError("give both `worker` and `round`, or neither")
        if self.if_unset and self.round is not None:
            raise ValueError("give either `if_unset` or `round`")
        return self

    def check(self, table: DenseTable, context: CheckContext) -> Needs:
        table.check_not_frozen()
        self.check_layout(table, context)
        if self.start is None:
            self.check_shape("values", self.values, table)
        else:
            self.check_range(self.start, self.values.size, table)
        if context.is_part:
            self.check_section(self.start, self.values.size, table)
        if self.round is not None:
            self._as_push().check_round(table, context)
        if self._holder(table) is None:
            return NOTHING
        most = sum(shard.size_held(whole=True) for shard in self._shards(table))
        return Needs(growth=most + PUSHER_OVERHEAD, scratch=2 * len(table.section))

    def growth(self, table: DenseTable, claims: Claims) -> Growth:
        if (worker := self._holder(table)) is None:
            return Growth()
        held = PUSHER_OVERHEAD * (worker not in table.held_pushes)
        for shard in self._shards(table):
            if worker not in shard.held_sets and not claims[shard, worker, "set"]:
                claims[shard, worker, "set"] = shard.size_held(whole=True)
                held += shard.size_held(whole=True)
        return Growth(held=held)

    def _as_push(self) -> Push:
        return Push(worker=self.worker, round=self.round, join=self.join, counted=self.counted)

    def _holder(self, table: DenseTable) -> int | None:
        """The worker to hold the values for, or None to set them now."""
        return self.worker if table.config.barrier else None

    def _first(self, table: DenseTable) -> int:
        return table.entry(self.name).start + (self.start or 0)

    def _shards(self, table: DenseTable) -> list[DenseShard]:
        start = self._first(table)
        return [shard for shard in table.shards if shard.overlaps(start, self.values.size)]

    def plan(self, table: DenseTable) -> Plan:
        start, values = self._first(table), self.values.reshape(-1)
        first, count = self.whole or (self.start, len(values))
        if (worker := self._holder(table)) is not None:
            self._as_push().commit(table, len(table.section) // 2)
            table.note_written(self.name)
        elif not (
            self.counted or table.accepts_entry_set(self.name, self.if_unset, first or 0, count)
        ):
            return Plan(result=partial(applied, False))

        def write(shard: DenseShard) -> None:
            for run in self.runs_left(range(start, start + len(values))):
                own = values[run.start - start : run.stop - start]
                if worker is None:
                    shard.write(run.start, own)
                else:
                    shard.hold_set(run.start, own, worker)

        tasks = [ShardTask([shard], partial(write, shard)) for shard in self._shards(table)]
        size = len(values) if worker is None else len(table.section)
        return Plan(tasks, partial(applied, True), cost=size // 4)
