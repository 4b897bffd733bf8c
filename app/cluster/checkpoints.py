"""Checkpoints of a whole cluster. The lead runs each, and every server does its own share."""

import asyncio
import secrets
from typing import Any

from paramserver._courier import A_DAY
from paramserver._wire import Message

from ..engine import Engine, RetryKey
from ..engine.catalog import new_epoch
from ..engine.checkpointing import Checkpointing
from .leases import LEASE_SECONDS
from .peers import Peers
from .rounds import Announcer


class ClusterCheckpointing:
    """The calls of `Checkpointing`, for the cluster."""

    def __init__(
        self,
        engine: Engine,
        own: Checkpointing,
        peers: Peers,
        announcer: Announcer,
        order: asyncio.Lock,
    ) -> None:
        self._engine = engine
        self._own = own
        self._peers = peers
        self._announcer = announcer
        self._order = order
        self.listing = own.listing

    async def save(self, name: str, base: str | None, meta: Any, key: RetryKey | None) -> Message:
        if not self._peers.is_lead:
            return await self._relay("save", key, name=name, base=base, meta=meta)
        async with self._order:
            return await self._own.save(name, base, meta, key, self._save_shares)

    async def load(self, name: str, key: RetryKey | None, restoring: bool = False) -> Message:
        if not self._peers.is_lead:
            return await self._relay("load", key, name=name)
        async with self._order:
            if replayed := self._own.loaded_before(name, key):
                return replayed
            await self._on_all("check_load", {"name": name, "restoring": restoring})
            epoch = new_epoch()

            async def load_elsewhere() -> None:
                messages = {rank: {"name": name, "epoch": epoch} for rank in self._peers.others}
                answers = await self._peers.send("load", messages, patience=A_DAY)
                self._peers.accepted(answers, writers=answers)

            # The lead goes last, so that it remembers the key only when all is done.
            return await self._own.load(name, key, epoch, first=load_elsewhere)

    async def verify(self, name: str) -> Message:
        if not self._peers.is_lead:
            return await self._relay("verify", None, name=name)
        async with self._order:
            return await self._on_all("verify", {"name": name})

    async def delete(self, name: str, key: RetryKey | None) -> Message:
        if not self._peers.is_lead:
            return await self._relay("delete", key, name=name)
        async with self._order:
            return await self._own.delete(name, key)

    async def _relay(self, call: str, key: RetryKey | None, **fields: Any) -> Message:
        return await self._peers.ask_lead("checkpoint", {"call": call, **fields}, key, A_DAY)

    async def _on_all(self, action: str, fields: Message) -> Message:
        messages = dict.fromkeys(self._peers.everyone, fields)
        local = getattr(self._own, action)
        answers = await self._peers.send(action, messages, lambda: local(**fields), patience=A_DAY)
        return self._peers.accepted(answers)[self._peers.rank]

    async def _save_shares(self, name: str, base: str | None) -> list[str]:
        """The lead's writes are paused, so once the others have caught up no round is closing."""
        await self._announcer.announce_all()
        lease = {"lease": secrets.token_hex(8)}
        try:
            # Each asking renews the lease of those that are waiting for a slower one.
            paused = False
            while not paused:
                replies = await self._peers.ask_others("pause", lease, LEASE_SECONDS)
                paused = all(reply["paused"] for reply in replies)
            messages = dict.fromkeys(self._peers.everyone, lease | {"name": name, "base": base})
            answers = await self._peers.send(
                "save", messages, lambda: self._own.save_share(name, base), patience=A_DAY
            )
        finally:
            await self._peers.send("resume", dict.fromkeys(self._peers.others, lease), patience=1)
        return [reply["id"] for reply in self._peers.accepted(answers).values()]
