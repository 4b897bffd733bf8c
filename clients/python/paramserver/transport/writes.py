"""A write that can be sent again until every server has applied it once."""

import time
from collections.abc import Awaitable, Callable, Collection, Sequence

from ..protocol.errors import Error
from ..protocol.wire import Message
from .sender import PreparedRequest

Answers = list[Message | Error]

_FULL_DISK_PAUSE = 0.1


class Write:
    def __init__(
        self,
        letters: Sequence[PreparedRequest],
        writers: Collection[int],
        deliver: Callable[[Sequence[PreparedRequest], float], Awaitable[Answers]],
        conclude: Callable[[Answers], Awaitable[Message]],
        sleep: Callable[[float], Awaitable[None]],
    ) -> None:
        """`writers` are the numbers of the letters that write, and `deliver` adds the retry key."""
        self._unaccepted = dict(enumerate(letters))
        self._writers = writers
        self._deliver, self._conclude, self._sleep = deliver, conclude, sleep
        self._answers: dict[int, Message | Error] = {}

    async def send(self, seconds: float) -> Message:
        """Send the parts that no server has accepted yet, for at most this long."""
        deadline = time.monotonic() + seconds
        while True:
            answers = await self._deliver(list(self._unaccepted.values()), seconds)
            for number, answer in zip(list(self._unaccepted), answers, strict=True):
                self._answers[number] = answer
                if not isinstance(answer, Error):
                    del self._unaccepted[number]
            seconds = deadline - time.monotonic() - _FULL_DISK_PAUSE
            if not self._unaccepted or seconds < _FULL_DISK_PAUSE or not self._waits_for_a_disk():
                return await self._conclude(list(self._answers.values()))
            await self._sleep(_FULL_DISK_PAUSE)

    def copy_arrays(self) -> None:
        """The caller may change its arrays before this is sent again."""
        for number, letter in self._unaccepted.items():
            self._unaccepted[number] = letter._replace(body=[b"".join(letter.body)])

    def _waits_for_a_disk(self) -> bool:
        """A write that no server took is simply refused. One that some took must reach all."""
        errors = [answer for answer in self._answers.values() if isinstance(answer, Error)]
        is_partial = any(number not in self._unaccepted for number in self._writers)
        return is_partial and all(error.code == "disk_full" for error in errors)
