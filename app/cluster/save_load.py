"""Checkpoints of a whole cluster. The lead runs each, and every server does its own share."""

import asyncio
from typing import Any

from paramserver.protocol.retry_keys import RetryKey
from paramserver.protocol.wire import Message
from paramserver.transport.sender import CHECKPOINT_SECONDS

from ..engine.loading import load_result
from ..engine.save_requests import LoadOptions, Save
from ..engine.saving import CheckpointManager
from ..engine.storage_calls import in_thread
from ..storage.manifest import Manifest
from .coordinator import Coordinator
from .peers import Peers
from .shares import ShareSaver


class ClusterCheckpointManager:
    """The calls of `CheckpointManager`, for the cluster."""

    def __init__(
        self, own: CheckpointManager, shares: ShareSaver, peers: Peers, coordinator: Coordinator
    ) -> None:
        self._own = own
        self._shares = shares
        self._peers = peers
        self._coordinator = coordinator
        self.one_at_a_time = asyncio.Lock()  # A step of a resize takes it too.
        self.listing = own.listing

    async def save(self, save: Save, key: RetryKey | None) -> Message:
        if not self._peers.is_lead:
            return await self._relay("save", key, **save.model_dump(exclude_defaults=True))
        async with self.one_at_a_time:
            return await self._own.save(
                save, key, self._save_shares if self._peers.others else None
            )

    async def load(
        self, name: str, options: LoadOptions, key: RetryKey | None, restoring: bool = False
    ) -> Message:
        if not self._peers.is_lead:
            return await self._relay(
                "load", key, name=name, **options.model_dump(exclude_defaults=True)
            )
        async with self.one_at_a_time:
            if not self._peers.others:
                return await self._own.load(name, options, key)
            return await self._load_shares(name, options, key, restoring)

    async def _load_shares(
        self, name: str, options: LoadOptions, key: RetryKey | None, restoring: bool
    ) -> Message:
        async with self._coordinator.in_order(None):
            if replayed := self._own.loaded_before(name, key):
                return replayed
            saved = self._own.choose(await in_thread(self._own.store.open, name), options)
            transaction = self._coordinator.transaction(
                "load",
                set(saved.chosen.values()),
                checkpoint=name,
                names=saved.names,
                weights_only=saved.weights_only,
                restoring=restoring,
                replaces=True,
            )
            await self._coordinator.run(transaction, {}, key)
        return load_result(name, saved)

    async def pin(self, name: str, pinned: bool) -> Message:
        if not self._peers.is_lead:
            return await self._relay("pin", None, name=name, pin=pinned)
        return await self._own.pin(name, pinned)

    async def verify(self, name: str) -> Message:
        if not self._peers.is_lead:
            return await self._relay("verify", None, name=name)
        async with self.one_at_a_time:
            if not self._peers.others:
                return await self._own.verify(name)
            messages = {rank: {"name": name} for rank in self._peers.everyone}
            answers = await self._peers.send(
                "verify", messages, lambda: self._own.verify(name), wait_seconds=CHECKPOINT_SECONDS
            )
        return self._peers.accepted(answers)[self._peers.rank]

    async def delete(self, name: str, key: RetryKey | None) -> Message:
        if not self._peers.is_lead:
            return await self._relay("delete", key, name=name)
        async with self.one_at_a_time:
            return await self._own.delete(name, key)

    async def _relay(self, call: str, key: RetryKey | None, **fields: Any) -> Message:
        return await self._peers.ask_lead(
            "checkpoint", {"call": call, **fields}, key, CHECKPOINT_SECONDS
        )

    async def _save_shares(self, save: Save, **header: Any) -> Manifest:
        """Writes are paused, and other changes wait, only while the servers make their cuts."""
        peers, own, coordinator = self._peers, self._shares, self._coordinator
        transaction = coordinator.transaction("save", checkpoint=save.name)
        step = {"id": (id := transaction.id)}
        try:
            await own.begin(id, save)
            await peers.ask_others("begin_save", step | save.model_dump(), CHECKPOINT_SECONDS)
            async with coordinator.in_order(None), coordinator.prepared(transaction, {}):
                pass
            everyone = dict.fromkeys(peers.everyone, step)
            answers = await peers.send(
                "await_save", everyone, lambda: own.written(id), wait_seconds=CHECKPOINT_SECONDS
            )
            ids = [reply["id"] for reply in peers.accepted(answers).values()]
            return await in_thread(self._own.store.publish, save.name, ids, **header)
        finally:
            await own.end(id)
            # Any that miss it will ask.
            await peers.send("end_save", dict.fromkeys(peers.others, step), wait_seconds=1)
