"""Running the parts of a request, here and on the other servers."""

from collections.abc import Mapping, Sequence

from paramserver._keys import Keys
from paramserver._wire import Message

from ..engine import Call, Engine, RetryKey
from ..engine.calls import from_record
from ..tables.barrier import BarrierTable
from .peers import Answers, Peers
from .rounds import Announcer


class Parts:
    def __init__(self, engine: Engine, peers: Peers, announcer: Announcer) -> None:
        self._engine = engine
        self._peers = peers
        self._announcer = announcer
        self._keys = Keys()

    async def run_here(self, calls: Sequence[Call], key: RetryKey | None, room: int) -> Message:
        outcome = await self._engine.execute(calls, key, room)
        # A worker hears of a decision only once every server has followed it.
        if calls and calls[0].operation.op in ("barrier", "join", "leave"):
            barrier = self._engine.catalog[calls[0].table]
            assert isinstance(barrier, BarrierTable)
            await self._announcer.announce(barrier)
        return {"results": outcome.results} | ({"replayed": True} if outcome.replayed else {})

    async def rehearse_here(
        self, calls: Sequence[Call], key: RetryKey | None, room: int
    ) -> Message:
        self._engine.rehearse(calls, key, room)
        return {}

    async def run(
        self, messages: Mapping[int, Message], key: RetryKey | None, room: int
    ) -> Answers:
        if key is None:  # Our own resending must be safe even so.
            with self._keys.next() as own:
                return await self.run(messages, RetryKey(*own), room)
        return await self._peers.send(
            "parts", messages, lambda: self.run_here(self._own(messages), key, room), key
        )

    async def rehearse(
        self, messages: Mapping[int, Message], key: RetryKey | None, room: int
    ) -> None:
        """Raise what any server would refuse its part with."""
        answers = await self._peers.send(
            "rehearse", messages, lambda: self.rehearse_here(self._own(messages), key, room), key
        )
        self._peers.accepted(answers)

    def _own(self, messages: Mapping[int, Message]) -> list[Call]:
        return from_record([dict(entry) for entry in messages[self._peers.rank]["ops"]])
