"""Describing, creating, changing and dropping a table on every server."""

import sys
from collections import defaultdict

from paramserver._errors import Error
from paramserver._wire import Message

from ..engine import Call, Engine, Outcome, RetryKey
from ..engine.calls import to_record
from ..engine.catalog import Create, Drop, new_epoch
from ..tables.refusals import Refusal
from .descriptions import merged
from .parts import Parts
from .peers import Peers


class ClusterCatalog:
    def __init__(self, engine: Engine, peers: Peers, parts: Parts) -> None:
        self._engine = engine
        self._peers = peers
        self._parts = parts

    async def describe_here(self, name: str | None) -> Message:
        self._engine.check_ready()
        tables = self._engine.catalog.tables
        return {"tables": [tables[each].describe() for each in tables if name in (None, each)]}

    async def listing(self) -> list[Message]:
        found = await self._shares(None)
        return [merged(self._peers.layout, found[name]) for name in sorted(found)]

    async def describe(self, name: str) -> Message:
        shares = (await self._shares(name))[name]
        if not shares:
            raise self._engine.catalog.not_found(name)
        for rank in set(self._peers.everyone) - shares.keys():
            raise Refusal(
                "table_not_found",
                f"table {name!r} is missing on {self._peers.layout.name(rank)}, which was down "
                "when it was created or has lost its data; repeat the create, or load a checkpoint",
            )
        return merged(self._peers.layout, shares)

    async def change(self, call: Call, key: RetryKey | None) -> Outcome:
        """At the lead, and one at a time."""
        if isinstance(call.operation, Create):
            return await self._create(call, call.operation, key)
        if isinstance(call.operation, Drop):
            return await self._drop(call, key)
        self._engine.rehearse([call], key, sys.maxsize)
        return self._described(await self._everywhere(call, key))

    async def _create(self, call: Call, create: Create, key: RetryKey | None) -> Outcome:
        shares = (await self._shares(call.table))[call.table]
        stats = [share["stats"] for share in shares.values()]
        epochs = {own["epoch"] for own in stats}
        is_whole = len(shares) == self._peers.layout.servers
        if is_whole and len(epochs) == 1 and not (key and self._engine.retries.knows(key)):
            self._engine.rehearse([call], key, sys.maxsize)
            return Outcome([merged(self._peers.layout, shares) | {"created": False}])
        # Completing a table that has been written warns its users: a share has been lost.
        is_intact = len(epochs) == 1 and (is_whole or not any(own["version"] for own in stats))
        agreed = {"epoch": epochs.pop() if is_intact else new_epoch(), "rejoins": True}
        call = Call(call.table, create.model_copy(update=agreed))
        await self._parts.rehearse(self._messages(call), key, sys.maxsize)
        replies = await self._everywhere(call, key)
        outcome = self._described(replies)
        outcome.results[0]["created"] = any(r["results"][0]["created"] for r in replies.values())
        return outcome

    async def _drop(self, call: Call, key: RetryKey | None) -> Outcome:
        answers = await self._parts.run(self._messages(call), key, sys.maxsize)
        # Servers that lack it already are in agreement, unless they all do.
        rest = {
            rank: answer
            for rank, answer in answers.items()
            if not (isinstance(answer, Error) and answer.code == "table_not_found")
        }
        replies = list(self._peers.accepted(rest or answers, answers).values())
        return Outcome(replies[0]["results"], all("replayed" in reply for reply in replies))

    async def _everywhere(self, call: Call, key: RetryKey | None) -> dict[int, Message]:
        answers = await self._parts.run(self._messages(call), key, sys.maxsize)
        return self._peers.accepted(answers, answers)

    def _messages(self, call: Call) -> dict[int, Message]:
        return {rank: {"ops": to_record([call])} for rank in self._peers.everyone}

    def _described(self, replies: dict[int, Message]) -> Outcome:
        shares = {rank: reply["results"][0] for rank, reply in replies.items()}
        replayed = all("replayed" in reply for reply in replies.values())
        return Outcome([merged(self._peers.layout, shares)], replayed)

    async def _shares(self, name: str | None) -> dict[str, dict[int, Message]]:
        """By table, then by rank."""
        messages = {rank: {"name": name} for rank in self._peers.everyone}
        answers = await self._peers.send("describe", messages, lambda: self.describe_here(name))
        found: dict[str, dict[int, Message]] = defaultdict(dict)
        for rank, reply in self._peers.accepted(answers).items():
            for description in reply["tables"]:
                found[description["config"]["name"]][rank] = description
        return found
