"""A run: the time for which one set of sync communicators uses a barrier."""

from dataclasses import dataclass, field
from typing import Literal, Self

from pydantic import Field

from ..model import Count, Model
from ..plan import Result
from .config import BarrierConfig, Workers


class RunOptions(Model):
    """What a new run sets in the barrier's config. What is left out stays as it is."""

    workers: Workers
    timeout: float | None = Field(None, gt=0, le=1e7)
    on_timeout: Literal["error", "continue"] | None = None
    min_workers: Count | None = None

    def applied_to(self, config: BarrierConfig) -> BarrierConfig:
        kept = config.model_dump() | {"min_workers": min(config.min_workers, self.workers)}
        return BarrierConfig.parse(kept | self.model_dump(exclude_none=True))


@dataclass
class Run:
    id: str
    joined: set[int] = field(default_factory=set)
    finished: set[int] = field(default_factory=set)  # left with their work done
    # Still finishing the run before this one. When they leave, they stay members.
    returning: set[int] = field(default_factory=set)

    def successor(self) -> "Run":
        """It keeps the id, since the workers that are still finishing use that."""
        return Run(self.id, returning=self.joined)

    def state(self) -> Result:
        return {name: own if name == "id" else sorted(own) for name, own in vars(self).items()}

    @classmethod
    def restored(cls, state: Result) -> Self:
        return cls(state["id"], *(set(state[name]) for name in ("joined", "finished", "returning")))
