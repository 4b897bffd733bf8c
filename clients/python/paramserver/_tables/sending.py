"""Sending several operations as one request."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from .._session import Session
from ..protocol.errors import Conflict, InvalidInput, NotFound
from .base import Table
from .grouping import as_group, entries_of, relocated
from .operation import Operation
from .splitting import as_divisible
from .staleness import with_fresh_configs

TableOperations = Sequence[tuple[Table[Any], Operation[Any]]]


async def send_batch(session: Session[Any], calls: TableOperations) -> list[Any]:
    """The results of `calls`, which are sent in groups where the server takes those."""
    entries = entries_of(calls)
    if len(entries) == len(calls) or "groups" not in await session.features():
        return await _send_entries(session, calls)
    grouped = [as_group([calls[n] for n in own]) if own[1:] else calls[own[0]] for own in entries]
    try:
        replies = await _send_entries(session, grouped)
    except (InvalidInput, NotFound, Conflict) as error:
        raise relocated(error, calls, entries) from None
    results: list[Any] = [None] * len(calls)
    for own, reply in zip(entries, replies, strict=True):
        for number, result in zip(own, reply if own[1:] else [reply], strict=True):
            results[number] = result
    return results


async def _send_entries(session: Session[Any], calls: TableOperations) -> list[Any]:
    return await with_fresh_configs(calls, partial(_send_once, session, calls))


async def _send_once(
    session: Session[Any], calls: TableOperations, stale: list[Table[Any]]
) -> list[Any]:
    for table, op in calls:
        await table._before_send(op)
    wait = max([table._wait_seconds(op) for table, op in calls], default=0.0)
    if session.layout and (divisible := await as_divisible(session, calls)):
        reply = await session.request_split(divisible, wait)
    else:
        writes = any(op.writes for _, op in calls)
        ops = [{"table": table.name, "op": op.name, **op.fields} for table, op in calls]
        reply = await session.request(
            "POST", "/v1/batch", {"ops": ops}, writes=writes, binary=True, extra_seconds=wait
        )
    results = zip(calls, reply["results"], strict=True)
    return [table._read(op, result, stale) for (table, op), result in results]
