"""Running the parts of a request, here and on the other servers."""

from collections.abc import Mapping, Sequence

from paramserver.protocol.keys import RetryKey
from paramserver.protocol.wire import Message

from ..engine import Call, Engine
from ..engine.calls import from_record
from ..tables.barrier import BarrierTable
from ..tables.refusals import Refusal
from .participant import Participant
from .peers import Answers, Peers
from .rounds import RoundBroadcaster


class PartRunner:
    def __init__(
        self, engine: Engine, peers: Peers, broadcaster: RoundBroadcaster, participant: Participant
    ) -> None:
        self._engine = engine
        self._peers = peers
        self._broadcaster = broadcaster
        self._participant = participant

    async def run_here(
        self, calls: Sequence[Call], key: RetryKey | None, max_values: int
    ) -> Message:
        while True:
            await self._participant.until_unlocked(call.table for call in calls)
            try:
                outcome = await self._engine.execute(calls, key, max_values)
                break
            except Refusal as refusal:
                if "locked" not in refusal.facts:  # Otherwise it was locked while this queued.
                    raise
        # A worker hears of a decision only once every server has followed it.
        if calls and calls[0].operation.op in ("barrier", "join", "leave"):
            await self._broadcast(calls[0].table)
        return {"results": outcome.results} | ({"replayed": True} if outcome.replayed else {})

    async def dry_run_here(
        self, calls: Sequence[Call], key: RetryKey | None, max_values: int
    ) -> Message:
        await self._participant.until_unlocked(call.table for call in calls)
        self._engine.dry_run(calls, key, max_values)
        return {}

    async def run(
        self, messages: Mapping[int, Message], key: RetryKey | None, max_values: int
    ) -> Answers:
        return await self._peers.send(
            "parts", messages, lambda: self.run_here(self._own(messages), key, max_values), key
        )

    async def dry_run(
        self, messages: Mapping[int, Message], key: RetryKey | None, max_values: int
    ) -> None:
        """Raise what any server would refuse its part with."""
        answers = await self._peers.send(
            "rehearse",
            messages,
            lambda: self.dry_run_here(self._own(messages), key, max_values),
            key,
        )
        self._peers.accepted(answers)

    async def _broadcast(self, name: str) -> None:
        barrier = self._engine.catalog.tables.get(name)
        try:
            if isinstance(barrier, BarrierTable):
                await self._broadcaster.broadcast(barrier)
        except Refusal as refusal:
            if refusal.status == 503:
                raise
            # The lead has acted on it, so this must not read as a refusal that changed nothing.
            detail = (
                f"barrier {name!r} took the call, but a server cannot follow yet: "
                f"{refusal.detail.rstrip('.')}. Sending it again waits for that server"
            )
            raise Refusal("partial_write", detail, cause=refusal.code) from None

    def _own(self, messages: Mapping[int, Message]) -> list[Call]:
        return from_record([dict(entry) for entry in messages[self._peers.rank]["ops"]])
