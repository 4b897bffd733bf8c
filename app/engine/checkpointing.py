"""Saving the running tables under a name, and putting saved ones in their place."""

import asyncio
import errno
import logging
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from functools import partial
from typing import Any, TypeVar

import xxhash

from ..storage import Damaged, images
from ..storage.checkpoints import CheckpointStore, summary
from ..storage.images import Saved
from ..storage.manifest import Manifest
from ..tables.base import Result, Table
from ..tables.refusals import Refusal
from .catalog import new_epoch
from .engine import Engine
from .keeper import Keeper
from .retries import Memo, RetryKey, shape_of

T = TypeVar("T")
logger = logging.getLogger("paramserver")

# Up to this size, the tables being replaced stay in memory until their successors are complete.
_SMALL_ENOUGH_TO_KEEP = 128 << 20
_REPLAYED = {"replayed": True}


@contextmanager
def _as_refusals() -> Iterator[None]:
    try:
        yield
    except Refusal:
        raise
    except Damaged as error:
        raise Refusal("damaged_checkpoint", f"{error}. Use another checkpoint") from None
    except Exception as error:  # Each kind of bucket has errors of its own.
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise Refusal("disk_full", f"{error.strerror}; make room, and try again") from None
        logger.warning("checkpoint storage failed: %r", error)
        detail = f"checkpoint storage failed ({type(error).__name__}); the server's log says more"
        raise Refusal("storage_unavailable", detail) from None


class Checkpointing:
    """Each method takes the request's retry key, and does its work once for it."""

    def __init__(
        self, engine: Engine, store: CheckpointStore | None, keeper: Keeper | None
    ) -> None:
        self._engine = engine
        self._optional_store = store
        self._keeper = keeper
        self._one_at_a_time = asyncio.Lock()
        self._newest: datetime | None = None

    def seconds_since_save(self) -> float | None:
        return (datetime.now(UTC) - self._newest).total_seconds() if self._newest else None

    async def note_newest(self) -> None:
        with suppress(Refusal):
            times = [entry["created"] for entry in await self.listing() if "created" in entry]
            self._newest = datetime.fromisoformat(times[-1]) if times else None

    async def listing(self) -> list[Result]:
        return [] if self._optional_store is None else await _blocking(self._store.listing)

    async def verify(self, name: str) -> Result:
        async with self._one_at_a_time:
            saved = await _blocking(self._store.open, name)
            await _blocking(images.verify, saved, self._engine.share)
        return summary(name, saved.top.manifest)

    async def save(
        self,
        name: str,
        base: str | None,
        meta: Any,
        key: RetryKey | None,
        save_shares: Callable[[str, str | None], Awaitable[list[str]]] | None = None,
    ) -> Result:
        """In a cluster, `save_shares` has every server save, and gives their images' ids."""
        # The key goes in the manifest, so that it is remembered exactly when the save succeeded.
        header = {"meta": meta, "key": key and str(key)}
        async with self._one_at_a_time:
            if (existing := await _blocking(self._store.find, name)) is not None:
                if key and existing.manifest.key == str(key):
                    return summary(name, existing.manifest) | _REPLAYED
                detail = f"there is a checkpoint {name!r} already; use another name, or delete it"
                raise Refusal("checkpoint_exists", detail)
            async with self._engine.writes_paused():
                if save_shares is None:
                    saved = await self._write(name, base, **header)
                else:
                    ids = await save_shares(name, base)
                    saved = await _blocking(self._store.publish, name, ids, **header)
            self._newest = datetime.fromisoformat(saved.created)
            logger.info("saved checkpoint %r, of %d bytes", name, saved.size)
            try:
                await _blocking(self._store.prune)
            except Refusal as refusal:
                logger.warning("old checkpoints were not deleted: %s", refusal.detail)
        return summary(name, saved)

    async def delete(self, name: str, key: RetryKey | None) -> Result:
        async with self._one_at_a_time:
            result, shape = {"deleted": name}, shape_of("delete", name)
            if key and self._engine.retries.find(key, shape):
                return result | _REPLAYED
            await _blocking(self._store.delete, name)
            logger.info("deleted checkpoint %r", name)
            await self.note_newest()
            if key:
                self._engine.retries.remember(key.client, Memo(key.number, shape, [result]))
        return result

    async def save_share(self, name: str, base: str | None) -> Result:
        """This server's share of a cluster's checkpoint. Writes must be paused."""
        return {"id": (await self._write(name, base)).id}

    def loaded_before(self, name: str, key: RetryKey | None) -> Result | None:
        if key and (memo := self._engine.retries.find(key, shape_of("load", name))):
            assert isinstance(memo.results, list)
            return memo.results[0] | _REPLAYED
        return None

    async def check_load(self, name: str, restoring: bool) -> Result:
        """Refuse now what a load would, so that no server of a cluster loads alone."""
        if restoring and not all(t.is_as_loaded for t in self._engine.catalog.tables.values()):
            raise Refusal("table_in_use", "it has tables that were written", written=True)
        self._check_fit(await _blocking(self._store.open, name))
        return await self.verify(name)

    async def load(
        self,
        name: str,
        key: RetryKey | None,
        epoch: str | None = None,
        first: Callable[[], Awaitable[None]] | None = None,
    ) -> Result:
        """Servers that are given the same `epoch` agree on it. `first` runs with writes paused."""
        async with self._one_at_a_time:
            if replayed := self.loaded_before(name, key):
                return replayed
            saved = await _blocking(self._store.open, name)
            result = summary(name, saved.top.manifest)
            remembered = [[*key, shape_of("load", name), [result]]] if key else []
            async with self._engine.writes_paused():
                if first is not None:
                    await first()
                await self._replace(
                    saved, partial(self._install, saved, epoch or new_epoch(), remembered)
                )
        logger.info("loaded checkpoint %r", name)
        if self._keeper is not None:
            await self._keeper.sweep()
        return result

    @property
    def _store(self) -> CheckpointStore:
        if self._optional_store is None:
            alone = self._engine.share.servers == 1
            raise Refusal(
                "no_checkpoint_dir",
                "this server has nowhere to keep checkpoints; start it with --checkpoint-dir "
                + ("or --data-dir" if alone else "on a disk or in a bucket that all servers share"),
            )
        return self._optional_store

    async def _write(self, name: str, base: str | None, **header: Any) -> Manifest:
        # A checkpoint must not be ahead of the log, or later deltas would miss writes.
        await self._engine.durability.sync()
        tables, share = self._engine.catalog.site
        return await _blocking(self._store.save, name, tables, base, share, **header)

    async def _replace(self, saved: Saved, install: Callable[[], Awaitable[None]]) -> None:
        engine, live = self._engine, self._engine.catalog.tables
        replaced = [name for name in saved.top.manifest.tables if name in live]
        self._check_fit(saved)
        if sum(live[name].stats()["bytes"] for name in replaced) <= _SMALL_ENOUGH_TO_KEEP:
            await install()
            return
        # There may be no memory for both, so make sure of the files, then free the old first.
        await _blocking(images.verify, saved, engine.share)
        engine.ready = False
        try:
            for name in replaced:
                _retire(live.pop(name))
            await install()
        except Refusal as refusal:
            if self._keeper is None:
                refusal = refusal.within("the old tables are gone, and the load broke off")
            else:
                await self._keeper.recover()  # If this fails too, the server stays not ready.
            engine.ready = True
            raise refusal from None
        engine.ready = True

    async def _install(self, saved: Saved, epoch: str, remembered: list[list[Any]]) -> None:
        live = self._engine.catalog.tables
        loaded = await _blocking(images.load, saved, self._engine.catalog.site)
        for table in loaded.values():
            table.branch(xxhash.xxh64_hexdigest(f"{epoch}/{table.name}".encode()))
        retries = self._engine.retries.dump() + remembered
        if self._keeper is not None:
            # The checkpoint may be deleted later, so the data directory needs its own copy.
            with _as_refusals():
                await self._keeper.snapshot(live | loaded, retries)
        for name in loaded.keys() & live.keys():
            _retire(live[name])
        live.update(loaded)
        self._engine.memory.forget()
        self._engine.retries.restore(retries)

    def _check_fit(self, checkpoint: Saved) -> None:
        self._engine.memory.check_load(checkpoint)
        live, saved = self._engine.catalog.tables, checkpoint.top.manifest.tables
        staying = [table for name, table in live.items() if name not in saved]
        for table in staying:
            for kind, name in table.config.references().items():
                config = saved[name].config if name in saved else {"kind": kind}
                if config["kind"] != kind or (
                    config.get("staleness") and "mode" in dict(table.config)
                ):
                    detail = f"table {table.name!r} needs {name!r} as it is now; drop that first"
                    raise Refusal("table_in_use", detail)


def _retire(table: Table[Any]) -> None:
    detail = f"table {table.name!r} was replaced from a checkpoint during the wait; call `join`"
    table.interrupt(Refusal("barrier_dropped", detail))


async def _blocking(work: Callable[..., T], *arguments: Any, **options: Any) -> T:
    with _as_refusals():
        return await asyncio.to_thread(work, *arguments, **options)
