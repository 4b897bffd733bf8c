"""Running a write again after a resize has changed which of its data this server holds.

The request is split anew and keeps its key. The key's record says which places have had the
write, here or on the servers that they came from, and the write is run on the others.
"""

from bisect import bisect_right
from collections.abc import Sequence
from typing import Any

from ..tables.operation import Operation, internal
from ..tables.plan import Plan, Result
from ..tables.refusals import Refusal
from ..tables.remainders import ALL, Resumable
from .calls import Call
from .catalog import Catalog
from .idempotency import KeyRecord


@internal
class Repeat(Operation[Catalog]):
    """Stands in for a write that has nothing left to do."""

    op = "repeat"
    target = Catalog
    writes = True
    for_every_copy = True

    of: str
    result: dict[str, Any]

    def plan(self, catalog: Catalog) -> Plan:
        return Plan(result=self.result.copy)


def remainder(calls: Sequence[Call], record: KeyRecord, shape: str, catalog: Catalog) -> list[Call]:
    # Its writes differ if an undivided table has come or gone, and its results then do not fit.
    earlier = iter(
        record.results if record.shape == shape and isinstance(record.results, list) else ()
    )
    return [
        Call(call.table, _rest(call, record, next(earlier, None), catalog))
        if call.operation.writes
        else call
        for call in calls
    ]


def _rest(
    call: Call, record: KeyRecord, earlier: Result | None, catalog: Catalog
) -> Operation[Any]:
    operation, has_seen = call.operation, bool(record.shape)
    if isinstance(operation, Resumable):
        config = catalog[call.table].config
        done = record.places_written(config.space)
        if earlier is None or (done != ALL and earlier.get("applied", True)):
            # An undivided table's attributes have come along with its data.
            is_undivided = config.home(catalog.share) is not None
            counted = bisect_right(done, 0) % 2 == 1 if is_undivided else has_seen
            done = ALL * counted if is_undivided else done
            return operation.model_copy(update={"done": done or None, "counted": counted or None})
    if earlier is not None:
        return Repeat(of=operation.op, result=earlier)
    if has_seen:
        detail = "the request with this Idempotency-Key was made before a resize, with other writes"
        raise Refusal("key_reused", f"{detail} on this server; it cannot be sent again")
    return operation
