"""One table's activity, from that of its shares."""

import math

from paramserver.protocol.splitting import Split, TableLayout, splitter
from paramserver.protocol.splitting.base import ByRank, first
from paramserver.protocol.wire import Message

from ..tables.activity import COUNTS, HOT_IDS


@splitter("activity")
def _activity(fields: Message, table: TableLayout) -> Split:
    def join(replies: ByRank) -> Message:
        shares, whole = replies.values(), dict(first(replies))
        for name in COUNTS:  # Every server sees each push, and only its own ids.
            whole[name] = (sum if name.startswith("ids") else max)(own[name] for own in shares)
        for name in ("gradient_norm", "weight_norm"):
            squares = [own[name] ** 2 for own in shares if own[name] is not None]
            parts = len(squares) if "dim" in table.config else 1
            whole[name] = math.sqrt(sum(squares) / parts) if squares else None
        hot = [
            {"id": each["id"], "share": each["share"] * _traffic(own) / _traffic(whole)}
            for own in shares
            for each in own["hot_ids"]
        ]
        return whole | {"hot_ids": sorted(hot, key=lambda each: -each["share"])[:HOT_IDS]}

    return Split(table.everywhere(fields), join)


def _traffic(activity: Message) -> int:
    return int(activity["ids_pulled"] + activity["ids_pushed"])
