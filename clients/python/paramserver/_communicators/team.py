"""The workers that take a checkpoint together."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from .._tables.barrier import Barrier
from .._tables.operation import Operation, no_result
from ..protocol.splitting import to_every_server


@dataclass(frozen=True)
class Team:
    workers: int = 1
    timeout: float = 600.0
    barrier: Barrier[Any] | None = None  # of a sync run

    @classmethod
    def of(cls, workers: int, barrier_config: Mapping[str, Any] | None) -> Self:
        return cls(workers, (barrier_config or {}).get("timeout") or cls.timeout)

    async def members(self) -> list[int]:
        """Sorted. Only a barrier knows who has finished and left."""
        if self.barrier is None:
            return list(range(self.workers))
        description = await self.barrier._session.request("GET", self.barrier._path)
        return list(description["stats"]["members"])

    async def keep_alive(self) -> None:
        """A silent run could be taken over. Arriving again at a closed round changes nothing."""
        if (barrier := self.barrier) is not None and barrier.round:
            fields = (await barrier._arrival(brief=True)).fields | {"round": barrier.round - 1}
            await barrier._run(Operation("barrier", fields, no_result, splitter=to_every_server))
