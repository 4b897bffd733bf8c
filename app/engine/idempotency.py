"""Retry keys: what lets a client resend a write without its being applied twice."""

import asyncio
import re
import time
from collections import OrderedDict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import xxhash

from paramserver.protocol.retry_keys import RetryKey
from paramserver.protocol.splitting import is_outdated

from ..settings import Limits
from ..tables.plan import Result
from ..tables.refusals import Refusal, quoted
from ..tables.remainders import ALL, spliced
from .limits import over_limit

# A client may still be retrying for so long, and forgetting it could apply its write twice.
_REMEMBERED_SECONDS = 300
_KEY = re.compile(r"([!-~]{1,128}):([0-9]{1,18})")


def parse_key(header: str) -> RetryKey:
    match = _KEY.fullmatch(header.strip('"'))
    if match is None:
        raise Refusal(
            "invalid_key",
            f"Idempotency-Key is {quoted(header)}; send <client>:<n>, such as 9f3a1c:17, "
            "with a random name and a rising number",
        )
    return RetryKey(match[1], int(match[2]))


@dataclass(slots=True)
class KeyRecord:
    """A client's latest request that wrote."""

    number: int
    shape: str  # empty if only other servers have had the request
    # Of its writes alone, since reads are run again. A future until it has finished.
    results: list[Result] | asyncio.Future[list[Result]]
    # By the wall clock, which goes on across restarts.
    made: float = field(default_factory=lambda: time.time())
    # None unless it is from before a step of a resize. Then, for each space in which that has
    # brought in places that fared otherwise than this server's own: those that have had the write.
    applied: dict[str, list[int]] | None = None

    def places_written(self, space: str) -> list[int]:
        return (self.applied or {}).get(space, ALL if self.shape else [])

    async def finished(self) -> list[Result]:
        if isinstance(running := self.results, asyncio.Future):
            await asyncio.wait([running])  # which ends after the record has taken its results
            running.result()
        assert isinstance(self.results, list)
        return self.results


@contextmanager
def after_writes() -> Iterator[None]:
    """For a retry's reads. A caller answers a stale layout by sending all its calls anew."""
    try:
        yield
    except Refusal as refusal:
        if not is_outdated(refusal.code, refusal.facts):
            raise
        detail = f"the writes were applied, but a read was refused: {refusal.detail}"
        raise Refusal(refusal.code, detail, **refusal.facts | {"applied": True}) from None


class IdempotencyCache:
    """The latest write of each of the clients that wrote most recently."""

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._records: OrderedDict[str, KeyRecord] = OrderedDict()

    def find(self, key: RetryKey, shape: str) -> KeyRecord | None:
        """The earlier request that this one repeats, if it does."""
        record = self._records.get(key.client)
        if record is None or key.number > record.number:
            return None
        if key.number < record.number:
            raise Refusal(
                "stale_key",
                f"Idempotency-Key number {key.number} is below this client's latest, "
                f"{record.number}; raise it for each request, and send one request at a time",
            )
        if not record.shape:
            return None
        if record.shape != shape:
            raise Refusal(
                "key_reused",
                f"Idempotency-Key number {key.number} was used for other operations; "
                "raise it for each new request",
            )
        return record

    def unfinished(self, key: RetryKey, shape: str) -> KeyRecord | None:
        """The record, if this server's part of that request has changed since it was made."""
        record = self._records.get(key.client)
        if record is None or record.applied is None or record.number != key.number:
            return None
        return record if record.applied or record.shape != shape else None

    def note_resize(self) -> None:
        for record in self._records.values():
            record.applied = record.applied or {}

    def coverage(self) -> dict[str, list[Any]]:
        """For `take_over`, as JSON."""
        return {
            client: [record.number, bool(record.shape), record.applied or {}, record.made]
            for client, record in self._records.items()
        }

    def take_over(self, coverage: dict[str, list[Any]], moved: Iterable[tuple[str, range]]) -> None:
        """These places have come from the server with that coverage, and so must its records."""
        for client, (number, _, _, made) in coverage.items():
            if client not in self._records or self._records[client].number < number:
                self.remember(client, KeyRecord(number, "", [], made))
        for space, span in moved:
            for client, record in self._records.items():
                number, has_seen, applied, _ = coverage.get(client) or [None] * 4
                theirs = applied.get(space, ALL * has_seen) if number == record.number else []
                if theirs != (own := record.places_written(space)):
                    record.applied = (record.applied or {}) | {space: spliced(own, span, theirs)}

    async def results_of(self, key: RetryKey) -> list[Result] | None:
        """Those of the writes that were made with exactly this key, if any were."""
        record = self._records.get(key.client)
        return await record.finished() if record and record.number == key.number else None

    def knows(self, key: RetryKey) -> bool:
        record = self._records.get(key.client)
        return record is not None and key.number < record.number + bool(record.shape)

    def check_room(self, key: RetryKey) -> None:
        if len(self._records) >= self._limits.max_clients and key.client not in self._records:
            oldest = next(iter(self._records.values()))
            if abs(time.time() - oldest.made) < _REMEMBERED_SECONDS:
                raise over_limit(self._limits, "max_clients")

    def remember(self, client: str, record: KeyRecord) -> None:
        self._records[client] = record
        self._records.move_to_end(client)
        if len(self._records) > self._limits.max_clients:
            self._records.popitem(last=False)

    def dump(self) -> list[list[Any]]:
        """As JSON, oldest first. Writes that ended in a fault of the server's have no results."""
        return [
            [client, record.number, record.shape, record.results, record.made, record.applied]
            for client, record in self._records.items()
            if isinstance(record.results, list)
        ]

    def restore(self, dumped: list[list[Any]], made: float) -> None:
        """Format 1 has no times, and its keys count as made at `made`."""
        self._records = OrderedDict(
            (client, KeyRecord(number, shape, results, *(own or [made])))
            for client, number, shape, results, *own in dumped
        )

    def set_time(self, client: str, made: float) -> None:
        self._records[client].made = made


def shape_of(*names: str) -> str:
    """A digest of a request's operations, to catch a key that is reused by mistake."""
    return xxhash.xxh32_hexdigest(" ".join(names).encode())
