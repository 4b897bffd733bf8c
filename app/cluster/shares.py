"""One server's share of a checkpoint, which it writes while the cluster goes on."""

import asyncio
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass

from paramserver.protocol.wire import Message

from ..engine.save_requests import Save
from ..engine.saving import CheckpointManager
from ..engine.storage_calls import in_thread
from ..storage.checkpoints import Destination
from ..storage.manifest import Manifest
from ..tables.refusals import Refusal
from .peers import Peers

_POLL_SECONDS = 0.25


@dataclass
class _Share:
    id: str
    save: Save
    place: Destination
    writing: asyncio.Task[Manifest] | None = None


class ShareSaver:
    """The lead calls `begin`, `cut`, `written` and `end` with one id. Each is safe to repeat."""

    def __init__(self, checkpoint_manager: CheckpointManager, peers: Peers) -> None:
        self._checkpoint_manager = checkpoint_manager
        self._peers = peers
        self._one_step = asyncio.Lock()
        self._share: _Share | None = None

    @property
    def id(self) -> str | None:
        return self._share.id if self._share else None

    async def begin(self, id: str, save: Save) -> Message:
        if self.id not in (None, id):
            await self.end(self.id)
        async with self._one_step:
            if self._share is None:
                self._share = _Share(id, save, await self._checkpoint_manager.open_save(save))
        return {}

    def cut(self, id: str, pause: AsyncExitStack) -> None:
        """Start to save the tables as they are in this pause. It takes the pause over."""
        share = self._find(id)
        save = self._checkpoint_manager.save_share(share.save, share.place, pause.pop_all())
        share.writing = asyncio.create_task(save)

    async def written(self, id: str) -> Message:
        if (writing := self._find(id).writing) is not None:
            await asyncio.wait([writing])
        if writing is None or writing.cancelled():
            raise _interrupted()
        return {"id": writing.result().id}

    async def end(self, id: str | None) -> Message:
        """Stop writing. The share stays only if the lead has published the checkpoint."""
        async with self._one_step:
            if (share := self._share) is None or share.id != id:
                return {}
            self._share = None
            if share.writing is not None:
                await asyncio.sleep(0)  # A task that has not started would keep its pause.
                share.writing.cancel()
                await asyncio.gather(share.writing, return_exceptions=True)
            with suppress(Refusal):
                discard = self._checkpoint_manager.store.discard
                await in_thread(discard, share.save.name, self._peers.rank)
        return {}

    async def poll_lead(self) -> None:
        """Away from the lead: end a save that it has forgotten, as it does when it restarts."""
        while True:
            await asyncio.sleep(_POLL_SECONDS)
            if (id := self.id) is not None:
                with suppress(Refusal):
                    reply = await self._peers.ask_lead("open_transaction", {}, None, 1)
                    if reply["save"] != id:
                        await self.end(id)

    def _find(self, id: str) -> _Share:
        if self._share is None or self._share.id != id:
            raise _interrupted()
        return self._share


def _interrupted() -> Refusal:
    return Refusal("not_ready", "a restart has interrupted the save; try again")
