"""Erasure: getting deleted rows out of the data directory's files."""

from collections.abc import Awaitable, Callable, Collection

from ..tables.refusals import Refusal
from .saving import CheckpointManager


async def purge(
    erase_history: Callable[[], Awaitable[None]],
    checkpoints: CheckpointManager,
    tables: Collection[str],
) -> dict[str, list[str]]:
    """Call once the rows are deleted. Gives the checkpoints that may hold them, by table."""
    try:
        await erase_history()
        return {table: await checkpoints.holding(table) for table in tables}
    except Refusal as refusal:
        detail = f"the rows are deleted, but the purge did not finish ({refusal.detail}); repeat it"
        raise Refusal("storage_unavailable", detail) from None
