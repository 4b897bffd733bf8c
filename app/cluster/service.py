"""A server that is one of several, or may become one, from start to stop."""

import asyncio
import logging
from collections.abc import Awaitable, Callable

from paramserver.protocol.layout import SPARE, Layout
from paramserver.protocol.wire import Message

from ..engine import Service
from ..engine.engine import still_loading
from ..engine.save_requests import LoadOptions
from ..settings import Settings
from ..tables.refusals import Refusal
from . import identity
from .coordinator import Coordinator
from .forwarding import Forwarder
from .membership import Membership
from .participant import Participant
from .parts import PartRunner
from .peers import Peers
from .resizing import Resizer
from .rounds import RoundBroadcaster
from .save_load import ClusterCheckpointManager
from .shares import ShareSaver

logger = logging.getLogger("paramserver")

_POLL_SECONDS = 0.1


class ClusterService(Service):
    executor: Forwarder
    checkpoints: ClusterCheckpointManager

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        engine = self.engine
        self.peers = peers = Peers(
            Membership(settings, engine.catalog),
            settings.token_text,
            settings.tls_ca,
            lambda: engine.catalog.transactions.cluster,
            lambda: engine.replication.confirm(),
        )
        self._broadcaster = broadcaster = RoundBroadcaster(engine, peers)
        manager = self.checkpoint_manager
        self.shares = shares = ShareSaver(manager, peers)
        self.participant = participant = Participant(engine, manager, shares, peers)
        self._coordinator = coordinator = Coordinator(engine, peers, participant, broadcaster)
        self.parts = PartRunner(engine, peers, broadcaster, participant)
        self.executor = Forwarder(engine, peers, self.parts, participant, coordinator)
        self.checkpoints = ClusterCheckpointManager(manager, shares, peers, coordinator)
        self.resizer = Resizer(engine, peers, coordinator, self.executor, self.checkpoints)

    def layout(self) -> Layout:
        return self.peers.layout

    def check_recovered(self) -> None:
        """Until then its place in the cluster may be an earlier one, which no caller must hear."""
        if not self._recovered or (self._persistence and self._persistence.is_recovering):
            raise still_loading()

    async def checkpointing(self) -> Message:
        """Of the servers that answer."""
        if not self.peers.others:
            return self.checkpointing_here()
        others: dict[int, Message] = {rank: {} for rank in self.peers.others}
        answers = await self.peers.send("checkpointing", others, wait_seconds=1)
        answers[self.peers.rank] = self.checkpointing_here()
        replies = [reply for _, reply in sorted(answers.items()) if isinstance(reply, dict)]
        return {
            "running": [each for reply in replies for each in reply["running"]],
            "timer": next((reply["timer"] for reply in replies if reply["timer"]), None),
        }

    def release_waiters(self) -> None:
        super().release_waiters()
        self.executor.stopping.set()

    async def stop(self, running: asyncio.Task[None] | None) -> None:
        self.checkpoint_manager.is_stopped = True  # so that no load takes a pause after this
        await self.participant.stop()
        await super().stop(running)
        await self.peers.close()

    async def _check_peers(self) -> None:
        if self.peers.rank != SPARE:
            await identity.check_at_start(self.peers)

    async def _restore(self, name: str) -> None:
        """The lead restores all servers together, so that none is rolled back alone."""
        if not self.peers.others:
            return await super()._restore(name)
        if not self.peers.is_lead:
            await _once_all_are_up(lambda: self.peers.ask_lead("ping", {}, None))
            if not self.engine.catalog.tables:
                logger.warning("--restore is ignored, since server 0 restored nothing")
            return
        try:
            await _once_all_are_up(
                lambda: self.checkpoints.load(name, LoadOptions(), None, restoring=True)
            )
        except Refusal as refusal:
            if not refusal.facts.get("written"):
                raise
            logger.warning("--restore is ignored: %s", refusal.detail)

    def _background(self) -> list[Awaitable[None]]:
        work = [*super()._background(), identity.learn_placement(self.engine, self.peers)]
        if not self.peers.is_lead:
            return [*work, self.participant.poll_lead(), self.shares.poll_lead()]
        rounds = [self._broadcaster.resend(), self._broadcaster.watch_servers()]
        return [*work, *rounds, self._coordinator.finish_open_transactions(), self.resizer.run()]


async def _once_all_are_up(attempt: Callable[[], Awaitable[object]]) -> None:
    said = None
    while True:
        try:
            await attempt()
            return
        except Refusal as refusal:
            if refusal.status != 503:
                raise
            if said != (said := refusal.facts.get("servers")):
                logger.warning("--restore is waiting: %s", refusal.detail)
        await asyncio.sleep(_POLL_SECONDS)
