"""Keeps an engine's state in its data directory: recovery, snapshots and syncing."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Iterable
from contextlib import AsyncExitStack, asynccontextmanager, closing, suppress
from datetime import datetime
from functools import cache, partial
from pathlib import Path
from typing import Any

from ..storage import Damaged, snapshots
from ..storage.cuts import Cut
from ..storage.data_dir import DataDir, Logged
from ..storage.log import Log
from ..storage.snapshots import Tables
from ..tables.refusals import Refusal
from ..tables.views import Abandoned
from .catalog import RecordTransaction
from .engine import Engine
from .pacing import pause_for_cut, write_paced
from .replay import end_replay, replay
from .storage_calls import in_thread
from .transactions import Transactions

logger = logging.getLogger("paramserver")

_SYNC_SECONDS = 0.5
_CHECK_SECONDS = 0.05
_RETRY_SECONDS = 5.0
_TIDY_SECONDS = 1.0
# With so much of the rows' bytes stale, a snapshot begins; and with so much, writes wait for it.
_STALE, _MOST_STALE, _LEAST_ROW_BYTES = 0.3, 0.55, 16 << 20
# Replaying a record takes about as long as replaying this many bytes, however small it is.
_RECORD_WEIGHT = 16_384


class Persistence:
    def __init__(self, engine: Engine, directory: DataDir, snapshot_after: int) -> None:
        self._engine = engine
        self._directory = directory
        engine.catalog.context = engine.catalog.context._replace(disk=directory.rows)
        self._snapshot_after = snapshot_after
        self.is_recovering = False
        self._replayed = 0  # of the log's records, those that wrote to tables
        self._one_at_a_time = asyncio.Lock()
        self._cut: Cut | None = None  # of the snapshot under way
        self._waiting = 0  # those for which it gives way
        self._cuts = 0  # made since the start
        self._history_starts_at = 0  # the cut before which the files in use hold nothing

    @property
    def is_new(self) -> bool:
        """Whether recovery found that no table was ever written to the directory."""
        return self._directory.generation == 0 and self._replayed == 0

    async def recover(self) -> None:
        """Load the snapshot, then replay the log through the engine."""
        engine, catalog = self._engine, self._engine.catalog
        self.is_recovering = True
        engine.log_writer.start()
        await engine.log_writer.switch(None)
        catalog.tables.clear()
        await asyncio.to_thread(self._directory.rows.start_recovery)
        snapshot, log, next_log = await asyncio.to_thread(self._directory.open)
        catalog.start_from(
            Transactions.parse(snapshot.manifest.transactions), self._directory.share
        )
        catalog.tables.update(
            await asyncio.to_thread(snapshots.load_snapshot, snapshot, catalog.context)
        )
        await asyncio.to_thread(self._directory.rows.end_recovery)
        made = datetime.fromisoformat(snapshot.manifest.created).timestamp()
        engine.idempotency.restore(snapshot.manifest.retries, made)
        catalog.is_replaying = True
        await self._replay(self._directory.records(snapshot, log, next_log))
        end_replay(engine)
        self.is_recovering = False
        if catalog.transactions.placement is None:
            self._directory.check_share(engine.settings.share)
        if catalog.tables:
            logger.info(
                "recovered %d tables, and %d logged writes", len(catalog.tables), self._replayed
            )
        await asyncio.to_thread(self._directory.discard_unfinished)
        await engine.log_writer.switch(log)
        if next_log is not None and self._directory.has_next_log:
            engine.log_writer.go_on(next_log)
        elif next_log is not None:
            next_log.close()
        await self._note_size()
        await self.sweep()

    async def replace(self, snapshot: Path) -> None:
        """Give up all state for the snapshot in that folder. Pause as for a load."""
        await self._engine.log_writer.switch(None)
        await asyncio.to_thread(self._directory.adopt, snapshot)
        await self.recover()
        # It holds every row, which the files of tables on disk now hold again.
        self._directory.rows.wants_snapshot = self._directory.rows.is_in_use

    async def keep_up(self) -> None:
        await asyncio.gather(self.sync_periodically(), self.snapshot_when_due(), self._tidy_rows())

    async def sync_periodically(self) -> None:
        while True:
            await asyncio.sleep(_SYNC_SECONDS)
            with suppress(Refusal):  # The log now has a fault, which a snapshot mends.
                await self._engine.log_writer.sync_here()

    async def snapshot_when_due(self) -> None:
        while True:
            await asyncio.sleep(_CHECK_SECONDS)
            if not self._wants_snapshot():
                continue
            start = time.monotonic()
            try:
                async with self._one_at_a_time:
                    await self._try_snapshot()
                await self.sweep()
                logger.info("wrote a snapshot in %.1f s", time.monotonic() - start)
            except Refusal as refusal:
                if self._waiting:  # It gave way to a load or a stop.
                    continue
                logger.warning(
                    "no snapshot could be written, so the log keeps growing: %s", refusal.detail
                )
                # Each attempt slows writes, so wait much longer than it took.
                await asyncio.sleep(_RETRY_SECONDS + 10 * (time.monotonic() - start))

    async def erase_history(self) -> None:
        """Return once no file holds what has been deleted so far. Callers share snapshots."""
        now = self._cuts
        async with self._one_at_a_time:
            while self._history_starts_at <= now:
                await self._try_snapshot()
        await in_thread(self._directory.sweep, surely=True)

    @asynccontextmanager
    async def without_snapshots(self) -> AsyncIterator[None]:
        """Give up the one under way, and start none. Enter this before pausing writes."""
        self._waiting += 1
        try:
            if self._cut is not None:
                self._cut.close()
            async with self._one_at_a_time:
                yield
        finally:
            self._waiting -= 1

    async def stage(self, tables: Tables, transactions: Transactions, *keys: list[Any]) -> Log:
        """Write a snapshot, with these retry keys added. Writes must be paused until it is used."""
        retries, state = [*self._engine.idempotency.dump(), *keys], transactions.model_dump()
        stage, cut = self._directory.stage, self._linked_cut(tables)
        return await asyncio.to_thread(stage, cut, retries=retries, transactions=state)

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
        await asyncio.to_thread(self._directory.rows.abandon)
        await asyncio.to_thread(self._directory.discard_unfinished)

    async def sweep(self) -> None:
        await asyncio.to_thread(self._directory.sweep)

    async def close(self) -> None:
        try:
            await self._engine.log_writer.sync_here()
            await self._note_size()
        finally:
            await self._engine.log_writer.switch(None)
            self._directory.close()

    def _linked_cut(self, tables: Tables) -> Cut:
        cut = Cut(tables, None, with_open_round=True, is_linked=True)
        self._directory.rows.keep(cut.row_files)
        return cut

    async def _try_snapshot(self) -> None:
        try:
            await self._snapshot()
        except (OSError, Abandoned, Refusal) as error:
            await asyncio.to_thread(self._directory.rows.abandon)
            if isinstance(error, Refusal):
                raise
            detail = getattr(error, "strerror", None) or "the snapshot was given up"
            raise Refusal("storage_unavailable", detail) from None
        finally:
            self._cut = None

    async def _snapshot(self) -> None:
        engine, directory, writer = self._engine, self._directory, self._engine.log_writer
        if writer.log is None:
            raise Abandoned
        log = present = writer.log
        if log.fault is not None:  # Nothing can go on from this log, and writes fail anyway.
            async with engine.writes_paused():
                catalog = engine.catalog
                await self.advance(await self.stage(catalog.tables, catalog.transactions))
            return
        async with AsyncExitStack() as pause, AsyncExitStack() as unused:
            # After a failure or a crash, writes are in the next log already.
            if is_first_try := writer.earlier is None:
                log = unused.enter_context(closing(await asyncio.to_thread(directory.new_log)))
                await asyncio.to_thread(directory.note_sizes, present, log)
            await pause.enter_async_context(await pause_for_cut(engine))
            if self._waiting or present.fault is not None:
                raise Abandoned
            if is_first_try:
                directory.go_on(present, log)
                writer.go_on(log)
                unused.pop_all()
            header = engine.beside_tables() | {"log_start": 0 if is_first_try else log.size}
            cut = self._cut = self._linked_cut(engine.catalog.tables)
            self._cuts += 1
            write = partial(directory.write, cut, log, **header)
            await write_paced(engine, pause, cut, write, partial(self._is_stale, _MOST_STALE))
        await writer.sync_here()
        await asyncio.to_thread(directory.advance, log)
        await writer.switch(log)
        if is_first_try:  # Otherwise its log starts before its cut.
            self._history_starts_at = self._cuts

    async def _note_size(self) -> None:
        writer = self._engine.log_writer
        if logs := [log for log in (writer.earlier, writer.log) if log is not None]:
            with suppress(OSError, Refusal):  # A full disk must not stop a start.
                await writer.sync_here()
                await asyncio.to_thread(self._directory.note_sizes, *logs)

    def _wants_snapshot(self) -> bool:
        log = self._engine.log_writer.log
        if log is None or self._one_at_a_time.locked():
            return False
        if log.fault is not None or self._engine.log_writer.earlier is not None:
            return True
        if self._directory.rows.wants_snapshot or self._is_stale(_STALE):
            return True
        weight = log.size + _RECORD_WEIGHT * log.records
        # A log smaller than the tables is quicker to replay than they are to write again.
        return weight >= self._snapshot_after and weight >= self._engine.catalog.bytes_used()

    def _is_stale(self, share: float) -> bool:
        """Whether the row files hold so much that only the last snapshot needs."""
        rows = self._directory.rows
        if (stale := rows.stale_bytes()) < share * _LEAST_ROW_BYTES:
            return False
        return stale > share * max(rows.row_bytes(), self._engine.catalog.bytes_used())

    async def _tidy_rows(self) -> None:
        while True:
            await asyncio.sleep(_TIDY_SECONDS)
            await asyncio.to_thread(self._directory.rows.tidy)

    async def _replay(self, records: Iterable[Logged]) -> None:
        self._replayed, modified = 0, cache(lambda log: log.path.stat().st_mtime)
        for log, record in records:
            self._replayed += any(each["op"] != RecordTransaction.op for each in record["ops"])
            if record["key"] and "time" not in record:  # format 1
                record["time"] = modified(log)
            try:
                commit = await replay(self._engine, record)
            except (Refusal, KeyError) as error:
                place = f"{log.path}, record {log.records}"
                raise Damaged(f"{place}: this server cannot replay it: {error}") from None
            await commit.done
            await asyncio.sleep(0)  # for /healthz, and for a signal to stop
