"""Checkpoints of a whole cluster. The lead runs each, and every server does its own share."""

from typing import Any

from paramserver.protocol.keys import RetryKey
from paramserver.protocol.wire import Message
from paramserver.transport.sender import CHECKPOINT_SECONDS

from ..engine.saving import CheckpointManager
from ..engine.storage_calls import in_thread
from ..storage.checkpoints import summary
from ..storage.manifest import Manifest
from .coordinator import Coordinator
from .peers import Peers


class ClusterCheckpointManager:
    """The calls of `CheckpointManager`, for the cluster."""

    def __init__(self, own: CheckpointManager, peers: Peers, coordinator: Coordinator) -> None:
        self._own = own
        self._peers = peers
        self._coordinator = coordinator
        self.listing = own.listing

    async def save(self, name: str, base: str | None, meta: Any, key: RetryKey | None) -> Message:
        if not self._peers.is_lead:
            return await self._relay("save", key, name=name, base=base, meta=meta)
        async with self._coordinator.in_order():
            return await self._own.save(name, base, meta, key, self._save_shares)

    async def load(self, name: str, key: RetryKey | None, restoring: bool = False) -> Message:
        if not self._peers.is_lead:
            return await self._relay("load", key, name=name)
        async with self._coordinator.in_order():
            if replayed := self._own.loaded_before(name, key):
                return replayed
            saved = (await in_thread(self._own.store.open, name)).top.manifest
            transaction = self._coordinator.transaction(
                "load", saved.tables, checkpoint=name, restoring=restoring, replaces=True
            )
            await self._coordinator.run(transaction, {}, key)
        return summary(name, saved)

    async def verify(self, name: str) -> Message:
        if not self._peers.is_lead:
            return await self._relay("verify", None, name=name)
        async with self._coordinator.in_order():
            messages = {rank: {"name": name} for rank in self._peers.everyone}
            answers = await self._peers.send(
                "verify", messages, lambda: self._own.verify(name), wait_seconds=CHECKPOINT_SECONDS
            )
        return self._peers.accepted(answers)[self._peers.rank]

    async def delete(self, name: str, key: RetryKey | None) -> Message:
        if not self._peers.is_lead:
            return await self._relay("delete", key, name=name)
        async with self._coordinator.in_order():
            return await self._own.delete(name, key)

    async def _relay(self, call: str, key: RetryKey | None, **fields: Any) -> Message:
        return await self._peers.ask_lead(
            "checkpoint", {"call": call, **fields}, key, CHECKPOINT_SECONDS
        )

    async def _save_shares(self, name: str, base: str | None, **header: Any) -> Manifest:
        transaction = self._coordinator.transaction("save", checkpoint=name, base=base)
        async with self._coordinator.prepared(transaction, {}) as shares:
            ids = [reply["id"] for reply in shares.values()]
            return await in_thread(self._own.store.publish, name, ids, **header)
