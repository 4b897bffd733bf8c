"""The config of a barrier."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from paramserver.protocol.layout import LEAD, Share

from ..base import TableConfig
from ..model import Count, Index

MAX_WORKERS = 65_536
MEMBER_BYTES = 128
Worker = Annotated[int, Field(ge=0, lt=MAX_WORKERS)]
Workers = Annotated[int, Field(ge=1, le=MAX_WORKERS)]
JoinNumber = Annotated[
    Index | None, Field(description="From `join`. It is refused once the worker has joined again.")
]


class BarrierConfig(TableConfig):
    kind: Literal["barrier"] = "barrier"
    workers: Workers
    timeout: float = Field(600.0, gt=0, le=1e7, description="Seconds from the first arrival.")
    on_timeout: Literal["error", "continue"] = "error"
    min_workers: Count = 1
    staleness: Index = Field(0, description="Rounds that a worker may run ahead of the slowest.")
    run_fields = ("workers", "timeout", "on_timeout", "min_workers")
    examples = {"round": {"workers": 1}}

    @model_validator(mode="after")
    def _can_be_met(self) -> Self:
        if self.min_workers > self.workers:
            raise ValueError(f"min_workers is above workers, which is {self.workers}; lower it")
        return self

    def home(self, share: Share) -> int | None:
        return LEAD

    def overhead(self) -> int:
        return super().overhead() + MEMBER_BYTES * self.workers
