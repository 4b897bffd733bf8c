"""The operation that forces the log to disk."""

from typing import Any

from paramserver.protocol.splitting import ByRank, Split, TableLayout, first

from ..tables.base import Table
from ..tables.operation import Operation, public
from ..tables.plan import Plan, Result


def _split_flush(fields: Result, table: TableLayout) -> Split:
    def join(replies: ByRank) -> Result:
        return first(replies) | {"durable": all(reply["durable"] for reply in replies.values())}

    return Split(table.everywhere(fields), join)


@public
class Flush(Operation[Table[Any]]):
    """Force earlier writes to disk. `durable` is false on a server without a data directory."""

    op = "flush"
    splitter = _split_flush
    target = Table
    syncs_log = True
    for_every_copy = True
    reply = {"durable": bool}

    def plan(self, table: Table[Any]) -> Plan:
        return Plan()
