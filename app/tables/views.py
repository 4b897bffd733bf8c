"""Tables as they were at one instant, the *cut*, which can be read while writes go on.

A view is made on the event loop, while no write runs. Another thread then reads it, part by part.
Before a write changes something that a view has yet to give, it copies the old contents for it.
"""

from collections.abc import Iterable, Sequence
from typing import Protocol

from .plan import Result

PART_BYTES = 16 << 20


class Abandoned(Exception):
    """A view was closed before all of it was read."""


class Source(Protocol):
    """What a view has of one shard."""

    @property
    def backlog(self) -> int:
        """The bytes that writes have copied for it, which keep growing until they are read."""

    def next_part(self) -> Result | None:
        """A message of about PART_BYTES at most, or None at the end."""

    def close(self) -> None:
        """Stop copying for it. Any thread may call this."""


class View:
    """The contents of one table: fixed parts, and then the parts of its sources in any order."""

    def __init__(
        self, fixed: Iterable[Result] = (), sources: Sequence[Source] = (), copied_at_once: int = 0
    ) -> None:
        """`copied_at_once` is how many bytes one write may copy, beyond any backlog."""
        self._fixed = iter(fixed)
        self._sources = tuple(sources)
        self.copied_at_once = copied_at_once

    @property
    def backlog(self) -> int:
        return sum([source.backlog for source in self._sources])

    def next_part(self) -> Result | None:
        if (part := next(self._fixed, None)) is not None:
            return part
        while self._sources:
            source = max(self._sources, key=lambda each: each.backlog)
            if (part := source.next_part()) is not None:
                return part
            source.close()
            self._sources = tuple(each for each in self._sources if each is not source)
        return None

    def close(self) -> None:
        for source in self._sources:
            source.close()
