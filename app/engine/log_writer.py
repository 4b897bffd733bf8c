"""The engine's side of the write-ahead log: appending, and forcing to disk in groups."""

import asyncio
import logging
import os
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from paramserver.protocol.keys import RetryKey
from paramserver.protocol.splitting import ByRank, Split, TableLayout, first

from ..storage.log import Log
from ..tables.base import Table
from ..tables.operation import CheckedCall, Operation, public
from ..tables.plan import Plan, Result
from ..tables.refusals import Refusal
from . import address_space
from .calls import to_record

logger = logging.getLogger("paramserver")


class LogWriter:
    """Without a log, as in memory or during replay, it does nothing."""

    def __init__(self, always_sync: bool) -> None:
        self.log: Log | None = None
        self.always_sync = always_sync
        self._syncing = asyncio.Lock()

    def append(self, writes: Sequence[CheckedCall], key: RetryKey | None) -> None:
        if self.log is None:
            return
        try:
            made = {"time": time.time()} if key else {}  # so that a restart knows the key's age
            self.log.append({"ops": to_record(writes), "key": key and list(key), **made})
        except OSError as error:
            raise Refusal(
                "disk_full",
                f"the write cannot be logged ({error.strerror}), so it was not applied; reads go "
                "on, and so will writes once the data directory's disk has room",
            ) from None

    async def sync(self) -> None:
        """Return once all that was appended is on disk. Callers that wait share one fsync."""
        log = self.log
        if log is None:
            return
        size = log.size
        async with self._syncing:
            # A log is replaced only by a snapshot of all that it held.
            if log.synced < size and log is self.log:
                try:
                    await asyncio.to_thread(log.sync)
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
            with suppress(OSError):
                self.log.sync()
        finally:
            os._exit(1)  # An orderly stop would first answer the requests under way.

    async def switch(self, log: Log | None) -> None:
        async with self._syncing:
            if self.log is not None:
                self.log.close()
            self.log = log


def _split_flush(fields: Result, table: TableLayout) -> Split:
    def join(replies: ByRank) -> Result:
        return first(replies) | {"durable": all(reply["durable"] for reply in replies.values())}

    return Split(table.everywhere(fields), join)


@public
class Flush(Operation[Table[Any]]):
    """Force earlier writes to disk. `durable` is false on a server without a data directory."""

    op = "flush"
    splitter = _split_flush
    target = Table
    syncs_log = True
    for_every_copy = True
    reply = {"durable": bool}

    def plan(self, table: Table[Any]) -> Plan:
        return Plan()
