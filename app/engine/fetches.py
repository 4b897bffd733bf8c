"""Waiting, before a request is committed, for the rows that it needs from disk."""

import asyncio
from collections.abc import Sequence
from concurrent.futures import Future

from ..tables.disk.folder import RowFolder
from ..tables.operation import CheckedCall, Fetch
from ..tables.refusals import Refusal
from .calls import with_location


class Fetches:
    """No lock is held meanwhile, so a miss delays only its own request. Close it after the plan."""

    def __init__(self, disk: RowFolder, may_refuse: bool) -> None:
        self._disk, self._may_refuse = disk, may_refuse
        self._each: list[tuple[CheckedCall, Fetch]] | None = None
        self._running: Future[None] | None = None

    async def had_to_wait(self, calls: Sequence[CheckedCall]) -> bool:
        """Only the first call does anything. After a wait, the calls must be checked again."""
        if self._each is not None:
            return False
        self._each = [(call, own) for call in calls for own in call.operation.fetches(call.target)]
        if not (waiting := [pair for pair in self._each if not pair[1].try_now()]):
            return False
        self._running = self._disk.threads.submit(self._run, waiting)
        await asyncio.wrap_future(self._running)
        return True

    def close(self) -> None:
        def release(_: object) -> None:
            for _, fetch in self._each or ():
                fetch.release()

        if self._running is None:
            release(None)
        else:
            self._running.add_done_callback(release)
            self._running = None  # It refers to this through the callback.

    def _run(self, waiting: list[tuple[CheckedCall, Fetch]]) -> None:
        for call, fetch in waiting:
            try:
                fetch.run(self._may_refuse)
            except Refusal as refusal:
                raise with_location(refusal, call.table, call.operation.op) from None
