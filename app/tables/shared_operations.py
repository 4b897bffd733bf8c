"""Operations that dense and sparse tables both have."""

import math
from dataclasses import replace
from functools import partial
from typing import Any

from .activity import COUNTS, split_activity
from .base import Table
from .model import Index
from .operation import NOTHING, CheckContext, Needs, Operation, internal, public
from .plan import Plan, Result, ShardTask
from .refusals import Refusal
from .trainable import Trainable


@public
class Clear(Operation[Trainable[Any]]):
    """Return the table to its state at creation, and start a new epoch."""

    op = "clear"
    target = Trainable
    writes = True
    for_every_copy = True
    ordered = True

    def check(self, table: Trainable[Any], context: CheckContext) -> Needs:
        table.check_not_frozen()
        return NOTHING

    def plan(self, table: Trainable[Any]) -> Plan:
        table.next_epoch()
        table.set_so_far = 0
        table.held_pushes.clear()
        table.held_rates.clear()
        return replace(table.reset(), event="was cleared")


@public
class Pour(Operation[Trainable[Any]]):
    """For a sync table without a barrier: one step with the held pushes, if there are any."""

    op = "pour"
    target = Trainable
    writes = True
    ordered = True
    reply = {"pushes": int}
    example_table = "held"

    def check(self, table: Trainable[Any], context: CheckContext) -> Needs:
        table.check_not_frozen()
        if table.config.mode != "sync":
            raise Refusal("unsupported_operation", "an async table holds no pushes to pour")
        if table.config.barrier:
            detail = f"it is poured when a round of {table.config.barrier!r} closes; call `barrier`"
            raise Refusal("unsupported_operation", detail)
        return NOTHING

    def plan(self, table: Trainable[Any]) -> Plan:
        pushes = table.held_pushes.total()
        plan = table.pour([0], pushes, table.factor())
        plan.result = lambda: {"pushes": pushes}
        return plan


@public
class GetActivity(Operation[Trainable[Any]]):
    """Counts since the server started, and from samples the hot ids and the L2 norms.

    A norm is of the whole of a dense table, and of a typical row of a sparse one.
    """

    op = "activity"
    splitter = split_activity
    target = Trainable
    reply = dict.fromkeys(COUNTS, int) | {
        "gradient_norm": float | None,
        "weight_norm": float | None,
        "hot_ids": list[dict[str, str | float]],
    }

    def plan(self, table: Trainable[Any]) -> Plan:
        squares: list[float] = []
        activity = table.activity
        seen = activity.counts | {"hot_ids": activity.hot_ids()}

        def sample(shard: Any) -> None:
            if (square := table.mean_square(shard)) is not None:
                squares.append(square)

        def norm(square: float | None) -> float | None:
            return square and math.sqrt(square * table.norm_length())

        def result() -> Result:
            weights = norm(sum(squares) / len(squares) if squares else None)
            return seen | {
                "gradient_norm": norm(activity.gradient_mean_square),
                "weight_norm": weights,
            }

        return Plan([ShardTask([shard], partial(sample, shard)) for shard in table.shards], result)


@internal
class HasWrite(Operation[Table[Any]]):
    """Whether the write that had this epoch and version is part of the table's present state."""

    op = "has_write"
    target = Table
    for_every_copy = True

    epoch: str
    version: Index

    def plan(self, table: Table[Any]) -> Plan:
        return Plan(result={"kept": table.descends_from(self.epoch, self.version)}.copy)
