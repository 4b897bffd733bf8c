"""Where retry keys come from."""

import secrets
from collections.abc import Iterator
from contextlib import contextmanager


class Keys:
    """A server allows a name one request in flight, so requests that overlap get different ones."""

    def __init__(self) -> None:
        self._idle: list[tuple[str, int]] = []

    @contextmanager
    def next(self) -> Iterator[tuple[str, int]]:
        """A name and its next number. Threads may share this."""
        try:
            name, last = self._idle.pop()
        except IndexError:
            name, last = secrets.token_hex(12), 0
        try:
            yield name, last + 1
        finally:
            # If this request is still on its way, the name's next one makes the server refuse it.
            self._idle.append((name, last + 1))
