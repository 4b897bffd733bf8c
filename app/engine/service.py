"""An engine with its storage and its background work, from start to stop."""

import asyncio
import logging
from collections.abc import Coroutine, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, Literal, NamedTuple, Protocol

from paramserver.protocol.keys import RetryKey
from paramserver.protocol.layout import LEAD

from ..resources import usable_cpus
from ..settings import Settings
from ..storage import snapshots
from ..storage.checkpoints import CheckpointStore
from ..storage.data_dir import DataDir
from ..tables.plan import Result
from ..tables.refusals import Refusal
from ..threads import started_pool
from . import address_space
from .calls import Call
from .engine import Engine, Execution, Reserve
from .persistence import Persistence
from .purging import purge
from .save_requests import LoadOptions, Save
from .saving import CheckpointManager
from .timer import CheckpointTimer

logger = logging.getLogger("paramserver")


class Executor(Protocol):
    """Executes a caller's requests: the engine, or in a cluster the forwarder."""

    async def execute(
        self, calls: Sequence[Call], key: RetryKey | None, max_values: int, reserve: Reserve
    ) -> Execution: ...
    async def describe(self, name: str) -> Result: ...
    async def listing(self) -> list[Result]: ...


class Checkpoints(Protocol):
    async def listing(self) -> list[Result]: ...
    async def save(self, save: Save, key: RetryKey | None) -> Result: ...
    async def load(self, name: str, options: LoadOptions, key: RetryKey | None) -> Result: ...
    async def pin(self, name: str, pinned: bool) -> Result: ...
    async def verify(self, name: str) -> Result: ...
    async def delete(self, name: str, key: RetryKey | None) -> Result: ...


class Standing(NamedTuple):
    """A server's role, and how far it is behind the server that it follows."""

    role: Literal["primary", "standby", "replica", "spare"] = "primary"
    lag_seconds: float | None = 0.0  # None until it has first caught up
    follows: str | None = None
    follow_error: str | None = None


class Service:
    def __init__(self, settings: Settings) -> None:
        self.engine = Engine(settings)
        self._checkpoint_to_restore = settings.restore
        self._location_is_untried = settings.checkpoint_dir is not None
        self._persistence = None
        if settings.data_dir is not None:
            directory = DataDir(settings.data_dir, settings.share)
            self._persistence = Persistence(self.engine, directory, settings.snapshot_after)
        location, keep = settings.checkpoint_location, settings.keep_checkpoints
        store = CheckpointStore(location, keep, settings.full_every) if location else None
        self.timer = None
        if settings.checkpoint_every is not None and settings.share.rank == LEAD:
            self.timer = CheckpointTimer(settings.checkpoint_every, settings.full_every)
        self.checkpoint_manager = CheckpointManager(self.engine, store, self._persistence)
        self.engine.purge = partial(purge, self._persistence, self.checkpoint_manager)
        self.executor: Executor = self.engine
        self.checkpoints: Checkpoints = self.checkpoint_manager
        self.started = asyncio.Event()
        self._recovered = False

    async def run(self) -> None:
        """Recover, then do the background work until cancelled."""
        with self._starting():
            if self._persistence:
                await self._persistence.recover()
        self._recovered = True
        await self._check_peers()
        # A server that has tables must come back even while its bucket is down.
        if self._location_is_untried and not self.engine.catalog.tables:
            await self.checkpoint_manager.try_location(must_work=True)
            self._location_is_untried = False
        if self._checkpoint_to_restore and (not self._persistence or self._persistence.is_new):
            await self._restore(self._checkpoint_to_restore)
        elif self._checkpoint_to_restore:
            logger.warning("--restore is ignored, since the data directory is not empty")
        self.engine.ready = True
        self.started.set()
        await asyncio.gather(*self._background())

    def standing(self) -> Standing:
        return Standing()

    async def checkpointing(self) -> Result:
        """The saves and loads that are under way, and how the timer is doing."""
        return self.checkpointing_here()

    def checkpointing_here(self) -> Result:
        rank, running = self.engine.share.rank, self.checkpoint_manager.under_way.describe()
        timer = self.timer and self.timer.describe()
        return {"running": [each | {"rank": rank} for each in running], "timer": timer}

    def release_waiters(self) -> None:
        """Refuse the callers that could wait for ever, so that the server can stop."""
        self.engine.release_waiters()

    async def stop(self, running: asyncio.Task[None]) -> None:
        if not self.started.is_set():
            running.cancel()
        # A load that is under way ends first, and a snapshot is given up.
        async with self.checkpoint_manager.paused_for_load():
            self.engine.ready = False
            running.cancel()
            if self._persistence:
                await self._persistence.close()

    @contextmanager
    def _starting(self) -> Iterator[None]:
        """Recover inside. First it starts every thread that writes, syncs and snapshots need."""
        try:
            self.engine.scheduler.start()
            self.engine.rewrites.start()
            snapshots.threads()
            blocking = started_pool(min(32, usable_cpus() + 4), "storage")
            asyncio.get_running_loop().set_default_executor(blocking)
            yield
        except MemoryError:
            detail = f"the server ran out of memory while recovering; {address_space.remedy()}"
            raise Refusal("out_of_memory", f"{detail}. Its data directory is intact") from None

    async def _check_peers(self) -> None:
        return None

    async def _restore(self, name: str) -> None:
        await self.checkpoint_manager.load(name, LoadOptions(), None)

    def _background(self) -> list[Coroutine[Any, Any, None]]:
        work = [self.engine.run_timers(), self.checkpoint_manager.start()]
        if self._location_is_untried:
            work.append(self.checkpoint_manager.try_location(must_work=False))
        if self.timer:
            work.append(self.timer.run(self.checkpoints, self.engine.catalog))
        if self._persistence:
            work += [self._persistence.sync_periodically(), self._persistence.snapshot_when_due()]
        return work
