"""Saving the running tables under a name, and putting saved ones in their place."""

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, asynccontextmanager, nullcontext, suppress
from datetime import UTC, datetime
from typing import Any

from paramserver.protocol.layout import LEAD
from paramserver.protocol.retry_keys import RetryKey

from ..storage import snapshots
from ..storage.checkpoints import CheckpointStore, Destination, summary
from ..storage.cuts import Cut
from ..storage.manifest import Manifest
from ..storage.snapshots import SnapshotSet
from ..tables.plan import Result
from ..tables.refusals import Refusal
from . import selection
from .calls import Call
from .catalog import RecordTransaction, new_epoch
from .engine import SHUTTING_DOWN, Engine
from .idempotency import KeyRecord, shape_of
from .loading import Load
from .pacing import pause_for_cut, write_paced
from .persistence import Persistence
from .progress import Progress, UnderWay, bytes_on_disk
from .save_requests import LoadOptions, Save
from .storage_calls import in_thread, storage_errors

logger = logging.getLogger("paramserver")

_REPLAYED = {"replayed": True}
# Unlike a store that is down, these will not pass by themselves.
_WRONG_LOCATION = (FileExistsError, FileNotFoundError, NotADirectoryError, PermissionError)


class CheckpointManager:
    """Each method takes the request's retry key, and does its work once for it."""

    def __init__(
        self, engine: Engine, store: CheckpointStore | None, persistence: Persistence | None
    ) -> None:
        self._engine = engine
        self._optional_store = store
        self._persistence = persistence
        self._one_at_a_time = asyncio.Lock()
        self._newest: datetime | None = None
        self.under_way = UnderWay()
        self.is_stopped = False  # The data directory may then be another service's.

    @property
    def store(self) -> CheckpointStore:
        if self._optional_store is None:
            alone = not self._engine.settings.has_peers and self._engine.share.servers == 1
            raise Refusal(
                "no_checkpoint_dir",
                "this server has nowhere to keep checkpoints; start it with --checkpoint-dir "
                + ("or --data-dir" if alone else "on a disk or in a bucket that all servers share"),
            )
        return self._optional_store

    def seconds_since_save(self) -> float | None:
        return (datetime.now(UTC) - self._newest).total_seconds() if self._newest else None

    async def try_location(self, must_work: bool) -> None:
        """A location that holds checkpoints is of use even if it cannot be written to."""
        try:
            await asyncio.to_thread(self.store.probe)
        except Exception as error:  # Each kind of bucket has errors of its own.
            detail = f"--checkpoint-dir cannot be written to, so saves will fail: {error!r}"
            must_work = must_work and isinstance(error, _WRONG_LOCATION)
            with suppress(Refusal):
                must_work = must_work and not await self.listing()
            if must_work:
                raise Refusal("storage_unavailable", detail) from None
            logger.warning("%s", detail)

    async def start(self) -> None:
        async with self._one_at_a_time:
            await self._discard_unfinished()
            await self._note_newest()

    async def listing(self) -> list[Result]:
        return [] if self._optional_store is None else await in_thread(self.store.listing)

    async def holding(self, table: str) -> list[str]:
        """The checkpoints that may hold rows of this table: also damaged, unfinished and lost."""
        if self._optional_store is None:
            return []
        # A save that has its cut may have written no file yet.
        begun = [each["name"] for each in self.under_way.describe() if each["action"] == "save"]
        begun += self._engine.catalog.transactions.saves
        found = await in_thread(self.store.holding, table)
        seen = self.store.last_seen_with(table) if self._engine.share.rank == LEAD else []
        return sorted({*begun, *found, *seen})

    async def pin(self, name: str, pinned: bool) -> Result:
        async with self._one_at_a_time:
            return await in_thread(self.store.pin, name, pinned)

    async def verify(self, name: str) -> Result:
        share = self._engine.share
        async with self._one_at_a_time:
            with self.under_way.showing(Progress("verify", name)) as progress:
                saved = await in_thread(self.store.open, name)
                saved = await progress.counting("verifying", saved, share)
                await in_thread(snapshots.verify, saved, share)
        return summary(name, saved.top.manifest)

    async def save(
        self,
        save: Save,
        key: RetryKey | None,
        write: Callable[..., Awaitable[Manifest]] | None = None,
    ) -> Result:
        """In a cluster, `write` has every server save its share, and publishes them."""
        name = save.name
        async with self._one_at_a_time:
            await in_thread(self.store.check_name, name)
            if (existing := await in_thread(self.store.find, name)) is not None:
                if key and existing.manifest.key == str(key):
                    return summary(name, existing.manifest) | _REPLAYED
                detail = f"there is a checkpoint {name!r} already; use another name, or delete it"
                raise Refusal("checkpoint_exists", detail)
            if save.base is not None and not await in_thread(self.store.may_build_on, save.base):
                save = save.model_copy(update={"base": None})
            header = {"meta": save.meta, "selection": save.tables, "pinned": save.pin}
            await self._record(saves=sorted({*self._engine.catalog.transactions.saves, name}))
            try:
                # The key goes in the manifest, so that it is remembered exactly if this succeeds.
                saved = await (write or self._save_alone)(save, key=key and str(key), **header)
                self.store.note(name, saved)
            finally:
                await self._discard_unfinished()
            self._newest = datetime.fromisoformat(saved.created)
            logger.info("saved checkpoint %r, of %d bytes", name, saved.size)
            try:
                await in_thread(self.store.prune)
            except Refusal as refusal:
                logger.warning("old checkpoints were not deleted: %s", refusal.detail)
        return summary(name, saved)

    async def open_save(self, save: Save) -> Destination:
        """Do all that needs the store before writes are paused."""
        return await in_thread(self.store.begin, save.name, save.base, self._engine.share)

    async def save_share(
        self, save: Save, place: Destination, pause: AsyncExitStack, **header: Any
    ) -> Manifest:
        """Save this server's tables as they are in this pause of writes, which it ends."""
        engine, loop = self._engine, asyncio.get_running_loop()

        def write() -> Manifest:
            # A checkpoint must not be ahead of the log, or later deltas would miss writes.
            asyncio.run_coroutine_threadsafe(engine.log_writer.sync(), loop).result()
            return cut.write(
                place.folder,
                engine.replication.term,
                base=place.base,
                placement=engine.share.placement,
                **header,
            )

        async with pause:
            tables = selection.to_save(save.tables, engine.catalog.tables)
            cut = Cut(tables, place.previous, with_open_round=False)
            with storage_errors(), self.under_way.showing(Progress("save", save.name)) as progress:
                total = cut.nbytes + bytes_on_disk(tables.values())
                progress.enter("writing", total, lambda: cut.bytes_written)
                return await write_paced(engine, pause, cut, write)

    @asynccontextmanager
    async def paused_for_load(self) -> AsyncIterator[None]:
        async with self.paused_without_snapshots():
            if self.is_stopped:
                raise SHUTTING_DOWN
            yield

    @asynccontextmanager
    async def paused_without_snapshots(self) -> AsyncIterator[None]:
        """A load writes a snapshot of its own."""
        alone = self._persistence.without_snapshots() if self._persistence else nullcontext()
        async with alone, self._engine.writes_paused():
            yield

    async def delete(self, name: str, key: RetryKey | None) -> Result:
        async with self._one_at_a_time:
            result, shape = {"deleted": name}, shape_of("delete", name)
            if key and self._engine.idempotency.find(key, shape):
                return result | _REPLAYED
            if key:
                attempt, exists = f"{key} {name}", await in_thread(self.store.has_files, name)
                was_begun = attempt == self._engine.catalog.transactions.deleting
                if was_begun and not exists:  # A kill came after the removal, before the answer.
                    return result | _REPLAYED
                if exists and not was_begun:
                    await self._record(deleting=attempt)
            await in_thread(self.store.delete, name)
            logger.info("deleted checkpoint %r", name)
            await self._note_newest()
            if key:
                self._engine.idempotency.remember(
                    key.client, KeyRecord(key.number, shape, [result])
                )
        return result

    def loaded_before(self, name: str, key: RetryKey | None) -> Result | None:
        if key and (record := self._engine.idempotency.find(key, shape_of("load", name))):
            assert isinstance(record.results, list)
            return record.results[0] | _REPLAYED
        return None

    def choose(self, saved: SnapshotSet, options: LoadOptions) -> SnapshotSet:
        """What to load of it. No table may be created or changed between this and the load."""
        with storage_errors():
            names = selection.to_load(options, saved, self._engine.catalog.tables)
        return saved._replace(names=names, weights_only=options.weights_only)

    def new_load(self, name: str, saved: SnapshotSet, epoch: str, key: RetryKey | None) -> Load:
        live = {name: table.config for name, table in self._engine.catalog.tables.items()}
        saved = saved._replace(replaced=live)
        return Load(self._engine, self._persistence, name, saved, epoch, key, self.under_way)

    async def load(self, name: str, options: LoadOptions, key: RetryKey | None) -> Result:
        async with self._one_at_a_time:
            if replayed := self.loaded_before(name, key):
                return replayed
            saved = await in_thread(self.store.open, name)
            async with self.paused_for_load():
                load = self.new_load(name, self.choose(saved, options), new_epoch(), key)
                await load.stage(self._engine.catalog.transactions)
                await load.commit()
        await self.after_load(name)
        return load.result

    async def after_load(self, name: str) -> None:
        logger.info("loaded checkpoint %r", name)
        if self._persistence is not None:
            await self._persistence.sweep()

    async def _save_alone(self, save: Save, **header: Any) -> Manifest:
        place = await self.open_save(save)
        return await self.save_share(save, place, await pause_for_cut(self._engine), **header)

    async def _note_newest(self) -> None:
        with suppress(Refusal):
            times = [entry["created"] for entry in await self.listing() if "created" in entry]
            self._newest = datetime.fromisoformat(times[-1]) if times else None

    async def _discard_unfinished(self) -> None:
        """What cannot be removed now is tried again after the next save, and at the next start."""
        if saves := self._engine.catalog.transactions.saves:
            with suppress(Refusal):
                for name in saves:
                    await in_thread(self.store.discard, name)
                await self._record(saves=[])

    async def _record(self, **changes: Any) -> None:
        catalog = self._engine.catalog
        try:
            await self._engine.execute([Call("", RecordTransaction(changes=changes))])
        except Refusal:  # A full data directory must not keep a model from being saved elsewhere.
            catalog.transactions = catalog.transactions.updated(changes)
