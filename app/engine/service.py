"""An engine with its storage and its background work, from start to stop."""

import asyncio
import logging
from collections.abc import Coroutine
from typing import Any

from ..settings import Settings, usable_memory
from ..storage.checkpoints import CheckpointStore
from ..storage.data_dir import DataDir
from .checkpointing import Checkpointing
from .engine import Engine
from .keeper import Keeper

logger = logging.getLogger("paramserver")


class Service:
    def __init__(self, settings: Settings) -> None:
        self.engine = Engine(usable_memory(), always_sync=settings.fsync == "always")
        self._restore = settings.restore
        self._keeper = None
        if settings.data_dir is not None:
            self._keeper = Keeper(self.engine, DataDir(settings.data_dir), settings.snapshot_after)
        location = settings.checkpoint_location
        store = CheckpointStore(location, settings.keep_checkpoints) if location else None
        self.checkpointing = Checkpointing(self.engine, store, self._keeper)
        self.started = asyncio.Event()

    async def run(self) -> None:
        """Recover, then do the background work until cancelled."""
        if self._keeper:
            await self._keeper.recover()
        if self._restore and (not self._keeper or self._keeper.is_new):
            await self.checkpointing.load(self._restore, None)
        elif self._restore:
            logger.warning("--restore is ignored, since the data directory is not empty")
        self.engine.ready = True
        self.started.set()
        work: list[Coroutine[Any, Any, None]] = [self.engine.keep_time()]
        if self._keeper:
            work += [self._keeper.keep_syncing(), self._keeper.keep_snapshotting()]
        await asyncio.gather(*work)

    async def stop(self, running: asyncio.Task[None]) -> None:
        if not self.started.is_set():
            running.cancel()
        # A snapshot that is under way ends first, and none starts after it.
        async with self.engine.writes_paused():
            self.engine.ready = False
            running.cancel()
            if self._keeper:
                await self._keeper.close()
