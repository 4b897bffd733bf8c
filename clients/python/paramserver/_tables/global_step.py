"""The handle of a global step."""

from typing import NamedTuple

from .._modes import Mode, call
from .._types import GlobalStepConfig, GlobalStepStats
from ..protocol.splitting import to_every_server
from .base import Operation, Table


class Progress(NamedTuple):
    """The steps that all trainers have made, and what learning rates are now multiplied by."""

    step: int
    factor: float


class GlobalStep(Table[Mode]):
    """A count of steps, shared by all trainers, that drives a learning-rate schedule."""

    config: GlobalStepConfig
    stats: "call[[], GlobalStepStats]"

    @call
    async def advance(self, steps: int = 1) -> Progress:
        """Add to the count."""
        return await self._run(self._advance(steps))

    def _advance(self, steps: int) -> Operation[Progress]:
        return Operation(
            "push_global_step",
            {"steps": steps},
            lambda reply: Progress(reply["step"], reply["factor"]),
            writes=True,
            splitter=to_every_server,
        )
