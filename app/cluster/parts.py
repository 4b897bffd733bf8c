"""Running the parts of a request, here and on the other servers."""

from collections.abc import Awaitable, Callable, Mapping, Sequence

from paramserver.protocol.retry_keys import RetryKey
from paramserver.protocol.wire import Message

from ..engine import Call, Engine, Execution
from ..engine.calls import from_record, tables_of
from ..engine.engine import Reserve
from ..engine.placing import SPLIT_FOR, resized
from ..tables.barrier import BarrierTable
from ..tables.barrier.operations import Barrier, EndRun, Join, Leave
from ..tables.refusals import Refusal
from .participant import Participant
from .peers import Answers, Peers
from .rounds import RoundBroadcaster

DRY_RUN = "rehearse"  # Released servers know it by this name, in a rolling upgrade.
_DECIDING = {Barrier, Join, Leave, EndRun}  # `isinstance` is slow for abstract classes.


class PartRunner:
    def __init__(
        self, engine: Engine, peers: Peers, broadcaster: RoundBroadcaster, participant: Participant
    ) -> None:
        self._engine = engine
        self._peers = peers
        self._broadcaster = broadcaster
        self._participant = participant

    async def run_here(
        self,
        calls: Sequence[Call],
        key: RetryKey | None,
        max_values: int,
        reserve: Reserve | None = None,
        version: int | None = None,
    ) -> Execution:
        """`version` is that of the placement for which the calls were split."""
        while True:
            if self._engine.catalog.transactions.open is not None:
                await self._participant.until_unlocked(tables_of(calls))
            token = SPLIT_FOR.set(version)
            try:
                execution = await self._engine.execute(calls, key, max_values, reserve)
                break
            except Refusal as refusal:
                if "locked" not in refusal.facts:  # Otherwise it was locked while this queued.
                    raise
            finally:
                SPLIT_FOR.reset(token)
        # A worker hears of a decision only once every server has followed it.
        if calls and type(calls[0].operation) in _DECIDING:
            await self._broadcast(calls[0].table)
        return execution

    async def dry_run_here(
        self,
        calls: Sequence[Call],
        key: RetryKey | None,
        max_values: int,
        reserve: Reserve | None = None,
        version: int | None = None,
    ) -> Execution:
        await self._participant.until_unlocked(tables_of(calls))
        self._check_version(version)
        self._engine.dry_run(calls, key, max_values)
        return Execution([])

    async def run(
        self, messages: Mapping[int, Message], key: RetryKey | None, max_values: int, version: int
    ) -> Answers:
        return await self._send("parts", self.run_here, messages, key, max_values, version)

    async def dry_run(
        self, messages: Mapping[int, Message], key: RetryKey | None, max_values: int, version: int
    ) -> None:
        """Raise what any server would refuse its part with."""
        layout = self._peers.layout
        answers = await self._send(DRY_RUN, self.dry_run_here, messages, key, max_values, version)
        self._peers.accepted(answers, layout)

    async def _send(
        self,
        action: str,
        run: Callable[..., Awaitable[Execution]],
        messages: Mapping[int, Message],
        key: RetryKey | None,
        max_values: int,
        version: int,
    ) -> Answers:
        self._check_version(version)
        rank = self._peers.rank

        async def here() -> Message:
            calls = from_record([dict(entry) for entry in messages[rank]["ops"]])
            return (await run(calls, key, max_values, version=version)).message()

        return await self._peers.send(action, messages, here, key)

    def _check_version(self, version: int | None) -> None:
        if version not in (None, self._engine.share.version):
            raise resized()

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
