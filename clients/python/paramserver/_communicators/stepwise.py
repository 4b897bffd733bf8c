"""Half-async and sync modes: each step waits for the server, and in sync for the other workers."""

from concurrent.futures import Future
from typing import Any

from .._modes import Mode
from .._session import Session
from .._tables.barrier import Barrier, open_barrier
from .._tables.base import Operation
from ..protocol.arrays import Floats
from ..protocol.errors import Error
from ..protocol.wire import Message
from .base import Handle
from .merging import Merging, Queued


class Stepwise(Merging[Mode]):
    def __init__(self, session: Session[Any], threads: int, barrier: Message | None) -> None:
        super().__init__(session)
        self._threads = threads
        self._barrier_config = barrier
        self._barrier: Barrier[Mode] | None = None

    def _reset(self) -> None:
        super()._reset()
        self._pulls_to_prefetch: list[Queued] = []
        self._arrived = 0
        self._step_done: Future[None] = Future()
        self._round_has_pushes = False

    async def _open(self, handle: type[Handle], name: str, kind: str, config: Message) -> Handle:
        if self._barrier_config is not None:
            if self._barrier is None:
                options = dict(self._barrier_config)
                self._barrier = await open_barrier(self._session, options.pop("name"), options)
            config = config | {"mode": "sync", "barrier": self._barrier.name}
        return await super()._open(handle, name, kind, config)

    async def _prefetch(self, table: Handle, op: Operation[Floats]) -> None:
        with self._lock:
            self._pulls_to_prefetch.append(Queued(table, op, Future()))

    async def _step(self) -> None:
        """The last of this trainer's threads to arrive does the work for all of them."""
        with self._lock:
            self._arrived += 1
            last, done = self._arrived == self._threads, self._step_done
            if last:
                self._arrived, self._step_done = 0, Future()
        if not last:
            await self._wait_for_threads(done)
            return
        try:
            await self._exchange()
        except BaseException as error:
            done.set_exception(error)
            raise
        done.set_result(None)

    async def _wait_for_threads(self, done: Future[None]) -> None:
        try:
            await self._mode.wait(done, self._session.timeout)
        except TimeoutError:
            with self._lock:
                if done is self._step_done:
                    arrived, self._arrived = self._arrived, self._arrived - 1
                    raise Error(
                        f"only {arrived} of {self._threads} threads called step() within "
                        f"{self._session.timeout:g} s; each must call it as often as the others"
                    ) from None
            await self._mode.wait(done)  # All threads arrived; the request is in flight.

    async def _exchange(self) -> None:
        with self._lock:
            pulls, self._pulls_to_prefetch = self._pulls_to_prefetch, []
            self._prefetched.clear()
        if self._barrier is not None:
            await self._flush()
            await self._barrier._wait(brief=True)
            self._round_has_pushes = False
        await self._send(self._take_pushes() + pulls)
        with self._lock:
            self._prefetched.extend(pulls)

    async def _flush(self) -> None:
        pushes = self._take_pushes()
        self._round_has_pushes |= bool(pushes)
        await self._send(pushes)

    async def _finish(self, failed: bool) -> None:
        try:
            if not failed:
                await self._flush()
                if self._barrier is not None and self._round_has_pushes:
                    await self._barrier._wait(brief=True)  # Leaving would discard them.
        finally:
            if self._barrier is not None:
                await self._barrier._leave(self._session.worker)
