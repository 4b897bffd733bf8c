"""Retry keys: what lets a client resend a write without its being applied twice."""

import asyncio
import re
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import xxhash

from ..tables.base import Result
from ..tables.refusals import Refusal, quoted
from .calls import Call

MAX_CLIENTS = 100_000
_KEY = re.compile(r"([!-~]{1,128}):([0-9]{1,18})")


class RetryKey(NamedTuple):
    client: str
    number: int

    @classmethod
    def parse(cls, header: str) -> Self:
        match = _KEY.fullmatch(header.strip('"'))
        if match is None:
            raise Refusal(
                "invalid_key",
                f"Idempotency-Key is {quoted(header)}; send <client>:<n>, such as 9f3a1c:17, "
                "with a random name and a rising number",
            )
        return cls(match[1], int(match[2]))


@dataclass(slots=True)
class Memo:
    """A client's latest write."""

    number: int
    shape: int
    # None for reads, which are run again. A future until the write has finished.
    results: Sequence[Result | None] | asyncio.Future[list[Result]]


class Retries:
    """The latest write of each of the clients that wrote most recently."""

    def __init__(self) -> None:
        self.memos: OrderedDict[str, Memo] = OrderedDict()

    def find(self, key: RetryKey, calls: Sequence[Call]) -> Memo | None:
        """The earlier request that this one repeats, if it does."""
        memo = self.memos.get(key.client)
        if memo is None or key.number > memo.number:
            return None
        if key.number < memo.number:
            raise Refusal(
                "stale_key",
                f"Idempotency-Key number {key.number} is below this client's latest, "
                f"{memo.number}; raise it for each request, and send one request at a time",
            )
        if memo.shape != _shape(calls):
            raise Refusal(
                "key_reused",
                f"Idempotency-Key number {key.number} was used for other operations; "
                "raise it for each new request",
            )
        return memo

    def remember(
        self, key: RetryKey, calls: Sequence[Call], done: asyncio.Future[list[Result]]
    ) -> None:
        memo = self.memos[key.client] = Memo(key.number, _shape(calls), done)
        self.memos.move_to_end(key.client)
        if len(self.memos) > MAX_CLIENTS:
            self.memos.popitem(last=False)
        writes = [call.operation.writes for call in calls]

        def keep_only_writes(_: object) -> None:
            if not done.cancelled() and done.exception() is None:
                results = zip(done.result(), writes, strict=True)
                memo.results = [result if wrote else None for result, wrote in results]

        if done.done():
            keep_only_writes(done)
        else:
            done.add_done_callback(keep_only_writes)


def _shape(calls: Sequence[Call]) -> int:
    names = " ".join(f"{call.table}/{call.operation.op}" for call in calls)
    return xxhash.xxh32_intdigest(names.encode())
