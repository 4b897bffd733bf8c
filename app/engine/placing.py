"""Committing a step of a resize on one server, and refusing parts from before it."""

from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

from paramserver.protocol.layout import LEAD, SPARE, Share, overlaps

from ..tables.base import Table, build
from ..tables.operation import CheckContext, Needs, Operation, internal
from ..tables.plan import Plan, Result
from ..tables.refusals import Refusal
from .catalog import Catalog, parse_config
from .transactions import Placement

# The version of the placement that this request was split for. It is checked at the last moment,
# since a part that ran in another would leave its key on record for data that it never had.
SPLIT_FOR: ContextVar[int | None] = ContextVar("split_for", default=None)


def resized() -> Refusal:
    return Refusal(
        "resized",
        "the cluster was resized since this request was split among its servers; send it whole, "
        "with the same key. With release 0.1.0's client, upgrade it, or give it direct=False",
    )


def moved(catalog: Catalog, giver: Share, taker: Share) -> Iterator[tuple[Table[Any], list[range]]]:
    """The tables of which the one share holds something that the other is to hold."""
    for table in catalog.tables.values():
        if places := overlaps(table.config.places(giver), table.config.places(taker)):
            yield table, places


def for_newcomer(catalog: Catalog) -> Result:
    """All of the lead but its data."""
    tables = [
        [
            *(c.model_dump(mode="json") for c in (table.config, table.created_with)),
            table.state(True),
        ]
        for table in catalog.tables.values()
    ]
    return {"tables": tables, "retries": catalog.idempotency.dump()}


@internal
class Place(Operation[Catalog]):
    """What other servers have given is in `Transactions.given`, and in each table's `received`."""

    op = "place"
    target = Catalog
    writes = True
    for_every_copy = True

    placement: Placement
    arriving: int = 0  # about so many bytes

    def check(self, catalog: Catalog, context: CheckContext) -> Needs:
        return Needs(growth=self.arriving)

    def plan(self, catalog: Catalog) -> Plan:
        old, new, given = catalog.share, self.placement.share, catalog.transactions.given or {}
        catalog.start_from(
            catalog.transactions.model_copy(update={"placement": self.placement}), new
        )
        plans = []
        if new.rank == SPARE:
            for table in catalog.tables.values():
                table.interrupt(Refusal("shutting_down", "this server has left the cluster"))
            catalog.tables.clear()
        elif old.rank == SPARE and given:
            _start_like_lead(catalog, given[str(LEAD)])
        else:
            for rank, coverage in given.items():
                each = moved(catalog, old.of(int(rank)), new)
                spans = {(table.config.space, span) for table, places in each for span in places}
                catalog.idempotency.take_over(coverage, spans)
        for table in catalog.tables.values():
            plans.append(table.move(new))
        catalog.idempotency.note_resize()
        return Plan.of_all(plans)


def _start_like_lead(catalog: Catalog, lead: Result) -> None:
    """Its keys too, since the copies of the lead's tables have counted those requests."""
    for config, created_with, state in lead["tables"]:
        table = build(parse_config(config), state["epoch"], catalog.context)
        table.created_with = parse_config(created_with)
        table.start_like(state)
        catalog.tables[table.name] = table
    catalog.idempotency.restore(lead["retries"], 0)
