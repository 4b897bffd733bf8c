"""Saving checkpoints on a timer, for `--checkpoint-every`."""

import asyncio
import logging
from datetime import UTC, datetime
from typing import Protocol

from paramserver.protocol.retry_keys import RetryKey

from ..storage.checkpoints import chain_length
from ..tables.plan import Result
from ..tables.refusals import Refusal
from .catalog import Catalog
from .save_requests import Save

logger = logging.getLogger("paramserver")

_PREFIX = "auto-"
_FULL_EVERY = 24
_FIRST_RETRY_SECONDS, _LONGEST_RETRY_SECONDS = 5.0, 600.0


class Saver(Protocol):
    async def listing(self) -> list[Result]: ...
    async def save(self, save: Save, key: RetryKey | None) -> Result: ...


class CheckpointTimer:
    """After a restart, the checkpoints tell it when the next is due, and what to build on."""

    def __init__(self, every: float, full_every: int | None) -> None:
        self._every, self._full_every = every, full_every or _FULL_EVERY
        self._base: str | None = None
        self._chain_length = 0
        self.failures = 0
        self.error: str | None = None  # why the latest attempt failed

    def describe(self) -> Result:
        return {"every_seconds": self._every, "failures": self.failures, "error": self.error}

    async def run(self, saver: Saver, catalog: Catalog) -> None:
        wait, retry = await self._resume(saver), _FIRST_RETRY_SECONDS
        while True:
            await asyncio.sleep(wait)
            try:
                # Empty checkpoints must not push out those of a server that lost its tables.
                if catalog.tables:
                    await self._save(saver)
            except Exception as error:
                is_refusal = isinstance(error, Refusal)
                self.error = error.detail if isinstance(error, Refusal) else type(error).__name__
                self.failures += 1
                logger.error("a timed checkpoint failed: %s", self.error, exc_info=not is_refusal)
                wait, retry = min(retry, self._every), min(2 * retry, _LONGEST_RETRY_SECONDS)
            else:
                self.error, wait, retry = None, self._every, _FIRST_RETRY_SECONDS

    async def _resume(self, saver: Saver) -> float:
        """Gives the seconds until the next save."""
        try:
            listing = await saver.listing()
        except Refusal:  # Better a save too many, which also shows whether the store works.
            return min(_FIRST_RETRY_SECONDS, self._every)
        own = [e for e in listing if e["name"].startswith(_PREFIX) and "error" not in e]
        if not own:
            return self._every
        self._base = own[-1]["name"]
        self._chain_length = chain_length(own[-1]["name"], listing)
        age = (datetime.now(UTC) - datetime.fromisoformat(own[-1]["created"])).total_seconds()
        return min(max(self._every - age, 0), self._every)

    async def _save(self, saver: Saver) -> None:
        now = datetime.now(UTC)
        name = f"{_PREFIX}{now:%Y%m%d-%H%M%S}" + (f".{now:%f}" if self._every < 1 else "")
        base = self._base if self._chain_length < self._full_every else None
        try:
            saved = await saver.save(Save(name=name, base=base), None)
        except Refusal as refusal:
            if base is None or refusal.code not in ("damaged_checkpoint", "checkpoint_not_found"):
                raise
            logger.warning("%r is saved whole: %s", name, refusal.detail)
            saved = await saver.save(Save(name=name), None)
        self._base = name
        self._chain_length = self._chain_length + 1 if saved["base"] else 1
