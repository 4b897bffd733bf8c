"""Holding this server's writes back for the lead's checkpoint, but not for ever."""

import asyncio
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from ..engine import Engine
from ..tables.refusals import Refusal

LEASE_SECONDS = 5.0
_POLL_SECONDS = 0.01


class _Lease:
    def __init__(self) -> None:
        self.until = 0.0
        self.paused = asyncio.Event()
        self.task: asyncio.Task[None] | None = None


class Leases:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._leases: dict[str, _Lease] = {}

    async def renew(self, name: str) -> bool:
        """Begin or extend a lease. Returns whether writes have stopped yet."""
        lease = self._leases.setdefault(name, _Lease())
        lease.until = max(lease.until, time.monotonic() + LEASE_SECONDS)
        lease.task = lease.task or asyncio.create_task(self._hold(name, lease))
        with suppress(TimeoutError):
            await asyncio.wait_for(lease.paused.wait(), LEASE_SECONDS / 5)
        return lease.paused.is_set()

    def give_up(self, name: str) -> None:
        if (lease := self._leases.get(name)) and lease.until != float("inf"):
            lease.until = 0.0

    @contextmanager
    def used(self, name: str) -> Iterator[None]:
        """Inside, the lease cannot lapse. Afterwards it is over."""
        lease = self._leases.get(name)
        if lease is None or not lease.paused.is_set() or lease.until == float("inf"):
            raise Refusal("not_ready", "writes went on before the checkpoint began; try again")
        lease.until = float("inf")
        try:
            yield
        finally:
            lease.until = 0.0

    async def _hold(self, name: str, lease: _Lease) -> None:
        async with self._engine.writes_paused():
            lease.paused.set()
            while time.monotonic() < lease.until:  # noqa: ASYNC110 (the deadline moves)
                await asyncio.sleep(_POLL_SECONDS)
            del self._leases[name]
