"""Recognising the retry of a write that was first divided for an earlier layout of a dense table.

Dividing it afresh would step some elements twice and others never, since the servers that have
its key would skip their new parts, and the rest would apply theirs.
"""

from collections.abc import Sequence

from paramserver.protocol.retry_keys import RetryKey
from paramserver.protocol.splitting import cut_short
from paramserver.protocol.wire import Message

from ..engine import Call, Engine
from ..tables.dense import DenseTable
from .peers import Peers, as_refusals


async def revisions_here(engine: Engine, key: RetryKey | None) -> Message:
    """The revision at which each write with this key ran, or None if this server has made none."""
    engine.check_ready()
    results = await engine.idempotency.results_of(key) if key else None
    return {"revisions": results and [result.get("revision", 0) for result in results]}


async def written_before_move(
    engine: Engine, peers: Peers, calls: Sequence[Call], key: RetryKey | None
) -> dict[int, Sequence[int]]:
    """The calls that have run in an earlier layout, by position, with the ranks that ran them.

    Refuses a request that only some servers took. No server takes a part for a layout that this
    one has left, so the answer cannot go out of date.
    """
    writes = {n: call for n, call in enumerate(calls) if call.operation.writes}
    tables = {n: engine.catalog.tables.get(call.table) for n, call in writes.items()}
    moved = {n: t for n, t in tables.items() if isinstance(t, DenseTable) and t.has_moved}
    moved = {n: table for n, table in moved.items() if "layout" in dict(writes[n].operation)}
    if key is None or not moved:
        return {}
    asked: dict[int, Message] = {rank: {} for rank in peers.everyone}
    answers = await peers.send("revisions", asked, lambda: revisions_here(engine, key), key)
    took = {n: own["revisions"] for n, own in peers.accepted(answers).items() if own["revisions"]}
    if not took:
        return {}

    def ranks(home: int | None) -> Sequence[int]:
        return peers.everyone if home is None else [home]

    share, found = engine.share, {}
    # A server's results leave out the tables that were wholly elsewhere, so only one that ran
    # every write tells the revision of each. Otherwise assume the oldest.
    whole = next((own for own in took.values() if len(own) == len(writes)), None)
    revisions = dict(
        zip(writes, whole or [min(map(min, took.values()))] * len(writes), strict=True)
    )
    for n, table in moved.items():
        if old := table.earlier_layout(revisions[n]):
            found[n] = ranks(None if old.is_spread else share.home_of(table.name))
    needed = {rank for own in found.values() for rank in own}
    for n, other in tables.items():
        if n not in found and other is not None:
            is_everywhere = writes[n].operation.for_every_copy
            needed.update(ranks(None if is_everywhere else other.config.home(share)))
    if found and (missing := needed - took.keys()):
        with as_refusals():
            raise cut_short(took, missing)
    return found
