"""Moving a dense table's elements to the servers that will own them after a PATCH or a copy.

Once the table is locked everywhere, each server fetches what it will lack, and logs it. So its
commit, and any replay of that, needs no other server.
"""

from collections.abc import Sequence
from itertools import count, islice

from paramserver.protocol.wire import Message

from ..engine import Call, Engine
from ..engine.changes import Change, Receive
from ..tables.plan import THREAD_COST
from ..tables.rewrite import Conversion
from .peers import Peers


def conversion_of(engine: Engine, calls: Sequence[Call]) -> Conversion | None:
    """What these calls convert, if that needs a handover."""
    for name, operation in calls:
        if isinstance(operation, Change) and (found := operation.conversion(engine.catalog[name])):
            return found if found.source.changes_owners(found.config) else None
    return None


async def give(engine: Engine, conversion: Conversion, rank: int, number: int) -> Message:
    """The nth part for that server, or nothing after the last."""
    share = engine.share.of(rank)

    def encoded() -> Message:
        parts = conversion.source.converted(conversion.config, share, conversion.keeps_round)
        for part in islice(parts, number, None):
            return {"part": Receive.packed(part)}
        return {}

    return await engine.scheduler.compute(encoded, THREAD_COST)


async def take(engine: Engine, peers: Peers, id: str, table: str) -> None:
    for rank in peers.others:
        for number in count():
            message = {"id": id, "rank": peers.rank, "number": number}
            reply = peers.accepted(await peers.send("hand_over", {rank: message}))[rank]
            if not reply:
                break
            await engine.commit_directly([Call("", Receive(source=table, part=reply["part"]))])
    await engine.log_writer.sync()
