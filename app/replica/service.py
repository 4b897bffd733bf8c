"""The service of `serve --follow`."""

import asyncio

from ..engine import Service
from ..engine.service import Standing
from ..settings import Settings
from .follower import Follower
from .source import Source
from .store import Store

_READY_CHECK_SECONDS = 0.02


class ReplicaService(Service):
    def __init__(self, url: str, settings: Settings) -> None:
        super().__init__(settings)
        self._url = url
        self._follower = Follower(Source(url, settings), Store(self.engine), settings)
        self.engine.catalog.remedy_for_missing = (
            "a replica has the dense and sparse tables of its source that match --follow-tables, "
            "each once it is copied"
        )

    def standing(self) -> Standing:
        return Standing("replica", self._follower.lag_seconds(), self._url, self._follower.error())

    async def run(self) -> None:
        with self._starting():
            work = [self._follower.run(), self._open_when_caught_up(), *self._background()]
        await asyncio.gather(*work)

    async def _open_when_caught_up(self) -> None:
        while self._follower.lag_seconds() is None:  # noqa: ASYNC110
            await asyncio.sleep(_READY_CHECK_SECONDS)
        self.engine.ready = True
        self.started.set()
