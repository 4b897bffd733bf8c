"""The handle of a global step."""

from typing import NamedTuple

from .._modes import Mode, call
from .._types import GlobalStepConfig, GlobalStepStats
from ..protocol.splitting import to_every_server
from .base import Table
from .operation import Operation


class Progress(NamedTuple):
    """What `GlobalStep.advance` returns.

    Attributes:
        step: The steps that all trainers have counted so far.
        factor: What the schedule now multiplies learning rates by.
    """

    step: int
    factor: float


class GlobalStep(Table[Mode]):
    """A count of steps, shared by all trainers, that drives a learning-rate schedule."""

    config: GlobalStepConfig
    stats: "call[[], GlobalStepStats]"

    @call
    async def advance(self, steps: int = 1) -> Progress:
        """Add `steps` to the shared count.

        Returns:
            The new count, and the schedule's factor at it.
        """
        return await self._run(self._advance(steps))

    def _advance(self, steps: int) -> Operation[Progress]:
        return Operation(
            "push_global_step",
            {"steps": steps},
            lambda reply: Progress(reply["step"], reply["factor"]),
            writes=True,
            splitter=to_every_server,
        )
