"""The lead's side of a resize: checking that it can work, and running its steps to the end."""

import asyncio
import logging
import secrets
import time

from paramserver.protocol.errors import Error
from paramserver.protocol.layout import LEAD, SLOTS, SPARE, Layout
from paramserver.protocol.wire import Message

from ..engine import Call, Engine
from ..engine.calls import to_record
from ..engine.placing import Place
from ..engine.transactions import Placement
from ..tables.refusals import Refusal
from . import steps
from .coordinator import Coordinator
from .forwarding import Forwarder
from .peers import Peers
from .save_load import ClusterCheckpointManager

logger = logging.getLogger("paramserver")

_RETRY_SECONDS, _ADMIT_SECONDS = 0.25, 10.0
_MOST_EARLIER = 64


class Resizer:
    def __init__(
        self,
        engine: Engine,
        peers: Peers,
        coordinator: Coordinator,
        forwarder: Forwarder,
        checkpoints: ClusterCheckpointManager,
    ) -> None:
        self._engine, self._peers, self._coordinator = engine, peers, coordinator
        self._forwarder, self._checkpoints = forwarder, checkpoints
        self.process = secrets.token_hex(8)  # by which two URLs are seen to be one server
        self._target: list[str] | None = None  # while it is working on one
        self._error: str | None = None  # why it waits, or why it has stopped
        self._is_wanted = asyncio.Event()
        self._one_request = asyncio.Lock()

    async def request(self, target: list[str] | None) -> Message:
        """Start towards these servers, unless it is there or on its way. Gives the status."""
        self._engine.check_ready()
        if not self._peers.is_lead:
            return await self._peers.ask_lead("resize", {"peers": target}, None)
        async with self._one_request:
            if target is not None and self._target not in (None, target):
                detail = f"a resize to {','.join(self._target or ())} is under way; let it finish"
                raise Refusal("cannot_resize", detail)
            is_there = target == self._peers.layout.entries and not self._unfinished()
            if target is not None and self._target is None and not is_there:
                await self._check(target)
                self._target, self._error = target, None
                self._is_wanted.set()
        return self._status()

    async def run(self) -> None:
        """It does not depend on the caller, and after a restart it goes on by itself."""
        while True:
            self._target = self._target or (self._error is None and self._unfinished()) or None
            if self._target is None:
                await self._is_wanted.wait()
            self._is_wanted.clear()
            if (target := self._target) is None:
                continue
            try:
                while await self._step(target):
                    self._error = None
                self._target = self._error = None
                logger.info("the cluster now has the servers %s", ",".join(target))
            except Refusal as refusal:
                if refusal.detail != self._error:
                    logger.warning("the resize is held up: %s", refusal.detail)
                self._error = refusal.detail
                if refusal.status not in (429, 503) or not self._unfinished():
                    self._target = None
                await asyncio.sleep(_RETRY_SECONDS)

    def _unfinished(self) -> list[str] | None:
        state = self._engine.catalog.transactions
        if state.decided and state.open and state.open.placement:
            return state.open.placement.target or state.open.placement.peers
        return state.placement.target if state.placement else None

    def _status(self) -> Message:
        layout, target = self._peers.layout, self._target or self._unfinished()
        over = steps.surpluses(self._with_own_url(target), target) if target else []
        return {
            "peers": layout.entries,
            "target": target,
            "running": self._target is not None,
            "left": sum(count for count in over if count > 0) / SLOTS,
            "error": self._error,
        }

    def _with_own_url(self, target: list[str]) -> Layout:
        """A server that was started alone learns its URL from the resize."""
        layout = self._peers.layout
        return layout if layout.servers > 1 else Layout(target[:1], layout.share.placement)

    async def _check(self, target: list[str]) -> None:
        """Refuse what cannot work, before anything has moved."""
        peers, layout = self._peers, self._with_own_url(target)
        if target[0] != layout.entries[0]:
            raise Refusal("cannot_resize", f"rank 0 stays, so list {layout.entries[0]} first")
        if self._engine.settings.is_paired and layout.servers == 1 and "+" not in target[0]:
            raise Refusal("cannot_resize", "rank 0 has a standby, so list it as URL+URL")
        try:
            async with self._coordinator.in_order(None):  # A load or a change ends first.
                tables = await self._forwarder.listing()
                for table in tables:
                    await self._forwarder.describe(table["config"]["name"])
        except Refusal as refusal:
            raise Refusal("cannot_resize", refusal.detail) from None
        after = steps.outcome(layout, target)
        asked = {"tables": tables, "servers": after.servers, "placement": after.share.placement}
        # Ranks count from 1 here, so that the lead too is called by its URL.
        addresses = Layout(["", *target])
        messages = {rank + 1: asked | {"rank": rank} for rank in range(after.servers)}
        answers = await peers.send("admit", messages, wait_seconds=_ADMIT_SECONDS, layout=addresses)
        seen: dict[str, str] = {}
        for entry, answer in zip(target, (answers[rank] for rank in messages), strict=True):
            if fault := await self._fault(entry, answer, entry in layout.entries, seen):
                raise Refusal("cannot_resize", f"{entry}: {fault}. Nothing has moved")
            assert not isinstance(answer, Error)
            seen[answer["process"]] = entry

    async def _fault(
        self, entry: str, answer: Message | Error, is_member: bool, seen: dict[str, str]
    ) -> str | None:
        if isinstance(answer, Error):
            return answer.detail.rstrip(".")
        if answer["process"] in seen:
            return f"it is the same server as {seen[answer['process']]}"
        if not seen and answer["process"] != self.process:
            return "rank 0 stays and comes first, and this is another server"
        if is_member:
            return None
        if not answer["is_spare"]:
            return "it is in a cluster, or has tables; start a new one with --spare"
        if answer["copies"] != entry.count("+http") + 1:
            return "list a pair as URL+URL, and a server without a standby as one URL"
        if self._engine.settings.data_dir and not answer["is_durable"]:
            return "it has no --data-dir, so a restart would lose its share"
        settings, theirs = self._engine.settings, answer["checkpoints"]
        own = {each["name"] for each in await self._checkpoints.listing()}
        saves = own or settings.checkpoint_dir or settings.checkpoint_every
        if saves and (theirs is None or (own and own.isdisjoint(theirs))):
            return (
                "saves would fail, since it does not see rank 0's; give both one --checkpoint-dir"
            )
        return None

    async def _step(self, target: list[str]) -> bool:
        """Gives whether there was one to take."""
        peers, arriving = self._peers, {}
        async with self._coordinator.in_order():  # A step that was decided ends first.
            layout = self._with_own_url(target)
        if layout.entries == target and not self._unfinished():
            return False
        is_last = False
        if not set(target) <= set(layout.entries):
            after = steps.joined(layout, target)
        elif move := steps.next_move(layout, target):
            offer = await self._offer(move)
            after = steps.with_slots(layout, range(offer["start"], offer["stop"]), move.taker)
            arriving = {move.taker: offer["arriving"]}
        elif (rehomed := steps.with_holders(layout, target)) is not None:
            after = rehomed
        else:
            after, is_last = steps.finished(layout, target), True
        async with self._checkpoints.one_at_a_time, self._coordinator.in_order(None):
            began_at = time.monotonic()
            stored = self._engine.catalog.transactions.placement
            earlier = [*(stored.earlier if stored else ()), ",".join(peers.layout.entries)]
            earlier = [each for each in dict.fromkeys(earlier) if each != ",".join(target)]
            shared = {
                "peers": after.entries,
                "earlier": earlier[-_MOST_EARLIER:],
                **(after.share.placement or {}),
            }
            everyone = (after if after.servers > layout.servers else layout).entries
            placements = {
                rank: Placement.parse(
                    shared | {"rank": _rank_in(after, entry), "target": None if is_last else target}
                )
                for rank, entry in enumerate(everyone)
            }
            await self._commit(placements, arriving)
        await asyncio.sleep(time.monotonic() - began_at)  # Training gets half of the time.
        return True

    async def _offer(self, move: steps.Move) -> Message:
        message = {move.giver: {"slots": move.slots}}
        answers = await self._peers.send(
            "offer", message, lambda: self._coordinator.mover.offer(move.slots), wait_seconds=600
        )
        return self._peers.accepted(answers)[move.giver]

    async def _commit(self, placements: dict[int, Placement], arriving: dict[int, int]) -> None:
        coordinator, tables = self._coordinator, list(self._engine.catalog.tables)
        parts = {
            rank: {
                "ops": to_record([Call("", Place(placement=own, arriving=arriving.get(rank, 0)))])
            }
            for rank, own in placements.items()
        }
        transaction = coordinator.transaction("calls", also=tables, placement=placements[LEAD])
        await coordinator.run(transaction, parts, None, hands_over=True)


def _rank_in(layout: Layout, entry: str) -> int:
    return layout.entries.index(entry) if entry in layout.entries else SPARE
