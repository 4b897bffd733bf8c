"""Taking a whole request: checking it, dividing it, and answering for the cluster."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any, TypeVar

from paramserver.protocol.errors import Error, from_problem
from paramserver.protocol.layout import LEAD, SPARE, Share
from paramserver.protocol.retry_keys import RetryKey
from paramserver.protocol.splitting import Split, SplitRequest, TableLayout, is_outdated, split
from paramserver.protocol.wire import Message
from paramserver.transport.key_pool import KeyPool
from paramserver.transport.sender import CHECKPOINT_SECONDS

from ..engine import Call, Engine, Execution
from ..engine.calls import tables_of, to_record, with_location
from ..engine.catalog import Create, Drop
from ..engine.changes import Change
from ..engine.engine import SHUTTING_DOWN, Reserve
from ..engine.idempotency import after_writes
from ..engine.placing import resized
from ..engine.validation import Checked
from ..tables.barrier.operations import Barrier
from ..tables.dense import DenseTable
from ..tables.operation import Operation
from ..tables.pushes import SetIfUnset
from ..tables.refusals import Refusal, invalid
from ..tables.shared_operations import Clear
from .catalog import ClusterCatalog
from .coordinator import Coordinator
from .participant import Participant
from .parts import PartRunner
from .peers import WAIT_SECONDS, Answers, Peers, as_refusals
from .retries import written_before_move

T = TypeVar("T")
# Calls that only need their results again, by position, as `SplitRequest` takes them.
Repeats = Mapping[int, tuple[str, str, bool, Split]]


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
        self.stopping = asyncio.Event()

    async def execute(
        self, calls: Sequence[Call], key: RetryKey | None, max_values: int, reserve: Reserve
    ) -> Execution:
        engine = self._engine
        if (share := engine.share).servers == 1 and share.rank == LEAD:
            try:
                return await self._parts.run_here(calls, key, max_values, reserve, share.version)
            except Refusal as error:
                if error.code != "resized":
                    raise
        engine.check_ready()
        if key is not None or all(c.operation.repeatable for c in calls if c.operation.writes):
            return await self._in_one_placement(
                partial(self._route, calls, key, max_values, reserve)
            )
        own = self._keys.take()  # Our own resending must be safe too.
        version = engine.share.version
        try:
            execution = await self._in_one_placement(
                partial(self._route, calls, own, max_values, reserve)
            )
        except Refusal as refusal:
            may_be_partial = engine.share.version != version or self._peers.membership.coming
            if refusal.code in ("partial_write", "server_unavailable") or (
                may_be_partial and refusal.status == 503
            ):
                detail = f"{refusal.detail.rstrip('.')}. Its Idempotency-Key is {own}"
                raise Refusal(refusal.code, detail, **refusal.facts | {"key": str(own)}) from None
            self._keys.release(own)
            raise
        self._keys.release(own)
        return execution

    async def describe(self, name: str) -> Message:
        return await self._in_one_placement(partial(self._description, name))

    async def listing(self) -> list[Message]:
        reply = await self._in_one_placement(partial(self._description, None))
        return list(reply["tables"])

    async def _description(self, name: str | None) -> Message:
        if self._peers.rank == SPARE:
            self._engine.check_ready()  # It may be a member that is recovering.
            return await self._peers.ask_lead("description", {"name": name}, None)
        source = self.catalog if self._peers.others else self._engine
        return {"tables": await source.listing()} if name is None else await source.describe(name)

    async def _in_one_placement(self, attempt: Callable[[], Awaitable[T]]) -> T:
        """Try again if a step of a resize came in between. A write's key makes that safe."""
        while True:
            await self._participant.until_placed()
            version = self._engine.share.version
            try:
                return await attempt()
            except Refusal as refusal:
                if refusal.code != "resized":
                    raise
                await self._participant.until_placed()
                if self._engine.share.version == version:
                    raise Refusal(
                        "server_unavailable",
                        "another server has been through a resize that this one knows nothing of; "
                        "check its --peers and --data-dir",
                    ) from None

    async def _route(
        self, calls: Sequence[Call], key: RetryKey | None, max_values: int, reserve: Reserve
    ) -> Execution:
        engine = self._engine
        if not self._peers.others and self._peers.is_lead:
            return await self._parts.run_here(calls, key, max_values, reserve, engine.share.version)
        ordered = any(_needs_order(call.operation) for call in calls)
        if not ordered:
            await self._participant.until_unlocked(tables_of(calls))
        is_known = all(name in self._engine.catalog.tables for name in tables_of(calls))
        if not self._peers.is_lead and (ordered or not is_known or self._peers.rank == SPARE):
            message = {"ops": to_record(calls), "room": max_values}
            return _execution(await self._peers.ask_lead("whole", message, key))
        if not ordered:
            return await self._forward(calls, key, max_values, reserve)
        assert key is not None
        if isinstance(calls[0].operation, Create | Drop | Change):
            return await self.catalog.change(calls[0], key)
        async with self._coordinator.in_order(list(tables_of(calls))):
            return await self._forward(calls, key, max_values, reserve)

    async def _forward(
        self, calls: Sequence[Call], key: RetryKey | None, max_values: int, reserve: Reserve
    ) -> Execution:
        """Divide the calls, and again if a dense table's elements move before any is applied."""
        while True:
            layouts = self._layouts(calls)
            written = await written_before_move(self._engine, self._peers, calls, key)
            if layouts != self._layouts(calls):
                continue
            repeats = {
                n: (name, operation.op, True, Split(dict.fromkeys(written[n], operation.fields())))
                for n, (name, operation) in enumerate(calls)
                if n in written
            }
            try:
                with after_writes() if repeats else nullcontext():
                    return await self._send_parts(calls, repeats, key, max_values, reserve)
            except Refusal as refusal:
                has_acted = refusal.facts.keys() & {"applied", "arrived"}
                if has_acted or not is_outdated(refusal.code, refusal.facts):
                    raise
                await self._participant.until_unlocked(tables_of(calls))
                if layouts == self._layouts(calls):
                    raise

    def _layouts(self, calls: Sequence[Call]) -> list[str]:
        tables = (self._engine.catalog.tables.get(call.table) for call in calls)
        return [table.layout for table in tables if isinstance(table, DenseTable)]

    async def _send_parts(
        self,
        calls: Sequence[Call],
        repeats: Repeats,
        key: RetryKey | None,
        max_values: int,
        reserve: Reserve,
    ) -> Execution:
        cost = sum(getattr(value, "size", 0) for call in calls for _, value in call.operation)
        compute = self._engine.scheduler.compute
        rest = [call for n, call in enumerate(calls) if n not in repeats]
        layout, share = self._peers.layout, self._engine.share
        if share.rank == SPARE or share.servers == 1:  # since the request arrived
            raise resized()
        checked = self._engine.validator.check(rest, max_values, is_whole=True)
        reserve(checked.values)
        request = await compute(lambda: self._split(checked, repeats, share), cost)
        run = partial(self._parts.run, max_values=max_values, version=share.version)
        clears = any(isinstance(call.operation, Clear) for call in calls)
        if any(call.operation.purges for call in calls):
            if clears:
                raise invalid("a purge cannot share a batch with a `clear`; send them apart")
            WAIT_SECONDS.set(CHECKPOINT_SECONDS)
        is_unsure = len(calls) > 1 and any(call.operation.checked_by_owners for call in calls)
        if clears or (request.writers and is_unsure):
            await self._parts.dry_run(request.messages, key, max_values, share.version)
        if calls and isinstance(calls[0].operation, Barrier):
            answers = await self._wait_at_barrier(calls[0], partial(run, request.messages, None))
        elif key and clears and not self._engine.idempotency.knows(key):
            committed = await self._in_transaction(calls, request, key)
            answers = committed or await run(request.messages, key)
        else:
            answers = await run(request.messages, key)

        async def resend(
            messages: Mapping[int, Message], own: RetryKey | None
        ) -> list[Message | Error]:
            again = await run(messages, own)
            return [again[rank] for rank in messages]

        with as_refusals():
            await request.repair(answers, key if request.writers else None, self._epoch_of, resend)
            joined = await compute(lambda: request.join(layout, answers), cost)
        if share.version and joined["results"]:  # which tells a client to split its own again
            joined["results"][0] = joined["results"][0] | {"placement": share.version}
        return _execution(joined)

    async def _in_transaction(
        self, calls: Sequence[Call], request: SplitRequest, key: RetryKey
    ) -> Answers | None:
        """Gives None if a reply was lost."""
        names = set(tables_of(calls))
        for name in names:
            await self.describe(name)  # A clear would not mend a mixture, so refuse one.
        transaction = self._coordinator.transaction("calls", names)
        replies = await self._coordinator.run(transaction, request.messages, key)
        return dict(replies) if all("results" in reply for reply in replies.values()) else None

    async def _epoch_of(self, table: str) -> str:
        try:
            return str((await self.describe(table))["stats"]["epoch"])
        except Refusal as refusal:
            raise from_problem(refusal.document()) from None

    async def _wait_at_barrier(self, call: Call, run: Callable[[], Awaitable[Answers]]) -> Answers:
        WAIT_SECONDS.set(WAIT_SECONDS.get() + self._engine.catalog[call.table].config.timeout)
        waiting = asyncio.ensure_future(run())
        stopping = asyncio.create_task(self.stopping.wait())
        await asyncio.wait([waiting, stopping], return_when=asyncio.FIRST_COMPLETED)
        stopping.cancel()
        if waiting.cancel():
            raise with_location(SHUTTING_DOWN, call.table, "barrier")
        return waiting.result()

    def _split(self, checked: Checked, repeats: Repeats, share: Share) -> SplitRequest:
        operations: list[tuple[str, str, bool, Split]] = []
        for name, operation, table, _, group in checked.calls:
            home = None if operation.for_every_copy else table.config.home(share)
            config = table.config.model_dump(mode="json") | {"epoch": table.epoch}
            if group is not None:
                config["padding_id"] = [each.config.padding_id for each in group]
            layout = TableLayout(config, home, share)
            fields = operation.fields()
            if isinstance(table, DenseTable) and table.has_moved and "layout" in dict(operation):
                fields["layout"] = table.layout
            try:
                parts = split(type(operation).splitter, fields, layout)
            except Refusal as refusal:
                raise with_location(refusal, name, operation.op) from None
            operations.append((name, operation.op, operation.writes, parts))
        for position, repeat in repeats.items():
            operations.insert(position, repeat)
        return SplitRequest(operations)


def _needs_order(operation: Operation[Any]) -> bool:
    return operation.ordered or (isinstance(operation, SetIfUnset) and operation.if_unset)


def _execution(reply: Message) -> Execution:
    return Execution(reply["results"], "replayed" in reply)
