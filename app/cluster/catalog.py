"""Describing, creating, changing, copying and dropping a table on every server."""

import sys
from collections import defaultdict
from collections.abc import Collection
from contextlib import ExitStack

from paramserver.protocol.retry_keys import RetryKey
from paramserver.protocol.splitting import PART_VERSION
from paramserver.protocol.wire import Message

from ..engine import Call, Engine, Execution
from ..engine.calls import to_record
from ..engine.catalog import Create, Drop, new_epoch
from ..engine.changes import Change, Copy, Declare
from ..engine.placing import resized
from ..tables.refusals import Refusal, mixed_state
from . import handover
from .coordinator import Coordinator
from .descriptions import merged
from .participant import Participant
from .peers import Peers

Shares = dict[int, Message]  # a table's descriptions, by rank


class ClusterCatalog:
    def __init__(
        self, engine: Engine, peers: Peers, participant: Participant, coordinator: Coordinator
    ) -> None:
        self._engine = engine
        self._peers = peers
        self._participant = participant
        self._coordinator = coordinator

    async def describe_here(self, name: str | None) -> Message:
        await self._participant.until_unlocked([name] if name else [])
        await self._engine.rewrites.wait_for([name] if name else [], writes=False)
        self._engine.check_ready()
        tables = self._engine.catalog.tables
        wanted = tables if name is None else tables.keys() & {name}
        described = [tables[each].describe() for each in wanted]
        await self._engine.log_writer.written()
        return {"tables": described}

    async def listing(self) -> list[Message]:
        found = await self._all_shares(None)
        return [merged(self._peers.layout, found[name]) for name in sorted(found)]

    async def describe(self, name: str) -> Message:
        shares, earlier = await self._shares(name), None
        # A change may have come between the answers, so ask until they agree or stand still.
        while not self._agree(shares) and _epochs(shares) != earlier:
            shares, earlier = await self._shares(name), _epochs(shares)
        if not shares:
            raise self._engine.catalog.not_found(name)
        if missing := set(self._peers.everyone) - shares.keys():
            lost = self._peers.layout.name(min(missing))
            raise Refusal(
                "table_not_found",
                f"table {name!r} is missing on {lost}, which has lost its data; "
                "repeat the create, or load a checkpoint",
            )
        if not self._agree(shares):
            raise mixed_state(name)
        return merged(self._peers.layout, shares)

    async def change(self, call: Call, key: RetryKey) -> Execution:
        """Create, patch, copy or drop. At the lead."""
        with ExitStack() as until_described:
            return await self._change(call, key, until_described)

    async def _change(self, call: Call, key: RetryKey, until_described: ExitStack) -> Execution:
        name, operation = call
        async with self._coordinator.in_order([name]):
            if not self._peers.others:  # They have left meanwhile.
                raise resized()
            if is_repeat := self._engine.idempotency.knows(key):
                result = (await self._engine.execute([call], key)).results[0]
            elif isinstance(operation, Create):
                shares = await self._shares(name)
                if len(shares) == self._peers.layout.servers:
                    return self._existing(call, shares)
                result = await self._create(name, operation, shares, key)
            elif isinstance(operation, Drop):
                if not (shares := await self._shares(name)):
                    raise self._engine.catalog.not_found(name)
                result = await self._run(call, shares, key, replaces=True)
            else:
                result = await self._patch_or_copy(call, key, until_described)
        if isinstance(operation, Drop):
            return Execution([{"dropped": name}], is_repeat)
        # This waits for the servers' rewrites, while other tables' changes go on.
        shares = await self._shares(operation.name if isinstance(operation, Copy) else name)
        result = {field: own for field, own in result.items() if field != PART_VERSION}
        return Execution(
            [result | (merged(self._peers.layout, shares) if shares else {})], is_repeat
        )

    async def _patch_or_copy(
        self, call: Call, key: RetryKey, until_described: ExitStack
    ) -> Message:
        engine, (name, change) = self._engine, call
        assert isinstance(change, Change)
        engine.dry_run([call], None, sys.maxsize)
        config = change.config(table := engine.catalog[name])
        if isinstance(change, Declare):
            call = Call(name, change.with_changes(table))
        if is_copy := isinstance(change, Copy):
            await self.describe(name)  # A copy would hide a mixture.
        also = [name, *table.config.references().values(), *config.references().values()]
        transaction = self._coordinator.transaction("calls", [config.name], also)
        parts = {rank: {"ops": to_record([call])} for rank in self._peers.everyone}
        hands_over = handover.conversion_of(engine, [call]) is not None
        if (conversion := change.conversion(table)) is not None:
            hands_over |= bool(conversion.source.verification())  # which is done in the same step
            until_described.enter_context(self._coordinator.rewriting(conversion.held_up()))
        await self._coordinator.run(transaction, parts, key, hands_over)
        return {"created": True} if is_copy else {"epoch": table.epoch}

    def _existing(self, call: Call, shares: Shares) -> Execution:
        if not self._agree(shares):
            raise mixed_state(call.table)
        self._engine.dry_run([call], None, sys.maxsize)
        assert isinstance(call.operation, Create)
        outcome = call.operation.outcome(self._engine.catalog[call.table], created=False)
        return Execution([merged(self._peers.layout, shares) | outcome])

    async def _create(self, name: str, create: Create, shares: Shares, key: RetryKey) -> Message:
        # If a written table has lost a share, a new epoch warns its users of that.
        if len(epochs := set(_epochs(shares).values())) > 1:
            raise mixed_state(name)
        is_intact = len(epochs) == 1 and not any(own["stats"]["version"] for own in shares.values())
        agreed: Message = {"epoch": epochs.pop() if is_intact else new_epoch(), "rejoins": True}
        agreed["survivor"] = next(iter(shares.values()), None)
        call, named = Call(name, create.model_copy(update=agreed)), create.config.references()
        await self._run(call, self._peers.everyone, key, also=named.values())
        return {"created": True}

    async def _run(
        self,
        call: Call,
        ranks: Collection[int],
        key: RetryKey,
        also: Collection[str] = (),
        replaces: bool = False,
    ) -> Message:
        transaction = self._coordinator.transaction("calls", [call.table], also, replaces=replaces)
        parts = {rank: {"ops": to_record([call])} for rank in ranks}
        replies = await self._coordinator.run(transaction, parts, key)
        return next(iter(replies[self._peers.rank]["results"]), {})

    def _agree(self, shares: Shares) -> bool:
        is_whole = len(shares) in (0, self._peers.layout.servers)
        return is_whole and len(set(_epochs(shares).values())) <= 1

    async def _shares(self, name: str) -> Shares:
        return (await self._all_shares(name))[name]

    async def _all_shares(self, name: str | None) -> dict[str, Shares]:
        layout = self._peers.layout
        messages = {rank: {"name": name} for rank in self._peers.everyone}
        answers = await self._peers.send("describe", messages, lambda: self.describe_here(name))
        if self._peers.layout.version != layout.version:
            raise resized()
        found: dict[str, Shares] = defaultdict(dict)
        for rank, reply in self._peers.accepted(answers).items():
            for description in reply["tables"]:
                found[description["config"]["name"]][rank] = description
        return found


def _epochs(shares: Shares) -> dict[int, str]:
    return {rank: share["stats"]["epoch"] for rank, share in shares.items()}
