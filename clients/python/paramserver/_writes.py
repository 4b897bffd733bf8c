"""Applying a write exactly once: its retry key, and finishing it after a failure."""

import time
import warnings
from collections.abc import Awaitable, Callable, Collection, Coroutine, Sequence
from typing import Any, Protocol

from .protocol.errors import Error, Unavailable
from .protocol.keys import RetryKey
from .protocol.wire import Message
from .transport.key_pool import KeyPool
from .transport.messages import Headers
from .transport.sender import Answers, PreparedRequest, RetryingSender

# Makes the call's one reply from the answers to its requests, or raises.
Combine = Callable[[Answers, RetryKey | None], Awaitable[Message]]

# How long Ctrl-C, a cancellation or `close` waits for a write that only some servers may have.
_GRACE_SECONDS = 1.0
_FULL_DISK_PAUSE = 0.1


class Destination(Protocol):
    """What a write needs from the session. It asks again for each send, which may follow a fork."""

    timeout: float

    def sender(self) -> RetryingSender: ...
    def headers(self, binary: bool, key: RetryKey | None) -> Headers: ...


class Write:
    """A call that changes something, as one request for each server, all with one retry key."""

    def __init__(
        self,
        destination: Destination,
        requests: Sequence[PreparedRequest],
        writing: Collection[int],
        combine: Combine,
        key: RetryKey,
        extra_seconds: float,
    ) -> None:
        """`writing` has the positions of the requests that write. The others only read."""
        self.destination, self.key = destination, key
        self._unaccepted = dict(enumerate(requests))
        self._answers: dict[int, Message | Error] = {}
        self._writing, self._combine = writing, combine
        self._binary, self._extra_seconds = requests[0].binary, extra_seconds

    async def send(self, seconds: float) -> Message:
        """Send the requests that have not been accepted yet, for at most this long."""
        sender, deadline = self.destination.sender(), time.monotonic() + seconds
        headers = self.destination.headers(self._binary, self.key)
        while True:
            requests = list(self._unaccepted.values())
            answers = await sender.send(requests, headers, seconds, self._extra_seconds)
            for position, answer in zip(list(self._unaccepted), answers, strict=True):
                self._answers[position] = answer
                if not isinstance(answer, Error):
                    del self._unaccepted[position]
            seconds = deadline - time.monotonic() - _FULL_DISK_PAUSE
            if not self._unaccepted or seconds < _FULL_DISK_PAUSE or not self._needs_disk_space():
                return await self._combine(list(self._answers.values()), self.key)
            await sender.io.sleep(_FULL_DISK_PAUSE)

    def copy_arrays(self) -> None:
        """Stop referring to the caller's arrays, which may change before the next send."""
        for position, request in self._unaccepted.items():
            self._unaccepted[position] = request._replace(body=[b"".join(request.body)])

    def _needs_disk_space(self) -> bool:
        """Whether some servers took the write and the rest have a full disk, so we must retry."""
        errors = [answer for answer in self._answers.values() if isinstance(answer, Error)]
        is_partial = any(position not in self._unaccepted for position in self._writing)
        return is_partial and all(error.code == "disk_full" for error in errors)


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
            write.copy_arrays()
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
                await write.send(write.destination.timeout)
            except Unavailable as again:
                self._attach_finish(write, again)
                raise

        write.copy_arrays()
        error._finish = lambda: self._drive(finish())
        error.add_note("To apply this write exactly once, call finish() on this error.")
