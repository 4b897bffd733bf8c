"""What a pair needs of a coordinator: one text for each rank, changed by compare-and-swap."""

from typing import NamedTuple, Protocol

TIMEOUT_SECONDS = 1.0  # for each call


class Unreachable(Exception):
    """No answer, or a refusal. A swap may still have happened, or may yet. The text says why."""


class Stored(NamedTuple):
    text: str | None  # None if there is no record
    version: str  # opaque, and never the same again after a swap


class Coordinator(Protocol):
    how_to_forget: str  # a command that removes this rank's record, for error messages

    async def read(self) -> Stored:
        """The latest record, never a cached one."""

    async def swap(self, version: str, text: str) -> bool:
        """Store `text` if the record is still at `version`. Gives whether it was."""

    async def close(self) -> None: ...
