"""Where retry keys come from."""

import secrets
from typing import NamedTuple

import xxhash


class Key(NamedTuple):
    client: str
    number: int

    def __str__(self) -> str:
        return f"{self.client}:{self.number}"

    def derived(self, purpose: str) -> "Key":
        """For a further request that this one needs. A retry derives the same key."""
        return Key(xxhash.xxh128_hexdigest(f"{self.client}/{purpose}".encode()), self.number)


class Keys:
    """A server allows a name one request in flight, so requests that overlap get different ones.

    Threads may share this.
    """

    def __init__(self) -> None:
        self._idle: list[Key] = []

    def take(self) -> Key:
        try:
            name, last = self._idle.pop()
        except IndexError:
            name, last = secrets.token_hex(12), 0
        return Key(name, last + 1)

    def release(self, key: Key) -> None:
        """Let the name be used again, after which this key cannot be resent."""
        self._idle.append(key)
