"""Retry keys, which let a write be sent again without being applied twice."""

from typing import NamedTuple

import xxhash


class RetryKey(NamedTuple):
    client: str
    number: int

    def __str__(self) -> str:
        return f"{self.client}:{self.number}"

    def derived(self, purpose: str) -> "RetryKey":
        """For a further request that this one needs. A retry derives the same key."""
        return RetryKey(xxhash.xxh128_hexdigest(f"{self.client}/{purpose}".encode()), self.number)
