"""Keeping handles right when someone else changes their table's config.

A dense operation names the `layout` that it was made for, and is refused if that has changed. Any
reply gives the config's `revision`, so a handle learns of other changes from its next call.
"""

from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from typing import Any, TypeVar

from ..protocol.bags import not_padding
from ..protocol.errors import Conflict, Error
from .operation import Calls, Operation

T = TypeVar("T")


# A server that no longer holds any of the table gives the second.
STALE_CODES = ("stale_layout", "wrong_server")


async def with_fresh_configs(calls: Calls, send: Callable[[list[Any]], Awaitable[T]]) -> T:
    """`send` sends the calls, and adds the handles that it finds stale to its argument."""
    stale: list[Any] = []
    try:
        result = await send(stale)
    except Conflict as error:
        has_acted = error.problem.keys() & {"arrived", "applied"}  # Only the reads were refused.
        if error.code not in STALE_CODES or not await _fit_to_layouts(calls) or has_acted:
            raise
        result = await send(stale)
    if not stale:
        return result
    paddings = [table.config.get("padding_id") for table in stale]
    for table in dict.fromkeys(stale):
        with suppress(Error):  # The calls have succeeded, and the next will try this again.
            await table._refresh()
    # In a cluster, the client pools the bags itself.
    changed = {
        table: (old, new)
        for table, old in zip(stale, paddings, strict=True)
        if old != (new := table.config.get("padding_id")) and table._session.layout
    }
    if changed and all(op.name in ("pull_sparse", "pull_dense") for _, op in calls):
        return await send([])
    for table, op in calls:
        for each in changed.keys() & (op.group or [table]):
            _check_averages(each.name, op, changed[each])
    return result


def _check_averages(table: str, op: Operation[Any], paddings: Sequence[str | None]) -> None:
    """A bag's size leaves out padding, so it is wrong if the bag has the old id or the new."""
    if op.fields.get("combiner", "sum") == "sum":
        return
    if not all(not_padding(op.fields["ids"], padding).all() for padding in paddings):
        raise Error(
            f"table {table!r}: its padding_id changed from {paddings[0]} to {paddings[1]}, and "
            "this call may have averaged its bags with the old one. Its writes were applied, so "
            "do not repeat them. Later calls use the new padding_id"
        )


async def _fit_to_layouts(calls: Calls) -> bool:
    """Refresh the dense handles. True if the calls have changed, and still mean the same."""
    dense = [(table, op) for table, op in calls if "layout" in op.fields]
    for table in {table for table, _ in dense}:
        await table._refresh()
    outdated = [(table, op) for table, op in dense if op.fields["layout"] != table._layout]
    if not all(_is_unaffected(op, table._layout or "") for table, op in outdated):
        return False
    for table, op in outdated:
        op.fields["layout"], op.splitter = table._layout, None  # One server checks all of it.
    return bool(outdated)


def _is_unaffected(op: Operation[Any], layout: str) -> bool:
    has_same_entries = op.fields["layout"].partition(".")[0] == layout.partition(".")[0]
    is_whole_pull = not op.writes and "count" not in op.fields
    return has_same_entries or is_whole_pull or "name" in op.fields
