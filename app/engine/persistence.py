"""Keeps an engine's state in its data directory: recovery, snapshots and syncing."""

import asyncio
import logging
import time
from contextlib import suppress
from datetime import datetime
from typing import Any

from paramserver.protocol.keys import RetryKey

from ..storage import Damaged, snapshots
from ..storage.data_dir import DataDir
from ..storage.log import Log
from ..storage.snapshots import Tables
from ..tables.refusals import Refusal
from .calls import from_record
from .catalog import RecordTransaction
from .engine import SHUTTING_DOWN, Engine
from .transactions import Transactions

logger = logging.getLogger("paramserver")

_SYNC_SECONDS = 0.5
_CHECK_SECONDS = 0.05
_RETRY_SECONDS = 5.0
# Replaying a record takes about as long as replaying this many bytes, however small it is.
_RECORD_WEIGHT = 16_384


class Persistence:
    def __init__(self, engine: Engine, directory: DataDir, snapshot_after: int) -> None:
        self._engine = engine
        self._directory = directory
        self._snapshot_after = snapshot_after
        self._replayed = 0  # of the log's records, those that wrote to tables

    @property
    def is_new(self) -> bool:
        """Whether recovery found that no table was ever written to the directory."""
        return self._directory.generation == 0 and self._replayed == 0

    async def recover(self) -> None:
        """Load the snapshot, then replay the log through the engine."""
        engine, catalog = self._engine, self._engine.catalog
        engine.log_writer.start()
        await engine.log_writer.switch(None)
        catalog.tables.clear()
        snapshot, log = await asyncio.to_thread(self._directory.open)
        catalog.tables.update(
            await asyncio.to_thread(snapshots.load_snapshot, snapshot, catalog.context)
        )
        made = datetime.fromisoformat(snapshot.manifest.created).timestamp()
        engine.idempotency.restore(snapshot.manifest.retries, made)
        catalog.transactions = Transactions.parse(snapshot.manifest.transactions)
        catalog.is_replaying = True
        await self._replay(log)
        catalog.is_replaying = False
        engine.memory.forget()
        if catalog.tables:
            logger.info(
                "recovered %d tables, and %d logged writes", len(catalog.tables), self._replayed
            )
        for table in catalog.tables.values():
            table.interrupt(SHUTTING_DOWN)  # Those callers are gone, and timeouts start afresh.
        await asyncio.to_thread(self._directory.discard_unfinished)
        await engine.log_writer.switch(log)
        await self._note_size()
        await self.sweep()

    async def sync_periodically(self) -> None:
        while True:
            await asyncio.sleep(_SYNC_SECONDS)
            with suppress(Refusal):  # The log now has a fault, which a snapshot mends.
                await self._engine.log_writer.sync()

    async def snapshot_when_due(self) -> None:
        while True:
            await asyncio.sleep(_CHECK_SECONDS)
            if not self._wants_snapshot():
                continue
            start = time.monotonic()
            try:
                async with self._engine.writes_paused():
                    catalog = self._engine.catalog
                    await self.advance(await self.stage(catalog.tables, catalog.transactions))
                logger.info("wrote a snapshot; writes waited %.1f s", time.monotonic() - start)
            except OSError as error:
                logger.warning("no snapshot could be written, so the log keeps growing: %s", error)
                # Each attempt pauses writes, so wait much longer than it took.
                await asyncio.sleep(_RETRY_SECONDS + 10 * (time.monotonic() - start))
            await self.sweep()

    async def stage(self, tables: Tables, transactions: Transactions, *keys: list[Any]) -> Log:
        """Write a snapshot, with these retry keys added. Writes must be paused until it is used."""
        retries, state = [*self._engine.idempotency.dump(), *keys], transactions.model_dump()
        stage = self._directory.stage
        return await asyncio.to_thread(stage, tables, retries=retries, transactions=state)

    async def advance(self, staged: Log) -> None:
        """Make the staged snapshot the state on disk, or else discard it."""
        try:
            await asyncio.to_thread(self._directory.advance, staged)
        except OSError:
            await self.discard(staged)
            raise
        await self._engine.log_writer.switch(staged)

    async def discard(self, staged: Log) -> None:
        staged.close()
        await asyncio.to_thread(self._directory.discard_unfinished)

    async def sweep(self) -> None:
        await asyncio.to_thread(self._directory.sweep)

    async def close(self) -> None:
        await self._engine.log_writer.sync()
        await self._note_size()
        await self._engine.log_writer.switch(None)
        self._directory.close()

    async def _note_size(self) -> None:
        if (log := self._engine.log_writer.log) is not None:
            with suppress(OSError):  # A full disk must not stop a start.
                await asyncio.to_thread(log.sync)
                await asyncio.to_thread(self._directory.note_size, log)

    def _wants_snapshot(self) -> bool:
        log = self._engine.log_writer.log
        if log is None or log.fault is not None:
            return log is not None
        weight = log.size + _RECORD_WEIGHT * log.records
        # A log smaller than the tables is quicker to replay than they are to write again.
        return weight >= self._snapshot_after and weight >= self._engine.catalog.bytes_used()

    async def _replay(self, log: Log) -> None:
        self._replayed, last_write = 0, log.path.stat().st_mtime
        for record in log.read():
            self._replayed += any(each["op"] != RecordTransaction.op for each in record["ops"])
            key = record["key"] and RetryKey(*record["key"])
            try:
                commit = await self._engine.commit_directly(from_record(record["ops"]), key)
            except (Refusal, KeyError) as error:
                place = f"{log.path}, record {log.records}"
                raise Damaged(f"{place}: this server cannot replay it: {error}") from None
            if key:
                self._engine.idempotency.set_time(key.client, record.get("time", last_write))
            await commit.done
            await asyncio.sleep(0)  # for /healthz, and for a signal to stop
