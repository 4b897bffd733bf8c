"""The engine's side of the write-ahead log: appending, and forcing to disk in groups."""

import asyncio
import time
from collections.abc import Sequence
from typing import Any

from paramserver.protocol.keys import RetryKey
from paramserver.protocol.splitting import ByRank, Split, TableLayout, first

from ..storage.log import Log
from ..tables.base import Table
from ..tables.operation import Operation, public
from ..tables.plan import Plan, Result
from ..tables.refusals import Refusal
from .calls import Call, to_record


class LogWriter:
    """Without a log, as in memory or during replay, it does nothing."""

    def __init__(self, always_sync: bool) -> None:
        self.log: Log | None = None
        self.always_sync = always_sync
        self._syncing = asyncio.Lock()

    def append(self, writes: Sequence[Call], key: RetryKey | None) -> None:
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
    for_every_copy = True
    reply = {"durable": bool}

    @classmethod
    def only_reads(cls) -> bool:
        return False

    def plan(self, table: Table[Any]) -> Plan:
        return Plan()
