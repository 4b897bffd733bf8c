"""Async mode: the loop never waits for the server, unless it gets too far ahead."""

from collections import deque
from concurrent.futures import Future
from typing import Any

from .._modes import Mode
from .._session import Session
from .._tables.base import Operation
from ..protocol.arrays import Floats
from .base import Handle
from .merging import Merging, Queued


class Background(Merging[Mode]):
    """A background thread or task sends the queue, merging what arrives during each request."""

    def __init__(self, session: Session[Any], queue_size: int) -> None:
        super().__init__(session)
        self._queue_size = queue_size

    def _reset(self) -> None:
        super()._reset()
        self._queue: list[Queued] = []
        self._queue_sent: Future[None] = Future()
        self._unsent_steps: deque[Future[None]] = deque()
        self._sender: object | None = None
        self._error: Exception | None = None

    def _check(self) -> None:
        super()._check()
        self._raise_error()

    async def _prefetch(self, table: Handle, op: Operation[Floats]) -> None:
        item = Queued(table, op, Future())
        with self._lock:
            self._prefetched.append(item)
            self._enqueue([item])

    async def _step(self) -> None:
        await self._wait_until_at_most(self._queue_size - 1)
        if pushes := self._take_pushes():
            with self._lock:
                self._unsent_steps.append(self._queue_sent)
                self._enqueue(pushes)

    async def _flush(self) -> None:
        await self._step()
        await self._wait_until_at_most(0)
        self._raise_error()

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
                if any(item.rows is None for item in items):
                    self._error = self._error or error
                for item in items:
                    if item.rows is not None and not item.rows.done():
                        item.rows.set_exception(error)
            finally:
                sent.set_result(None)

    def _raise_error(self) -> None:
        error, self._error = self._error, None
        if error is not None:
            raise error
