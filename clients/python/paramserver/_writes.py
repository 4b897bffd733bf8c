"""Applying a write exactly once: its retry key, and finishing it after a failure."""

import time
import warnings
from collections.abc import Callable, Coroutine
from typing import Any

from ._requests import Call, Destination
from .protocol.errors import Error, Unavailable
from .protocol.retry_keys import RetryKey
from .protocol.wire import Message
from .transport.key_pool import KeyPool

# How long Ctrl-C, a cancellation or `close` waits for a write that only some servers may have.
_GRACE_SECONDS = 1.0
_FULL_DISK_PAUSE = 0.1


class Write:
    """A call that changes something, as one request for each server, all with one retry key."""

    def __init__(
        self, session: Destination, call: Call, key: RetryKey, extra_seconds: float
    ) -> None:
        self.session, self.call, self.key = session, call, key
        self._extra_seconds = extra_seconds
        self._accepted: dict[int, Message] = {}  # by position in `call.requests`

    async def send(self, seconds: float) -> Message:
        """Send the requests that have not been accepted yet, for at most this long."""
        while True:
            try:
                return await self._send(seconds)
            except Error as error:
                await self.session.follow_resize(self.call, error)
            self._accepted = {}  # A server that took its part may now have rows that missed theirs.
            self.call.renew()

    async def _send(self, seconds: float) -> Message:
        session, call, deadline = self.session, self.call, time.monotonic() + seconds
        while True:
            waiting = {n: each for n, each in enumerate(call.requests) if n not in self._accepted}
            answers = await session.exchange(
                call, list(waiting.values()), self.key, seconds, self._extra_seconds
            )
            errors = {}
            for position, answer in zip(waiting, answers, strict=True):
                if isinstance(answer, Error):
                    errors[position] = answer
                else:
                    self._accepted[position] = answer
            seconds = deadline - time.monotonic() - _FULL_DISK_PAUSE
            if not errors or seconds < _FULL_DISK_PAUSE or not self._needs_disk_space(errors):
                each = self._accepted | errors
                return await call.combine([each[n] for n in range(len(each))], self.key)
            await session.sender().io.sleep(_FULL_DISK_PAUSE)

    def _needs_disk_space(self, errors: dict[int, Error]) -> bool:
        """Whether some servers took the write and the rest have a full disk, so we must retry."""
        is_partial = any(position in self._accepted for position in self.call.writing)
        return is_partial and all(error.code == "disk_full" for error in errors.values())


class WriteTracker:
    """One process's retry keys, and its writes that were interrupted."""

    def __init__(self, drive: Callable[[Coroutine[Any, Any, None]], Any]) -> None:
        self.keys = KeyPool()
        self._drive = drive
        self._interrupted: list[Write] = []

    async def on_failure(self, write: Write, error: BaseException, may_be_partial: bool) -> None:
        """Free the key of a refused write. Keep any other, so that it can be finished."""
        if isinstance(error, Unavailable):
            self._attach_finish(write, error)
        elif isinstance(error, Error):
            self.keys.release(write.key)
        elif may_be_partial and not isinstance(error, GeneratorExit):  # That forbids awaiting.
            write.call.copy_arrays()
            self._interrupted.append(write)
            try:
                await self.finish_interrupted(_GRACE_SECONDS)
            except Unavailable:
                error.add_note(
                    "A write may be on only some of the servers; "
                    "client.finish_writes() completes it."
                )

    async def finish_interrupted(self, seconds: float) -> None:
        while self._interrupted:
            write = self._interrupted.pop(0)
            try:
                await write.send(seconds)
            except BaseException as error:
                if isinstance(error, Unavailable) or not isinstance(error, Error):
                    self._interrupted.insert(0, write)
                    raise

    async def close(self) -> None:
        try:
            await self.finish_interrupted(_GRACE_SECONDS)
        except Unavailable as error:
            warning = f"an interrupted write may be on only some of the servers: {error}"
            warnings.warn(warning, RuntimeWarning, stacklevel=3)

    def _attach_finish(self, write: Write, error: Unavailable) -> None:
        async def finish() -> None:
            try:
                await write.send(write.session.timeout)
            except Unavailable as again:
                self._attach_finish(write, again)
                raise

        write.call.copy_arrays()  # The caller may change them before it calls `finish`.
        error._finish = lambda: self._drive(finish())
        error.add_note("To apply this write exactly once, call finish() on this error.")
