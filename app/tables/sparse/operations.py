"""Pulling, pushing, setting and deleting rows by id."""

from functools import partial
from typing import Self

import numpy as np
from pydantic import Field, model_validator

from ..arrays import F32, I64, U64, Ids, Matrix, check_magnitudes
from ..base import Operation, Plan, public
from ..model import Index
from ..refusals import invalid
from ..rows.hashing import distinct
from ..rows.sums import sum_rows
from ..trainable import applied
from .bags import Bags
from .shard import SparseShard
from .table import SparseTable


def _check_row_count(name: str, rows: F32, count: int, noun: str) -> None:
    if len(rows) != count:
        raise ValueError(f"{name} has {len(rows)} rows for {count} {noun}; send one row for each")


def _check_width(name: str, rows: F32, table: SparseTable) -> None:
    if len(rows) and rows.shape[1] != table.dim:
        raise invalid(f"{name} has rows of {rows.shape[1]} values, but dim is {table.dim}")


@public
class PullSparse(Bags, Operation[SparseTable]):
    """Read rows. It changes nothing: an unknown id gives the value that it will start from."""

    op = "pull_sparse"
    target = SparseTable
    reply = {"values": Matrix}
    example = {"ids": [7, "18446744073709551615"]}

    training: bool = Field(True, description="If false, unknown ids give zeros.")

    def values_read(self, table: SparseTable) -> int:
        return max(len(self.ids), self.row_count) * table.dim

    def plan(self, table: SparseTable) -> Plan:
        padding_id = table.config.padding_id
        allocate = np.empty if padding_id is None else np.zeros
        rows = allocate((len(self.ids), table.dim), np.float32)
        steps = table.steps(self.ids, partial(SparseShard.pull, out=rows, training=self.training))
        cost = (self.values_read(table) + 8 * len(self.ids)) // 2
        pooling = 0 if self.offsets is None else cost
        return Plan(steps, lambda: {"values": self.pool(rows, padding_id)}, cost, pooling)


@public
class PushSparse(Bags, Operation[SparseTable]):
    """Step each id once with the sum of its gradients, creating its row if need be."""

    op = "push_sparse"
    target = SparseTable
    writes = True
    example = {"ids": [7], "grads": [[0.1, -0.2]]}

    grads: Matrix

    @model_validator(mode="after")
    def _grads_fit_ids(self) -> Self:
        pooled = self.offsets is not None
        _check_row_count("grads", self.grads, self.row_count, "bags" if pooled else "ids")
        check_magnitudes("grads", self.grads, None if pooled else self.ids)
        return self

    def check(self, table: SparseTable) -> None:
        _check_width("grads", self.grads, table)

    def plan(self, table: SparseTable) -> Plan:
        table.offered = None
        optimizer, stamp = table.config.optimizer, table.version
        bags, scales = self.spread(table.config.padding_id)

        def push(shard: SparseShard, own: U64, places: I64) -> None:
            ids, groups = distinct(own)
            sources = places if bags is None else bags[places]
            if len(ids) == len(places) and scales is None:
                grads = self.grads.take(sources, axis=0)
            else:
                own_scales = None if scales is None else scales[places]
                grads = sum_rows(len(ids), groups, self.grads, sources, own_scales)
            shard.step(ids, grads, optimizer, 1.0, stamp)

        return Plan(table.steps(self.ids, push), cost=len(self.ids) * (table.dim + 8))


@public
class PushSparseParam(Operation[SparseTable]):
    """Set rows, and keep the optimizer's state. The last of a repeated id wins."""

    op = "push_sparse_param"
    target = SparseTable
    writes = True
    reply = {"applied": bool}
    example = {"ids": [7], "values": [[1.0, 2.0]]}

    ids: Ids
    values: Matrix
    if_unset: bool = Field(False, description="Apply only to a table that was never written.")
    start: Index = Field(0, description="With `if_unset`: the rows sent in this offer so far.")

    @model_validator(mode="after")
    def _values_fit_ids(self) -> Self:
        _check_row_count("values", self.values, len(self.ids), "ids")
        check_magnitudes("values", self.values, self.ids)
        return self

    def check(self, table: SparseTable) -> None:
        _check_width("values", self.values, table)

    def plan(self, table: SparseTable) -> Plan:
        if not table.takes(self.if_unset, self.start, len(self.ids)):
            return Plan(result=partial(applied, False))
        assign = partial(SparseShard.assign, values=self.values, stamp=table.version)
        steps = table.steps(self.ids, assign)
        return Plan(steps, partial(applied, True), cost=len(self.ids) * (table.dim + 8))


@public
class Delete(Operation[SparseTable]):
    """Remove rows with their state. Ids that have no row are passed over."""

    op = "delete"
    target = SparseTable
    writes = True
    reply = {"deleted": int}
    example = {"ids": [7]}

    ids: Ids

    def plan(self, table: SparseTable) -> Plan:
        counts: list[int] = []

        steps = table.steps(self.ids, lambda shard, ids, _: counts.append(shard.delete(ids)))
        return Plan(steps, lambda: {"deleted": sum(counts)}, cost=16 * len(self.ids))
