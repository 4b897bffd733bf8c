"""The fields that dense and sparse pushes share."""

from typing import Annotated, Any

from pydantic import Field
from pydantic.json_schema import SkipJsonSchema

from paramserver.protocol.arrays import MAX_MAGNITUDE

from .barrier import BarrierTable, JoinNumber, Worker
from .model import Index, NonNegative
from .operation import CheckContext
from .plan import Result
from .refusals import Refusal
from .remainders import Resumable
from .trainable import Trainable


class Push(Resumable):
    """What every push may say. Tables without a barrier ignore `worker` and `round`."""

    worker: Worker | None = None
    round: Index | None = None
    join: JoinNumber = None
    lr: NonNegative | None = Field(None, description="For this step, in place of the optimizer's.")
    lr_scale: NonNegative | None = Field(None, description="Multiplies the rate, for this step.")

    def rate(self, table: Trainable[Any]) -> float | None:
        """The learning rate of this step, or None for the optimizer's own."""
        if self.lr_scale is None:
            return self.lr
        lr: float = table.config.optimizer.lr if self.lr is None else self.lr
        return min(lr * self.lr_scale, MAX_MAGNITUDE)

    def check_round(self, table: Trainable[Any], context: CheckContext) -> None:
        if table.config.barrier is None:
            if self.join is not None and not context.is_whole:
                detail = "this push belongs to a sync round, and the table has left sync mode"
                raise Refusal("run_ended", f"{detail}; open a new communicator")
            return
        if self.worker is None or self.round is None:
            raise Refusal(
                "invalid_input",
                f"its pushes belong to rounds of the barrier {table.config.barrier!r}; send "
                "`worker` and `round`, which `join` tells. If it was async when you opened it, a "
                "sync job or a checkpoint has changed that: stop that job, or open it again",
                barrier=table.config.barrier,
            )
        if context.is_whole:  # A resent push would look too late here. Its owners know its key.
            return
        barrier = table.tables[table.config.barrier]
        assert isinstance(barrier, BarrierTable)
        barrier.check_push(self.worker, self.round, self.join)

    def commit(self, table: Trainable[Any], cost: int) -> int | None:
        """Count this push. Returns the worker to hold it for, or None to apply it now."""
        table.set_so_far = None
        if table.config.mode != "sync":
            return None
        worker = table.holder(self.worker)
        table.held_pushes[worker] += not self.counted
        table.held_cost += cost
        if (lr := self.rate(table)) is not None:
            table.held_rates[worker] = lr
        return worker


class SetIfUnset(Resumable):
    """The fields with which every worker may send its initial weights, and the first one wins."""

    if_unset: bool = Field(False, description="Apply only to a table that was never written.")
    # In one server's part: the start and the length of what was divided.
    whole: SkipJsonSchema[Annotated[list[Index], Field(min_length=2, max_length=2)] | None] = None


def applied(flag: bool) -> Result:
    return {"applied": flag}
