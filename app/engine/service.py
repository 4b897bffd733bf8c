"""An engine with its storage and its background work, from start to stop."""

import asyncio
import logging
from collections.abc import Awaitable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Literal, NamedTuple, Protocol

from paramserver.protocol.layout import LEAD, SPARE, Layout
from paramserver.protocol.retry_keys import RetryKey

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
from .checkpoint_timer import CheckpointTimer
from .engine import Engine, Execution, Reserve
from .persistence import Persistence
from .purging import purge
from .save_requests import LoadOptions, Save
from .saving import CheckpointManager
from .timeouts import run_timers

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
            if not settings.is_paired:
                directory.leave_pair()
            self._persistence = Persistence(self.engine, directory, settings.snapshot_after)
        location, keep = settings.checkpoint_location, settings.keep_checkpoints
        fence = self._fence if settings.is_paired else None
        store = CheckpointStore(location, keep, settings.full_every, fence) if location else None
        self.timer = None
        if settings.checkpoint_every is not None and settings.share.rank == LEAD:
            self.timer = CheckpointTimer(settings.checkpoint_every, settings.full_every)
        self.checkpoint_manager = CheckpointManager(self.engine, store, self._persistence)
        self.engine.purge = partial(purge, self.erase_history, self.checkpoint_manager)
        self.executor: Executor = self.engine
        self.checkpoints: Checkpoints = self.checkpoint_manager
        self.started = asyncio.Event()
        self._recovered = False
        self._loop: asyncio.AbstractEventLoop | None = None  # once its threads have started
        self._upkeep: asyncio.Task[None] | None = None

    async def run(self) -> None:
        """Recover, then do the background work until cancelled."""
        await self.recover()
        await self.open()

    async def recover(self) -> None:
        with self._starting():
            if self._persistence:
                await self._persistence.recover()
        self._recovered = True

    async def follow_from(self, snapshot: Path) -> None:
        """For a standby: take its primary's snapshot, and replay records until `serve`."""
        assert self._persistence is not None
        async with self.checkpoint_manager.paused_for_load():
            with self._starting():
                await self._persistence.replace(snapshot)
        self._recovered = self.engine.catalog.is_replaying = True
        self._start_upkeep(self._persistence)

    async def open(self) -> None:
        """Make the checks of a start, restore if told to, and serve."""
        await self._check_peers()
        # A server that has tables must come back even while its bucket is down.
        if self._location_is_untried and not self.engine.catalog.tables:
            await self.checkpoint_manager.try_location(must_work=True)
            self._location_is_untried = False
        if self._checkpoint_to_restore and (not self._persistence or self._persistence.is_new):
            await self._restore(self._checkpoint_to_restore)
        elif self._checkpoint_to_restore:
            logger.warning("--restore is ignored, since the data directory is not empty")
        await self.serve()

    async def serve(self) -> None:
        self.engine.ready = True
        self.started.set()
        await asyncio.gather(*self._background())

    async def erase_history(self) -> None:
        """Return once no data directory of this rank holds what has been deleted so far."""
        if self._persistence is not None:
            await self._persistence.erase_history()
        await self.engine.replication.erase_history()

    def check_ready(self) -> None:
        self.engine.check_ready()

    def standing(self) -> Standing:
        return Standing("spare" if self.engine.share.rank == SPARE else "primary")

    def layout(self) -> Layout:
        return self.engine.settings.layout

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

    async def stop(self, running: asyncio.Task[None] | None) -> None:
        self.checkpoint_manager.is_stopped = True
        if running and not self.started.is_set():
            running.cancel()
        # A load that is under way ends first, and a snapshot is given up.
        async with self.checkpoint_manager.paused_without_snapshots():
            self.engine.ready = False
            for task in filter(None, [running, self._upkeep]):
                task.cancel()
            if self._persistence:
                await self._persistence.close()

    @contextmanager
    def _starting(self) -> Iterator[None]:
        """Recover inside. First it starts every thread that writes, syncs and snapshots need."""
        try:
            if self._loop is None:
                self._loop = asyncio.get_running_loop()
                self.engine.scheduler.start()
                self.engine.rewrites.start()
                snapshots.threads()
                self._loop.set_default_executor(started_pool(min(32, usable_cpus() + 4), "storage"))
            yield
        except MemoryError:
            detail = f"the server ran out of memory while recovering; {address_space.remedy()}"
            raise Refusal("out_of_memory", f"{detail}. Its data directory is intact") from None

    def _start_upkeep(self, persistence: Persistence) -> asyncio.Task[None]:
        """A standby has begun it already."""
        self._upkeep = self._upkeep or asyncio.create_task(persistence.keep_up())
        return self._upkeep

    def _fence(self) -> None:
        """From a thread. Only the primary changes checkpoints, and never ahead of its standby."""
        assert self._loop is not None
        asyncio.run_coroutine_threadsafe(self.engine.replication.confirm(), self._loop).result()

    async def _check_peers(self) -> None:
        return None

    async def _restore(self, name: str) -> None:
        await self.checkpoint_manager.load(name, LoadOptions(), None)

    def _background(self) -> list[Awaitable[None]]:
        work: list[Awaitable[None]] = [run_timers(self.engine), self.checkpoint_manager.start()]
        if self._location_is_untried:
            work.append(self.checkpoint_manager.try_location(must_work=False))
        if self.timer:
            work.append(self.timer.run(self.checkpoints, self.engine.catalog))
        if self._persistence:
            work.append(self._start_upkeep(self._persistence))
        return work
