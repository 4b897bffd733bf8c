"""One server's side of a transaction. `coordinator.py` describes the steps."""

import asyncio
import base64
import logging
import sys
import time
from collections.abc import AsyncIterator, Iterable
from contextlib import AsyncExitStack, asynccontextmanager
from typing import Any

from paramserver.protocol import wire
from paramserver.protocol.layout import SPARE
from paramserver.protocol.retry_keys import RetryKey
from paramserver.protocol.wire import Message

from ..engine import Call, Engine
from ..engine.calls import from_record, tables_of
from ..engine.catalog import RecordTransaction
from ..engine.idempotency import parse_key
from ..engine.loading import Load
from ..engine.saving import CheckpointManager
from ..engine.storage_calls import in_thread
from ..engine.transactions import Placement, Transaction, Transactions
from ..engine.validation import locked
from ..tables.refusals import Refusal, mixed_state
from ..tables.rewrite import Conversion
from . import handover
from .moving import Mover
from .peers import Peers
from .shares import ShareSaver

logger = logging.getLogger("paramserver")

_POLL_SECONDS = 0.25
_LOCK_WAIT_SECONDS = 1.0
_LONGEST_PAUSE_WITHOUT_LEAD = 5.0


def with_part(transaction: Transaction, part: Message) -> Transaction:
    """One server's own. Its calls go as text, since a snapshot may have to hold them."""
    own: Message = {"calls": base64.b64encode(b"".join(wire.encode(part))).decode()}
    if transaction.placement is not None:
        own["placement"] = Placement.parse(part["ops"][0]["placement"])
    return transaction.model_copy(update=own)


class Participant:
    """Each step takes the transaction's id, and is safe to repeat."""

    def __init__(
        self,
        engine: Engine,
        checkpoint_manager: CheckpointManager,
        shares: ShareSaver,
        peers: Peers,
    ) -> None:
        self._engine = engine
        self._shares = shares
        self._checkpoint_manager = checkpoint_manager
        self._peers = peers
        self.mover = Mover(engine, peers)
        self._one_step = asyncio.Lock()
        self._ended = asyncio.Event()
        # For a save or a load. A restart loses these, and a commit then stages again.
        self._pause: AsyncExitStack | None = None
        self._load: Load | None = None
        self._staged: Message | None = None

    @property
    def state(self) -> Transactions:
        return self._engine.catalog.transactions

    async def prepare(self, transaction: Transaction, cluster: str) -> Message:
        """Refuse it, or promise to commit it and lock its tables."""
        if self.state.open is not None and self.state.open.id != transaction.id:
            await self._ask_lead(self.state.open.id)
        await self._engine.rewrites.wait_for(list(tables_of(_calls(transaction))))
        async with self._one_step:
            if self.state.last == transaction.id or self._find(transaction.id):
                return {}
            if self.state.open is not None:
                raise Refusal("not_ready", "an earlier change is still under way; try again")
            async with AsyncExitStack() as pause:
                await pause.enter_async_context(self._paused(transaction))
                await self._check(transaction)
                opened = {"open": transaction.model_dump(), "decided": False}
                if transaction.action == "save":  # It changes no table, so a restart may forget it.
                    self._engine.catalog.transactions = self.state.updated(opened)
                else:
                    await self._record(opened | {"cluster": cluster})
                if transaction.action != "calls":
                    self._pause = pause.pop_all()
            if transaction.action != "save":
                await self._engine.log_writer.sync()
        return {}

    async def stage(self, id: str) -> Message:
        """Start to write this server's share of a checkpoint, or read all of it.

        For calls, verify the rows on disk, and fetch the elements that come to this server.
        """
        async with self._one_step:
            transaction = self._find(id)
            if transaction is not None and self._staged is not None:
                return self._staged
            if transaction is not None and transaction.placement is not None:
                await self.mover.stage(transaction)
                return {}
            if transaction is not None and transaction.action == "calls":
                calls, end = _calls(transaction), Call("", RecordTransaction(changes={}))
                await self._engine.check_rows([*calls, end])  # With `end`, its own locks let it by.
                if (moving := handover.conversion_of(self._engine, calls)) is not None:
                    await handover.take(self._engine, self._peers, id, moving.source.name)
                self._staged = {}
                return self._staged
            if transaction is None or self._pause is None:
                raise Refusal("not_ready", "writes went on before the checkpoint began; try again")
            if transaction.action == "load":
                await self._stage_load(transaction)
            else:
                self._shares.cut(id, self._pause)
                self._pause = None
            self._staged = {}
            return self._staged

    async def hand_over(self, id: str, rank: int, number: int) -> Message:
        return await handover.give(self._engine, self._conversion(id), rank, number)

    async def give(self, id: str, rank: int) -> Message:
        if (transaction := self._find(id)) is None or transaction.placement is None:
            raise Refusal("not_ready", "the step was given up; try again")
        return await self.mover.give(transaction, rank)

    async def decide(self) -> None:
        """At the lead. From here on, the transaction cannot be aborted."""
        async with self._one_step, self._paused():
            await self._record({"decided": True})

    async def commit(self, id: str) -> Message:
        """Gives the `results` of its calls, or why it `failed`, unless it had ended before."""
        async with self._one_step:
            if (transaction := self._find(id)) is None:
                await self._engine.log_writer.sync()
                return {}
            try:
                async with self._paused(transaction):
                    reply = await self._apply(transaction)
            except Refusal as refusal:
                await self._resume()
                if refusal.status in (429, 503) or refusal.code == "disk_full":
                    raise
                # As when a checkpoint's files have gone. Trying for ever would stop all changes.
                logger.error("tables %s missed a change: %s", transaction.tables, refusal.detail)
                mixed = sorted({*self.state.mixed, *transaction.tables})
                async with self._paused():
                    await self._record(_ending(transaction) | {"mixed": mixed})
                reply = {"failed": refusal.detail}
            await self._end()
            await self._engine.log_writer.sync()
            return reply

    async def abort(self, id: str) -> Message:
        """Also ends a save's transaction, which lasts only until every server has its cut."""
        async with self._one_step:
            if (transaction := self._find(id)) is None:
                return {}
            async with self._paused():
                await self._unstage()
                try:
                    await self._record(_ending(transaction))
                except Refusal:  # After a restart, the lead will tell it again.
                    self._engine.catalog.transactions = self.state.updated(_ending(transaction))
            await self._end()
        return {}

    async def until_unlocked(self, tables: Iterable[str]) -> None:
        """Most transactions take milliseconds, so a request waits a little before it is refused."""
        for name in tables if self.state.open else ():
            while self._engine.catalog.is_locked(name):
                try:
                    await asyncio.wait_for(self._ended.wait(), _LOCK_WAIT_SECONDS)
                except TimeoutError:
                    raise locked(name) from None

    async def until_placed(self) -> None:
        """The same for a step of a resize, whatever tables a request names."""
        while self._peers.membership.coming is not None:
            try:
                await asyncio.wait_for(self._ended.wait(), _LOCK_WAIT_SECONDS)
            except TimeoutError:
                raise Refusal("not_ready", "a step of a resize is under way; try again") from None

    async def poll_lead(self) -> None:
        """Away from the lead: abort what it has given up, and do not pause for ever without it."""
        heard_at = time.monotonic()
        while True:
            await asyncio.sleep(_POLL_SECONDS)
            if self.state.open is None or await self._ask_lead(self.state.open.id):
                heard_at = time.monotonic()
            elif time.monotonic() - heard_at > _LONGEST_PAUSE_WITHOUT_LEAD:
                async with self._one_step:
                    await self._unstage()
                    await self._resume()

    async def stop(self) -> None:
        await self._shares.end(self._shares.id)
        async with self._one_step:
            self._engine.ready = False
            self._load = self._staged = None
            await self._resume()

    def _find(self, id: str) -> Transaction | None:
        transaction = self.state.open
        return transaction if transaction is not None and transaction.id == id else None

    def _conversion(self, id: str) -> Conversion:
        calls = _calls(transaction) if (transaction := self._find(id)) else []
        if (found := handover.conversion_of(self._engine, calls)) is None:
            raise Refusal("not_ready", "the change was given up; try again")
        return found

    async def _ask_lead(self, id: str) -> bool:
        """Returns whether it answered. It forgets a commit only when every server has made it."""
        try:
            reply = await self._peers.ask_lead("open_transaction", {}, None, wait_seconds=1)
        except Refusal:
            return False
        if reply["id"] != id:
            await self.abort(id)
        return True

    async def _check(self, transaction: Transaction) -> None:
        engine, key = self._engine, _key(transaction)
        if engine.share.rank == SPARE and transaction.placement is None:
            raise Refusal("wrong_server", "it is a spare, which is in no cluster")
        if transaction.action == "calls":
            await engine.check_exactly(_calls(transaction), key, sys.maxsize)
        elif transaction.action == "save":
            engine.check_ready()
            for name in self.state.mixed:
                raise mixed_state(name)
        elif transaction.restoring and not all(
            table.is_as_loaded for table in engine.catalog.tables.values()
        ):
            raise Refusal("table_in_use", "it has tables that were written", written=True)

    async def _stage_load(self, transaction: Transaction) -> Load:
        name, key = transaction.checkpoint, _key(transaction)
        saved = await in_thread(self._checkpoint_manager.store.open, name)
        saved = saved._replace(names=transaction.names, weights_only=transaction.weights_only)
        load = self._checkpoint_manager.new_load(name, saved, transaction.id, key)
        await load.stage(self.state.updated(self._after_commit(transaction)))
        self._load = load
        return load

    async def _unstage(self) -> None:
        await self.mover.settled()
        load, self._load, self._staged = self._load, None, None
        if load is not None:
            await load.discard()

    async def _apply(self, transaction: Transaction) -> Message:
        if transaction.action == "load":
            load = self._load or await self._stage_load(transaction)
            self._load = self._staged = None
            await load.commit()
            await self._checkpoint_manager.after_load(transaction.checkpoint)
            return {}
        await self.mover.settled()
        engine, calls, key = self._engine, _calls(transaction), _key(transaction)
        # A caller that gave up may have gone on to its next key.
        if key and (engine.idempotency.knows(key) or not any(c.operation.writes for c in calls)):
            key = None
        end = Call("", RecordTransaction(changes=self._after_commit(transaction)))
        commit = await engine.commit_directly([*calls, end], key)
        engine.memory.forget()
        if commit.plans[0].rewrite is not None:  # It goes on, and holds up only its own tables.
            return {"results": [{}]}
        return {"results": (await engine.results(commit))[:-1]}

    def _after_commit(self, transaction: Transaction) -> dict[str, Any]:
        mended = transaction.tables if transaction.replaces else ()
        return _ending(transaction) | {"mixed": [n for n in self.state.mixed if n not in mended]}

    async def _record(self, changes: dict[str, Any]) -> None:
        await self._engine.commit_directly([Call("", RecordTransaction(changes=changes))])

    @asynccontextmanager
    async def _paused(self, to_run: Transaction | None = None) -> AsyncIterator[None]:
        async with AsyncExitStack() as stack:
            if self._pause is None and to_run is not None and to_run.action == "load":
                await stack.enter_async_context(self._checkpoint_manager.paused_for_load())
            elif self._pause is None:
                is_save = to_run is not None and to_run.action == "save"
                pause = self._engine.writes_paused(beside_rewrites=not is_save)
                await stack.enter_async_context(pause)
            yield

    async def _resume(self) -> None:
        pause, self._pause = self._pause, None
        if pause is not None:
            await pause.aclose()

    async def _end(self) -> None:
        self._staged = None
        await self._resume()
        self._ended.set()
        self._ended = asyncio.Event()


def _ending(transaction: Transaction) -> dict[str, Any]:
    return {"open": None, "decided": False, "last": transaction.id, "given": None}


def _key(transaction: Transaction) -> RetryKey | None:
    return parse_key(transaction.key) if transaction.key else None


def _calls(transaction: Transaction) -> list[Call]:
    if not transaction.calls:
        return []
    return from_record(wire.decode(base64.b64decode(transaction.calls))["ops"])
