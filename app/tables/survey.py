"""The operation that tells how a table is being used."""

import math
from functools import partial
from typing import Any

from .activity import COUNTS
from .base import Operation, Plan, Result, Step, public
from .trainable import Trainable


@public
class Survey(Operation[Trainable[Any]]):
    """Counts since the server started, and from samples the hot ids and the L2 norms.

    A norm is of the whole of a dense table, and of a typical row of a sparse one.
    """

    op = "activity"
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

        return Plan([Step(shard, partial(sample, shard)) for shard in table.shards], result)
