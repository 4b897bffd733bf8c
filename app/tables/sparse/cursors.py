"""The cursors of `scan` and `changes`.

In a cluster, a cursor is each server's own, joined. A dot marks those that have ended a pass.
After a resize, the placement's version comes first.
"""

from paramserver.protocol.splitting import ByRank, Split, TableLayout
from paramserver.protocol.splitting.sparse import concatenated
from paramserver.protocol.wire import Message

from ..refusals import Refusal, invalid

LATEST = "latest"
CURSOR_JOINT = "~"
_ENDED, _VERSION = ".", ":"


def stale(reason: str) -> Refusal:
    return Refusal("stale_cursor", f"{reason} since this cursor; start again without one")


def cursor_text(epoch: str, row_order: str, *numbers: int) -> str:
    return "-".join([epoch, row_order, *map(str, numbers)])


def row_orders(cursor: str) -> dict[int, str]:
    """By rank, for the servers that the cursor has reached."""
    cursors = enumerate(cursor.rpartition(_VERSION)[2].split(CURSOR_JOINT))
    return {rank: own.split("-")[1] for rank, own in cursors if own}


def _cursors(fields: Message, table: TableLayout) -> list[str]:
    if "cursor" not in fields:
        return [""] * table.servers
    cursors: list[str] = fields["cursor"].split(CURSOR_JOINT)
    version, _, cursors[0] = cursors[0].rpartition(_VERSION)
    is_foreign = len(cursors) == 1 and "-" not in cursors[0]
    if is_foreign or all(cursor.startswith(_ENDED) for cursor in cursors):
        raise invalid("cursor is not one that this operation returned; pass it on unchanged")
    if len(cursors) != table.servers or version != str(table.share.version or ""):
        raise stale("the number of servers changed")
    if any(c and not c.removeprefix(_ENDED).startswith(table.config["epoch"]) for c in cursors):
        raise stale("the table was cleared, loaded or created anew")
    return cursors


def _joined(cursors: list[str], table: TableLayout) -> str:
    version = table.share.version
    return (f"{version}{_VERSION}" if version else "") + CURSOR_JOINT.join(cursors)


def _parts(cursors: list[str], limit: int) -> ByRank:
    ranks = [rank for rank, cursor in enumerate(cursors) if not cursor.startswith(_ENDED)][:limit]
    return {
        rank: {"cursor": cursors[rank] or None, "limit": (limit + n) // len(ranks)}
        for n, rank in enumerate(ranks)
    }


def split_scan(fields: Message, table: TableLayout) -> Split:
    cursors = _cursors(fields, table)

    def join(replies: ByRank) -> Message:
        for rank, reply in replies.items():
            cursors[rank] = reply["cursor"] or _ENDED + reply["epoch"]
        ended = all(cursor.startswith(_ENDED) for cursor in cursors)
        return concatenated(replies) | {"cursor": None if ended else _joined(cursors, table)}

    return Split(_parts(cursors, fields["limit"]), join)


def split_changes(fields: Message, table: TableLayout) -> Split:
    is_latest = fields.get("cursor") == LATEST
    cursors = [LATEST] * table.servers if is_latest else _cursors(fields, table)

    def join(replies: ByRank) -> Message:
        for rank, reply in replies.items():
            cursors[rank] = ("" if reply["more"] else _ENDED) + reply["cursor"]
        more = not all(cursor.startswith(_ENDED) for cursor in cursors)
        cursor = _joined(cursors if more else [c.removeprefix(_ENDED) for c in cursors], table)
        return concatenated(replies) | {"cursor": cursor, "more": more}

    return Split(_parts(cursors, table.servers if is_latest else fields["limit"]), join)
