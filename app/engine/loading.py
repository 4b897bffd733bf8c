"""Replacing running tables with saved ones, in two steps of which the first can be undone."""

import time
from typing import Any

import xxhash

from paramserver.protocol.retry_keys import RetryKey

from ..storage import snapshots
from ..storage.checkpoints import summary
from ..storage.log import Log
from ..storage.snapshots import SnapshotSet
from ..tables.base import Table, TableConfig
from ..tables.plan import Result
from ..tables.refusals import Refusal
from .engine import Engine
from .idempotency import KeyRecord, shape_of
from .persistence import Persistence
from .progress import Progress, Stage, UnderWay
from .storage_calls import in_thread, storage_errors
from .transactions import Transactions

# Up to this size, the tables being replaced stay in memory until their successors are complete.
_SMALL_ENOUGH_TO_KEEP = 128 << 20


def load_result(name: str, saved: SnapshotSet) -> Result:
    return summary(name, saved.top.manifest) | {"tables": sorted(saved.chosen.values())}


class Load:
    """Call `stage`, then `commit` or `discard`, with writes paused throughout."""

    def __init__(
        self,
        engine: Engine,
        persistence: Persistence | None,
        name: str,
        saved: SnapshotSet,
        epoch: str,
        key: RetryKey | None,
        under_way: UnderWay,
    ) -> None:
        """Servers that are given the same `epoch` agree on each table's."""
        self._engine, self._persistence = engine, persistence
        self._saved, self._epoch, self._key = saved, epoch, key
        self._under_way, self._progress = under_way, Progress("load", name)
        self.result = load_result(name, saved)
        self._shape = shape_of("load", name)
        self._tables: dict[str, Table[Any]] | None = None
        self._log: Log | None = None
        self._was_ready, self._old_are_freed = engine.ready, False

    async def stage(self, afterwards: Transactions) -> None:
        """Do all that can fail for want of memory, disk or sound files."""
        self._afterwards = afterwards
        with self._under_way.showing(self._progress):
            await self._stage()

    async def _stage(self) -> None:
        # This reads the shares' manifests, which must not happen on the event loop.
        await in_thread(snapshots.bytes_needed, self._saved, self._engine.share)
        self._check_fit()
        self._engine.replication.before_load()
        if sum(table.stats()["bytes"] for table in self._old()) > _SMALL_ENOUGH_TO_KEEP:
            # There may be no memory for both, so make sure of the files, then free the old first.
            await in_thread(snapshots.verify, await self._counted("verifying"), self._engine.share)
            if self._persistence is None:  # Nothing could bring them back.
                return
            self._free_old()
        try:
            await self._build()
        except Refusal:
            await self.discard()
            raise

    async def commit(self) -> None:
        engine = self._engine
        try:
            if self._tables is None:
                self._free_old()
                with self._under_way.showing(self._progress):
                    await self._build()
            if self._persistence is not None and self._log is not None:
                with storage_errors():
                    await self._persistence.advance(self._log)
        except Refusal as refusal:
            await self.discard()
            if self._persistence is None:
                detail = f"the old tables are gone, and the load broke off: {refusal.detail}"
                raise Refusal("storage_unavailable", detail) from None
            raise
        assert self._tables is not None
        for table in self._old():
            _retire(table)
        engine.catalog.tables.update(self._tables)
        engine.catalog.transactions = self._afterwards
        engine.memory.forget()
        if self._key and not engine.idempotency.knows(self._key):
            record = KeyRecord(self._key.number, self._shape, [self.result])
            engine.idempotency.remember(self._key.client, record)
        engine.ready = engine.ready or (self._old_are_freed and self._was_ready)
        await engine.replication.after_load()

    async def discard(self) -> None:
        self._tables = None
        if self._persistence is not None and self._log is not None:
            await self._persistence.discard(self._log)
        if self._old_are_freed:
            if self._persistence is not None:
                await self._persistence.recover()  # If this fails too, the server stays not ready.
            self._engine.ready = self._was_ready

    def _old(self) -> list[Table[Any]]:
        live = self._engine.catalog.tables
        return [live[name] for name in self._saved.chosen.values() if name in live]

    def _free_old(self) -> None:
        self._engine.ready, self._old_are_freed = False, True
        for name in [table.name for table in self._old()]:
            _retire(self._engine.catalog.tables.pop(name))

    async def _counted(self, stage: Stage) -> SnapshotSet:
        return await self._progress.counting(stage, self._saved, self._engine.share)

    async def _build(self) -> None:
        engine, key, saved = self._engine, self._key, await self._counted("reading")
        tables = await in_thread(snapshots.load, saved, engine.catalog.context)
        for old, new in saved.chosen.items():
            tables[new].branch(xxhash.xxh64_hexdigest(f"{self._epoch}/{new}".encode()))
            if saved.weights_only or new != old:  # It is not what any checkpoint has by its name.
                tables[new].next_epoch()
        if self._persistence is not None:
            self._progress.enter("copying")
            is_new = key and not engine.idempotency.knows(key)
            keys = [[*key, self._shape, [self.result], time.time()]] if key and is_new else []
            # The checkpoint may be deleted later, so the data directory needs its own copy.
            with storage_errors():
                everything = engine.catalog.tables | tables
                self._log = await self._persistence.stage(everything, self._afterwards, *keys)
        self._tables = tables

    def _check_fit(self) -> None:
        with storage_errors():
            self._engine.memory.check_load(self._saved)
            loaded = {c.name: c for c in map(self._saved.loaded_config, self._saved.chosen)}
        for name, config in loaded.items():
            try:
                config.check_storage(self._engine.catalog.context.disk)
            except Refusal as refusal:
                remedy = "to load it into memory, first create a table of its name there"
                raise Refusal(refusal.code, f"table {name!r}: {refusal.detail}; {remedy}") from None
        configs = {name: table.config for name, table in self._engine.catalog.tables.items()}
        configs |= loaded
        for config in configs.values():
            for kind, name in config.references().items():
                if (config.name in loaded) == (name in loaded) or _suits(
                    configs.get(name), kind, config
                ):
                    continue
                if name in loaded:
                    detail = f"table {config.name!r} needs {name!r} as it is now; drop that first"
                else:
                    detail = (
                        f"table {config.name!r} cannot share {name!r} as it is now; `rename` that"
                    )
                raise Refusal("table_in_use", detail)


def _suits(named: TableConfig | None, kind: str, config: TableConfig) -> bool:
    if named is None or named.kind != kind:
        return False
    return not (dict(named).get("staleness") and "mode" in dict(config))


def _retire(table: Table[Any]) -> None:
    detail = f"table {table.name!r} was replaced from a checkpoint during the wait; call `join`"
    table.interrupt(Refusal("barrier_dropped", detail))
