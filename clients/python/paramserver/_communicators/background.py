"""Async mode: the loop never waits for the server, unless it gets too far ahead."""

from collections import deque
from concurrent.futures import Future
from itertools import filterfalse
from typing import Any

from .._modes import Mode
from .._session import Session
from .._tables.operation import Operation
from ..protocol.arrays import Floats
from ..protocol.errors import Unavailable
from .merging import Merging
from .outbox import Handle, Queued
from .team import Team


class Background(Merging[Mode]):
    """A background thread or task sends the queue, merging what arrives during each request."""

    def __init__(self, session: Session[Any], team: Team, queue_size: int, merge: bool) -> None:
        super().__init__(session, team)
        self._queue_size, self._merges_steps = queue_size, merge

    def _reset(self) -> None:
        super()._reset()
        self._queue: list[Queued] = []
        self._queue_sent: Future[None] = Future()
        self._unsent_steps: deque[Future[None]] = deque()
        self._sender: object | None = None
        self._errors: list[Exception] = []

    def _check(self) -> None:
        super()._check()
        self._raise_error()

    async def _prefetch(self, table: Handle, op: Operation[Floats]) -> None:
        item = Queued(table, op, Future(), self._steps)
        with self._lock:
            self._prefetched.append(item)
            self._enqueue([item])

    async def _step(self) -> None:
        await self._wait_until_at_most(self._queue_size - 1)
        pushes = self._take_pushes()
        with self._lock:
            # A prefetch is for the step after its own. Later, its rows would be too old.
            while self._prefetched and self._prefetched[0].step < self._steps:
                self._prefetched.popleft()
            self._steps += 1
            if pushes:
                self._unsent_steps.append(self._queue_sent)
                self._enqueue(pushes)

    async def _flush(self) -> None:
        await self._step()
        await self._wait_until_at_most(0)
        with self._lock:
            self._prefetched.clear()
        if not self._outbox.is_empty and not any(map(_is_outage, self._errors)):
            await self._send([])
        self._raise_error()

    async def _finish(self, failed: bool) -> None:
        with self._lock:  # There will be no later call, so try once more whatever happened.
            self._errors = [*filterfalse(_is_outage, self._errors)]
        await self._flush()

    async def _wait_until_at_most(self, steps: int) -> None:
        while True:
            with self._lock:
                while self._unsent_steps and self._unsent_steps[0].done():
                    self._unsent_steps.popleft()
                if len(self._unsent_steps) <= steps:
                    return
                oldest = self._unsent_steps[0]
            await self._mode.wait(oldest)

    def _enqueue(self, items: list[Queued]) -> None:
        self._queue += items
        if self._sender is None:
            self._sender = self._mode.spawn(self._send_queued())

    async def _send_queued(self) -> None:
        while True:
            with self._lock:
                if not self._queue:
                    self._sender = None
                    return
                items, self._queue = self._queue, []
                sent, self._queue_sent = self._queue_sent, Future()
            try:
                await self._send(items)
            except Exception as error:
                if any(item.rows is None for item in items) or not self._outbox.is_empty:
                    with self._lock:  # Of an outage, only the latest error is worth raising.
                        self._errors = [*filterfalse(_is_outage, self._errors), error]
                for item in items:
                    if item.rows is not None and not item.rows.done():
                        item.rows.set_exception(error)
            finally:
                sent.set_result(None)

    def _raise_error(self) -> None:
        while self._errors:
            with self._lock:
                error = self._errors.pop(0) if self._errors else None
            # An outage that has passed has lost nothing.
            if error is not None and not (_is_outage(error) and self._is_all_sent()):
                raise error

    def _is_all_sent(self) -> bool:
        return self._sender is None and self._outbox.is_empty


def _is_outage(error: Exception) -> bool:
    return isinstance(error, Unavailable)
