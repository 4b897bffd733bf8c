"""The global step: a count that all trainers add to, and the schedule that reads it."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Literal, Self

from pydantic import Field, SerializeAsAny

from paramserver.protocol.arrays import MAX_MAGNITUDE

from .base import Table, TableConfig, kind
from .model import Index, Name
from .operation import Operation, public
from .plan import Plan, Result
from .remainders import Resumable
from .schedules import SCHEDULES, Schedule

_LAST_STEP = 2**53


class GlobalStepConfig(TableConfig):
    kind: Literal["global_step"] = "global_step"
    schedule: Annotated[SerializeAsAny[Schedule], SCHEDULES.validator()]
    barrier: Name | None = Field(None, description="Count each of its rounds as a step.")
    examples = {"step": {"schedule": {"type": "exponential", "gamma": 0.5}}}

    def references(self) -> dict[str, str]:
        return {"barrier": self.barrier} if self.barrier else {}


@kind(GlobalStepConfig)
class GlobalStepTable(Table[GlobalStepConfig]):
    step = 0

    @property
    def factor(self) -> float:
        try:
            return min(self.config.schedule.factor(self.step), MAX_MAGNITUDE)
        except OverflowError:
            return MAX_MAGNITUDE

    def add(self, steps: int) -> None:
        self.step = min(self.step + steps, _LAST_STEP)

    def rejoin(self, stats: Result) -> None:
        self.step = stats["step"]

    @classmethod
    def close_round(
        cls, tables: Sequence[Self], workers: Sequence[int], factors: Mapping[str, float]
    ) -> Plan:
        for table in tables:
            table.version += 1
            table.add(1)
        return Plan()

    def state(self, with_open_round: bool) -> Result:
        return super().state(with_open_round) | {"step": self.step}

    def restore(self, state: Result) -> None:
        super().restore(state)
        self.step = state["step"]

    def stats(self) -> Result:
        return super().stats() | {"step": self.step, "factor": self.factor}


@public
class PushGlobalStep(Resumable, Operation[GlobalStepTable]):
    """Add to the count of steps."""

    op = "push_global_step"
    target = GlobalStepTable
    writes = True
    reply = {"step": int, "factor": float}
    example = {"steps": 1}
    example_table = "step"

    steps: Index = 1

    def plan(self, table: GlobalStepTable) -> Plan:
        table.add(0 if self.counted else self.steps)
        result = {"step": table.step, "factor": table.factor}
        return Plan(result=lambda: result)
