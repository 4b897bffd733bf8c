"""Keeping the tables within --max-memory, at almost no cost while they are far from it."""

from collections.abc import Sequence
from typing import Any

from ..storage.images import Saved
from ..tables.refusals import Refusal
from .calls import Call
from .catalog import Catalog


class Memory:
    """Counts down from the room last measured, taking every id that is written for a new row."""

    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self._spare = 0

    def most_growth(self, call: Call) -> int:
        target = self._target(call)
        return call.operation.most_growth(target) if target is not None else 0

    def surely_fits(self, writes: Sequence[Call]) -> bool:
        most = sum(map(self.most_growth, writes))
        if most > self._spare:
            return False
        self._spare -= most
        return True

    def fits(self, writes: Sequence[Call]) -> bool:
        """Measure, and look the ids up. The calls must be checked, and no write running."""
        tables = self._catalog.tables.values()
        used = self._catalog.bytes_used() + sum(table.bytes_held() for table in tables)
        self._spare = max(0, self._catalog.limits.max_memory - used)
        if self.surely_fits(writes):
            return True
        growth = sum(call.operation.growth(self._target(call)) for call in writes)
        fitting, self._spare = growth <= self._spare, 0
        return fitting

    def check_load(self, checkpoint: Saved) -> None:
        """Refuse a checkpoint whose tables would not fit beside those that it leaves alone."""
        catalog, saved = self._catalog, checkpoint.top.manifest.tables
        staying = [table for name, table in catalog.tables.items() if name not in saved]
        needed = sum(table.bytes for table in saved.values()) // catalog.site.share.servers
        if needed + sum(table.stats()["bytes"] for table in staying) > catalog.limits.max_memory:
            detail = f"its tables need {needed:,} bytes of memory, which this server lacks"
            raise Refusal("out_of_memory", f"{detail}; drop other tables, or raise --max-memory")

    def forget(self) -> None:
        """Call when tables have appeared or grown in some other way."""
        self._spare = 0

    def _target(self, call: Call) -> Any:
        """None for a call that will be refused."""
        kind = call.operation.target
        target = self._catalog if kind is Catalog else self._catalog.tables.get(call.table)
        return target if isinstance(target, kind) else None
