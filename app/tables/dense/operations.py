"""What can be done to a dense table."""

from functools import partial
from typing import Self

import numpy as np
from pydantic import Field, model_validator

from ..arrays import Vector, check_magnitudes
from ..base import Operation, Plan, Step, public
from ..model import Index
from ..refusals import invalid
from ..trainable import applied
from .table import DenseTable


def _check_length(name: str, count: int, table: DenseTable) -> None:
    if count != table.size:
        raise invalid(f"{name} has {count} values, but the table's size is {table.size}")


def _check_range(start: int, count: int, table: DenseTable) -> None:
    if start + count > table.size:
        raise invalid(f"{count} values from start {start} go past the table's size, {table.size}")


@public
class PullDense(Operation[DenseTable]):
    """Read the weights."""

    op = "pull_dense"
    target = DenseTable
    reply = {"values": Vector}

    start: Index = Field(0, description="With `count`, reads a part of a large table.")
    count: Index | None = None

    def check(self, table: DenseTable) -> None:
        _check_range(self.start, self.values_read(table), table)

    def values_read(self, table: DenseTable) -> int:
        return max(0, table.size - self.start) if self.count is None else self.count

    def plan(self, table: DenseTable) -> Plan:
        values = np.empty(self.values_read(table), np.float32)
        steps = [Step(shard, partial(shard.read, self.start, values)) for shard in table.shards]
        return Plan(steps, lambda: {"values": values}, cost=len(values) // 4)


@public
class PushDense(Operation[DenseTable]):
    """Take one optimizer step."""

    op = "push_dense"
    target = DenseTable
    writes = True
    example = {"grads": [0.1, -0.2, 0.3]}

    grads: Vector

    @model_validator(mode="after")
    def _is_finite(self) -> Self:
        check_magnitudes("grads", self.grads)
        return self

    def check(self, table: DenseTable) -> None:
        _check_length("grads", len(self.grads), table)

    def plan(self, table: DenseTable) -> Plan:
        table.offered = None
        optimizer = table.config.optimizer
        steps = [
            Step(shard, partial(shard.step, self.grads[shard.start : shard.stop], optimizer, 1.0))
            for shard in table.shards
        ]
        return Plan(steps, cost=table.size // 2)


@public
class PushDenseParam(Operation[DenseTable]):
    """Set the weights, and keep the optimizer's state."""

    op = "push_dense_param"
    target = DenseTable
    writes = True
    reply = {"applied": bool}
    example = {"values": [1.0, 2.0, 3.0]}

    values: Vector
    if_unset: bool = Field(False, description="Apply only to a table that was never written.")
    start: Index | None = Field(None, description="Where the values go, if they are a part.")

    @model_validator(mode="after")
    def _is_finite(self) -> Self:
        check_magnitudes("values", self.values)
        return self

    def check(self, table: DenseTable) -> None:
        if self.start is None:
            _check_length("values", len(self.values), table)
        else:
            _check_range(self.start, len(self.values), table)

    def plan(self, table: DenseTable) -> Plan:
        start = self.start or 0
        if not table.takes(self.if_unset, start, len(self.values)):
            return Plan(result=partial(applied, False))
        steps = [Step(shard, partial(shard.write, start, self.values)) for shard in table.shards]
        return Plan(steps, partial(applied, True), cost=len(self.values) // 4)
