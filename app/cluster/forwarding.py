"""Taking a whole request: checking it, dividing it, and answering for the cluster."""

import asyncio
from collections.abc import Mapping, Sequence
from typing import Any

from paramserver.protocol.errors import Error
from paramserver.protocol.keys import RetryKey
from paramserver.protocol.splitting import Split, SplitRequest, TableLayout, split
from paramserver.protocol.wire import Message
from paramserver.transport.key_pool import KeyPool

from ..engine import Call, Engine, Execution
from ..engine.calls import to_record, with_location
from ..engine.catalog import Create, Drop, Patch
from ..engine.engine import SHUTTING_DOWN
from ..engine.limits import over_limit
from ..tables.operation import Operation
from ..tables.refusals import Refusal
from ..tables.shared_operations import Clear
from .catalog import ClusterCatalog
from .coordinator import Coordinator
from .participant import Participant
from .parts import PartRunner
from .peers import WAIT_SECONDS, Answers, Peers, as_refusals

# The servers say whether a push is in its round. Here, a resent one would look too late.
_ABOUT_ROUNDS = ("stale_round", "future_round", "not_member", "stale_join")


class Forwarder:
    def __init__(
        self,
        engine: Engine,
        peers: Peers,
        parts: PartRunner,
        participant: Participant,
        coordinator: Coordinator,
    ) -> None:
        self._engine = engine
        self._peers = peers
        self._parts = parts
        self._participant = participant
        self._coordinator = coordinator
        self._keys = KeyPool()
        self.catalog = ClusterCatalog(engine, peers, participant, coordinator)
        self.describe, self.listing = self.catalog.describe, self.catalog.listing
        self.stopping = asyncio.Event()

    async def execute(
        self, calls: Sequence[Call], key: RetryKey | None, max_values: int
    ) -> Execution:
        self._engine.check_ready()
        if key is not None or all(c.operation.repeatable for c in calls if c.operation.writes):
            return await self._route(calls, key, max_values)
        own = self._keys.take()  # Our own resending must be safe too.
        try:
            outcome = await self._route(calls, own, max_values)
        except Refusal as refusal:
            if refusal.code in ("partial_write", "server_unavailable"):
                detail = f"{refusal.detail.rstrip('.')}. Its Idempotency-Key is {own}"
                raise Refusal(refusal.code, detail, **refusal.facts, key=str(own)) from None
            self._keys.release(own)
            raise
        self._keys.release(own)
        return outcome

    async def _route(
        self, calls: Sequence[Call], key: RetryKey | None, max_values: int
    ) -> Execution:
        ordered = any(call.operation.needs_order() for call in calls)
        if not ordered:
            await self._participant.until_unlocked(call.table for call in calls)
        is_known = all(call.table in self._engine.catalog.tables for call in calls)
        if not self._peers.is_lead and (ordered or not is_known):
            message = {"ops": to_record(calls), "room": max_values}
            return _outcome(await self._peers.ask_lead("whole", message, key))
        if not ordered:
            return await self._forward(calls, key, max_values)
        assert key is not None
        async with self._coordinator.in_order():
            if isinstance(calls[0].operation, Create | Drop | Patch):
                return await self.catalog.change(calls[0], key)
            return await self._forward(calls, key, max_values)

    async def _forward(
        self, calls: Sequence[Call], key: RetryKey | None, max_values: int
    ) -> Execution:
        cost = sum(getattr(value, "size", 0) for call in calls for _, value in call.operation)
        compute = self._engine.scheduler.compute
        checked = self._checked(calls, max_values)
        divided = await compute(lambda: _divided(checked), cost)
        clears = any(isinstance(call.operation, Clear) for call in calls)
        is_unsure = len(calls) > 1 and any(call.operation.checked_by_owners for call in calls)
        if clears or (divided.writers and is_unsure):
            await self._parts.dry_run(divided.messages, key, max_values)
        if calls and calls[0].operation.op == "barrier":
            answers = await self._wait_at_barrier(calls[0], divided, max_values)
        elif key and clears and not self._engine.idempotency.knows(key):
            answers = await self._in_transaction(calls, divided, key, max_values)
        else:
            answers = await self._parts.run(divided.messages, key, max_values)

        async def resend(
            messages: Mapping[int, Message], own: RetryKey | None
        ) -> list[Message | Error]:
            again = await self._parts.run(messages, own, max_values)
            return [again[rank] for rank in messages]

        await divided.repair(answers, key if divided.writers else None, self._epoch_of, resend)
        with as_refusals():
            return _outcome(await compute(lambda: divided.join(self._peers.layout, answers), cost))

    async def _in_transaction(
        self, calls: Sequence[Call], divided: SplitRequest, key: RetryKey, max_values: int
    ) -> Answers:
        names = {call.table for call in calls}
        for name in names:
            await self.describe(name)  # A clear would not mend a mixture, so refuse one.
        transaction = self._coordinator.transaction("calls", names)
        replies = await self._coordinator.run(transaction, divided.messages, key)
        if all("results" in reply for reply in replies.values()):
            return dict(replies)
        return await self._parts.run(divided.messages, key, max_values)  # A reply was lost.

    async def _epoch_of(self, table: str) -> str:
        return str((await self.describe(table))["stats"]["epoch"])

    async def _wait_at_barrier(self, call: Call, divided: SplitRequest, max_values: int) -> Answers:
        WAIT_SECONDS.set(WAIT_SECONDS.get() + self._engine.catalog[call.table].config.timeout)
        waiting = asyncio.create_task(self._parts.run(divided.messages, None, max_values))
        stopping = asyncio.create_task(self.stopping.wait())
        await asyncio.wait([waiting, stopping], return_when=asyncio.FIRST_COMPLETED)
        stopping.cancel()
        if waiting.cancel():
            raise with_location(SHUTTING_DOWN, call.table, "barrier")
        return waiting.result()

    def _checked(self, calls: Sequence[Call], max_values: int) -> list[tuple[Call, TableLayout]]:
        checked, max_values, servers = [], max_values, self._peers.layout.servers
        for number, (name, operation) in enumerate(calls):
            try:
                table = self._engine.validator.target(name, operation)
                operation = operation.trimmed(table, max_values)
                _check_whole(operation, table)
                max_values -= operation.values_read(table)
                if max_values < 0:
                    raise over_limit(self._engine.limits, "max_reply_size")
            except Refusal as refusal:
                place = number if len(calls) > 1 else None
                raise with_location(refusal, name, operation.op, place) from None
            home = None if operation.for_every_copy else table.config.home(servers)
            config = table.config.model_dump(mode="json") | {"epoch": table.epoch}
            checked.append((Call(name, operation), TableLayout(config, home, servers)))
        return checked


def _check_whole(operation: Operation[Any], table: Any) -> None:
    try:
        if not operation.checked_by_owners:
            operation.check(table)
    except Refusal as refusal:
        if refusal.code not in _ABOUT_ROUNDS:
            raise


def _divided(checked: list[tuple[Call, TableLayout]]) -> SplitRequest:
    operations: list[tuple[str, str, bool, Split]] = []
    for (name, operation), target in checked:
        try:
            parts = split(type(operation).splitter, operation.fields(), target)
        except Refusal as refusal:
            raise with_location(refusal, name, operation.op) from None
        operations.append((name, operation.op, operation.writes, parts))
    return SplitRequest(operations)


def _outcome(reply: Message) -> Execution:
    return Execution(reply["results"], "replayed" in reply)
