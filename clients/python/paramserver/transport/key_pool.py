"""Where retry keys come from."""

import secrets

from ..protocol.retry_keys import RetryKey


class KeyPool:
    """A server allows one request in flight for each key name, so concurrent ones need several.

    Threads may share this.
    """

    def __init__(self) -> None:
        self._idle: list[RetryKey] = []

    def take(self) -> RetryKey:
        try:
            name, last = self._idle.pop()
        except IndexError:
            name, last = secrets.token_hex(12), 0
        return RetryKey(name, last + 1)

    def release(self, key: RetryKey) -> None:
        """Let the name be used again, after which this key cannot be resent."""
        self._idle.append(key)
