"""The engine's side of the write-ahead log: appending, and forcing to disk in groups."""

import asyncio
import logging
import os
import time
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress

from paramserver.protocol import wire
from paramserver.protocol.retry_keys import RetryKey

from ..storage.log import Log
from ..tables import optimizers
from ..tables.operation import CheckedCall
from ..tables.pushes import Push
from ..tables.refusals import Refusal
from ..tables.trainable import Trainable
from ..threads import started_pool
from . import address_space
from .calls import to_record
from .replication import Replication

logger = logging.getLogger("paramserver")

# Below this size, handing a record to a thread costs about as much as writing it.
_THREAD_BYTES = 1 << 20
_FREE_PAGES_EVERY = 8 << 20


class LogWriter:
    """Without a log, as in memory or during replay, it does nothing.

    A large push is written by a thread while it is applied. Until `written` returns, nothing that
    could show it may leave the server. Only one record is ever under way, so the log has no gaps.
    """

    def __init__(self, always_sync: bool) -> None:
        self.log: Log | None = None
        self.earlier: Log | None = None  # that `log` goes on from, until a snapshot holds it
        self.always_sync = always_sync
        self.replication = Replication()
        self._syncing = asyncio.Lock()
        self._threads: ThreadPoolExecutor | None = None
        self._writing: Future[None] | None = None
        self._freeing: Future[None] | None = None
        self._freed_at = 0  # the log's size then

    def start(self) -> None:
        """One thread writes, and one frees pages."""
        self._threads = self._threads or started_pool(2, "log")

    def append(self, writes: Sequence[CheckedCall], key: RetryKey | None) -> None:
        log, threads = self.log, self._threads
        if log is None:
            return
        assert threads is not None
        made = {"time": time.time()} if key else {}  # so that a restart knows the key's age
        payload = wire.encode({"ops": to_record(writes), "key": key and list(key), **made})
        size, may_overlap = sum(map(len, payload)), all(map(_may_overlap, writes))
        self._finish_writing()
        if size >= _THREAD_BYTES and may_overlap and log.reserve(size):
            self._writing = threads.submit(self._write_or_exit, log, payload)
        else:
            self.write(payload)
        self.replication.send(payload, may_change=not may_overlap)

    def write(self, payload: Sequence[wire.Buffer]) -> None:
        """Append a record that is encoded already."""
        log = self.log
        assert log is not None
        try:
            log.write(payload)
        except OSError as error:
            raise Refusal(
                "disk_full",
                f"the write cannot be logged ({error.strerror}), so it was not applied; reads go "
                "on, and so will writes once the data directory's disk has room",
            ) from None
        self._free_pages(log)

    async def written(self) -> None:
        """Return once all that was appended would survive a kill."""
        if (writing := self._writing) is not None and not writing.done():
            await asyncio.shield(asyncio.wrap_future(writing))

    async def sync(self) -> None:
        """As `sync_here`. A standby does the same before this server next answers anyone."""
        self.replication.sync()
        await self.sync_here()

    async def sync_here(self) -> None:
        """Return once all that was appended is on disk. Callers that wait share one fsync."""
        log = self.log
        if log is None:
            return
        await self.written()
        size = log.size
        async with self._syncing:
            # A log is replaced only by a snapshot of all that it held.
            if log.synced < size and log in (self.log, self.earlier):
                try:
                    await asyncio.to_thread(self._sync_up_to, log)
                except OSError as error:
                    detail = f"the log cannot be forced to disk ({error.strerror}); try again"
                    raise Refusal("storage_unavailable", detail) from None

    def exit_if_logged(self, error: Exception) -> None:
        """A write is half applied. Only replaying the log can mend that, so nothing may see it."""
        if self.log is None:
            return
        try:
            remedy = address_space.remedy() if isinstance(error, MemoryError) else "mend the cause"
            logger.critical(
                "stopping, since a logged write could not be applied (%r); %s, and start the "
                "server again, which will apply it",
                error,
                remedy,
                exc_info=error,
            )
            self._finish_writing()
            with suppress(OSError):
                self._sync_up_to(self.log)
        finally:
            os._exit(1)  # An orderly stop would first answer the requests under way.

    def go_on(self, log: Log) -> None:
        """Append to this log from now on. It waits for no disk, so the pause stays short."""
        self._finish_writing()
        self.earlier, self.log, self._freed_at = self.log, log, 0

    async def switch(self, log: Log | None) -> None:
        """Close every other log. A snapshot holds them, or they will be replayed."""
        async with self._syncing:
            self._finish_writing()
            for old in {self.earlier, self.log} - {log}:
                if old is not None:
                    old.close()
            self.earlier, self.log, self._freed_at = None, log, 0

    def _sync_up_to(self, log: Log) -> None:
        """Without the end of the earlier log, a later one could not be replayed."""
        if (earlier := self.earlier) is not None and earlier.synced < earlier.size:
            try:
                earlier.sync()
            except OSError as error:
                log.fault = error
                raise
        log.sync()

    def _finish_writing(self) -> None:
        """This blocks the event loop, but for less time than writing on it would have."""
        if self._writing is not None:
            self._writing.result()
            self._writing = None

    def _write_or_exit(self, log: Log, payload: Sequence[wire.Buffer]) -> None:
        try:
            log.write(payload)
        except Exception as error:
            try:
                logger.critical(
                    "stopping, since a write that had room in the log could not be written (%r); "
                    "mend the cause, and start the server again. Nobody was told of that write",
                    error,
                )
            finally:
                os._exit(1)  # The tables have it, and only recovery can take it back.
        self._free_pages(log)

    def _free_pages(self, log: Log) -> None:
        """Left until the next sync, the log would keep taking fresh pages, which is slow."""
        if log.size - self._freed_at < _FREE_PAGES_EVERY:
            return
        if self._threads is not None and (self._freeing is None or self._freeing.done()):
            self._freed_at, self._freeing = log.size, self._threads.submit(log.free_pages)


def _may_overlap(call: CheckedCall) -> bool:
    """Whether a write may be applied while its record is being written.

    It must show only in replies, which rules out barriers and changes to whole tables. And it must
    leave its arrays alone, which only our own optimizers are known to do.
    """
    table = call.target
    return (
        isinstance(call.operation, Push)
        and isinstance(table, Trainable)
        and type(table.config.optimizer).__module__.startswith(f"{optimizers.__name__}.")
    )
