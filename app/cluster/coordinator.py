"""The lead's side of a change that all servers make, or none does: a two-phase commit.

1. Prepare: each server checks its part, logs it, and locks the tables. The lead goes first.
2. Stage, for a checkpoint: each server reads its share, or makes its cut and starts to write.
   For a change that moves dense elements: each fetches its own, in `handover.py`.
   For a rewrite of rows on disk: each reads its own, and refuses damage.
   For a step of a resize: each fetches what it is to hold, in `moving.py`.
3. The lead logs its decision, and resends the commit until all have it. It commits last.

Until the decision, any failure aborts, and so does a restart of the lead. A save has no third
step: it goes on outside the transaction, in `shares.py`.
"""

import asyncio
import logging
import secrets
import time
from collections.abc import AsyncIterator, Collection, Iterator, Mapping
from contextlib import asynccontextmanager, contextmanager, suppress
from typing import Any

from paramserver.protocol.retry_keys import RetryKey
from paramserver.protocol.wire import Message
from paramserver.transport.sender import CHECKPOINT_SECONDS

from ..engine import Engine
from ..engine.catalog import new_epoch
from ..engine.transactions import Transaction
from ..tables.refusals import Refusal
from . import identity
from .participant import Participant, with_part
from .peers import Peers
from .rounds import RoundBroadcaster

logger = logging.getLogger("paramserver")

_RETRY_SECONDS = 0.25


class Coordinator:
    def __init__(
        self, engine: Engine, peers: Peers, participant: Participant, broadcaster: RoundBroadcaster
    ) -> None:
        self._engine = engine
        self._peers = peers
        self._own = participant
        self.mover = participant.mover
        self._broadcaster = broadcaster
        self._order = asyncio.Lock()
        self._rewrites: dict[asyncio.Event, set[str]] = {}

    @asynccontextmanager
    async def in_order(self, tables: Collection[str] | None = ()) -> AsyncIterator[None]:
        """For what all servers must see in one order. Inside, every earlier change has ended.

        It first waits for rewrites of these tables, or with None of any, and lets others go by.
        """
        while True:
            async with self._order:
                if (rewrite := self._rewrite_of(tables)) is None:
                    await self._finish_earlier()
                    yield
                    return
            await rewrite.wait()

    @contextmanager
    def rewriting(self, tables: Collection[str]) -> Iterator[None]:
        """Enter this in order, and leave it once every server has rewritten these tables."""
        self._rewrites[ended := asyncio.Event()] = set(tables)
        try:
            yield
        finally:
            del self._rewrites[ended]
            ended.set()

    def transaction(
        self, action: str, tables: Collection[str] = (), also: Collection[str] = (), **fields: Any
    ) -> Transaction:
        """It locks what `tables` name too, so that no round closes on only some servers first."""
        live = [table for name, table in self._engine.catalog.tables.items() if name in tables]
        named = {name for table in live for name in table.config.references().values()}
        own = {"tables": sorted(tables), "locks": sorted({*tables, *named, *also})}
        return Transaction.parse({"id": new_epoch(), "action": action, **own, **fields})

    async def run(
        self,
        transaction: Transaction,
        parts: Mapping[int, Message],
        key: RetryKey | None,
        hands_over: bool = False,
    ) -> dict[int, Message]:
        """Commit it everywhere. `parts` are the servers' calls, and their replies are returned."""
        keyed = transaction.model_copy(update={"key": key and str(key)})
        async with self.prepared(keyed, parts, hands_over):
            await self._own.decide()
        try:
            replies = await self._finish()
        except Refusal as refusal:
            detail = (
                f"the change is decided, and completes by itself once this is mended: "
                f"{refusal.detail.rstrip('.')}. Until then, its tables cannot be used"
            )
            raise Refusal("partial_write", detail, **_servers(refusal)) from None
        for rank in [rank for rank, reply in replies.items() if "failed" in reply]:
            detail = (
                f"server {rank} cannot make the change that the others made: "
                f"{replies[rank]['failed']}. Load a checkpoint, or drop the tables"
            )
            raise Refusal("partial_write", detail, servers=[rank], cause="mixed_state")
        return replies

    @asynccontextmanager
    async def prepared(
        self, transaction: Transaction, parts: Mapping[int, Message], hands_over: bool = False
    ) -> AsyncIterator[None]:
        """Prepare and stage it everywhere. Unless it is decided inside, it is then aborted."""
        peers, own = self._peers, self._own
        # Asking first keeps a server that is down from having tables locked at every retry.
        cluster = await identity.agreed(peers) or secrets.token_hex(8)
        everyone = self._participants(transaction)
        each = {
            rank: with_part(transaction, parts[rank]) if rank in parts else transaction
            for rank in everyone
        }
        is_staged = hands_over or transaction.action != "calls"
        wait_seconds = CHECKPOINT_SECONDS if is_staged and not transaction.placement else None
        if transaction.action != "calls":
            # The lead may have lost sight of one, and would pause its writes while that lasts.
            anyone: dict[int, Message] = {rank: {} for rank in peers.others}
            await peers.send("await_rewrites", anyone, wait_seconds=wait_seconds)
        try:
            await own.prepare(each[peers.rank], cluster)
            await self._settle_rounds(transaction)
            messages = {r: {"cluster": cluster, **each[r].model_dump()} for r in everyone[1:]}
            answers = await peers.send("prepare", messages, wait_seconds=wait_seconds)
            peers.accepted(answers | {peers.rank: {}})  # A refusal by only some names its server.
            if is_staged:
                ids = {rank: {"id": transaction.id} for rank in everyone}
                answers = await peers.send(
                    "stage", ids, lambda: own.stage(transaction.id), wait_seconds=wait_seconds
                )
                peers.accepted(answers)
            yield
        finally:
            if not own.state.decided:
                await self._finish()

    async def finish_open_transactions(self) -> None:
        """End what a failure or a restart has left open, whether or not anyone asks again."""
        while True:
            start = time.monotonic()
            # Data from format 1 has no identity, and any transaction gives it one.
            is_nameless = (
                self._own.state.cluster is None
                and self._engine.catalog.tables
                and self._peers.others
            )
            if self._own.state.open is not None or is_nameless:
                with suppress(Refusal):
                    async with self.in_order():
                        if self._own.state.cluster is None and self._peers.others:
                            await self.run(self.transaction("calls"), {}, None)
            # An attempt at a load pauses writes, so a slow one must not follow at once.
            await asyncio.sleep(max(_RETRY_SECONDS, min(time.monotonic() - start, 60)))

    def _participants(self, transaction: Transaction) -> range:
        """With the servers that it adds."""
        coming = len(transaction.placement.peers) if transaction.placement else 0
        return range(max(len(self._peers.everyone), coming))

    def _rewrite_of(self, tables: Collection[str] | None) -> asyncio.Event | None:
        for ended, own in self._rewrites.items():
            if tables is None or not own.isdisjoint(tables):
                return ended
        return None

    async def _finish_earlier(self) -> None:
        try:
            await self._finish()
        except Refusal as refusal:
            detail = f"an earlier change has not reached every server yet: {refusal.detail}"
            raise Refusal("server_unavailable", detail, **_servers(refusal)) from None

    async def _settle_rounds(self, transaction: Transaction) -> None:
        """Have every server follow the barriers' decisions. The lead can make no more for now."""
        try:
            await self._broadcaster.broadcast_all(transaction.locks or None)
        except Refusal as refusal:
            # A server that has lost its barrier cannot follow, and this change may be the remedy.
            if transaction.action == "save" or refusal.status not in (404, 409):
                raise

    async def _finish(self) -> dict[int, Message]:
        """Commit the open transaction if it is decided, and otherwise abort it."""
        peers, own, transaction = self._peers, self._own, self._own.state.open
        if transaction is None:
            return {}
        messages = {rank: {"id": transaction.id} for rank in self._participants(transaction)[1:]}
        if not own.state.decided:
            await own.abort(transaction.id)
            members = {rank: messages[rank] for rank in peers.others}
            await peers.send("abort", members, wait_seconds=1)  # Any that miss it will ask.
            return {}
        await self._engine.log_writer.sync()
        wait_seconds = None if transaction.action == "calls" else CHECKPOINT_SECONDS
        replies = peers.accepted(await peers.send("commit", messages, wait_seconds=wait_seconds))
        return {peers.rank: await own.commit(transaction.id), **replies}


def _servers(refusal: Refusal) -> Message:
    return {"servers": refusal.facts["servers"]} if "servers" in refusal.facts else {}
