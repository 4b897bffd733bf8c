"""Whether calls fit the tables as they are now. Nothing here changes anything."""

from collections.abc import Sequence
from typing import Any

from ..tables.operation import OPERATIONS, Operation
from ..tables.refusals import Refusal, misplaced, mixed_state
from .calls import Call, with_location
from .catalog import Catalog, Drop, RecordTransaction
from .limits import over_limit


def locked(table: str) -> Refusal:
    detail = f"table {table!r} is being changed on all servers; try again shortly"
    return Refusal("not_ready", detail, locked=table)


class Validator:
    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self._share = catalog.context.share

    def check(self, calls: Sequence[Call], max_values: int) -> list[tuple[Operation[Any], Any]]:
        if self._share.servers > 1:
            self.check_usable(calls)
        checked, room = [], max_values
        earlier: dict[str, list[Operation[Any]]] = {}
        for number, (name, operation) in enumerate(calls):
            try:
                target = self.target(name, operation)
                if self._share.servers > 1:
                    self._check_home(operation, target)
                operation = operation.trimmed(target, room)
                operation.check_after(earlier.setdefault(name, []), target)
                if self._share.servers > 1:
                    operation.check_placement(target)
                earlier[name].append(operation)
                room -= operation.values_read(target)
                if room < 0:
                    raise over_limit(self._catalog.limits, "max_reply_size")
            except Refusal as refusal:
                # A part's numbers are not those of the caller's batch.
                place = number if len(calls) > 1 and self._share.servers == 1 else None
                raise with_location(refusal, name, operation.op, place) from None
            checked.append((operation, target))
        return checked

    def check_usable(self, calls: Sequence[Call]) -> None:
        """Refuse tables whose state on this server may not be their state on the others."""
        catalog, state = self._catalog, self._catalog.transactions
        if (state.open is None and not state.mixed) or catalog.is_replaying:
            return
        if calls and isinstance(calls[-1].operation, RecordTransaction):  # It ends with these.
            return
        for name, operation in calls:
            if catalog.is_locked(name):
                raise locked(name)
            if name in state.mixed and not isinstance(operation, Drop):
                raise mixed_state(name)

    def _check_home(self, operation: Operation[Any], target: Any) -> None:
        if not operation.for_every_copy and not target.is_here:
            raise misplaced("the table", *self._share)

    def target(self, name: str, operation: Operation[Any]) -> Any:
        if operation.target is Catalog:
            return self._catalog
        table = self._catalog[name]
        if not isinstance(table, operation.target):
            known = [op for op, cls in OPERATIONS.items() if isinstance(table, cls.target)]
            raise Refusal(
                "unsupported_operation",
                f"a {table.config.kind} table has no such operation; it has {', '.join(known)}",
            )
        return table

    def values_wanted(self, calls: Sequence[Call], max_values: int) -> int:
        """How many values the calls would read, leaving out any that will be refused."""
        total = 0
        for name, operation in calls:
            if not operation.writes:
                try:
                    table = self.target(name, operation)
                    total += operation.trimmed(table, max_values - total).values_read(table)
                except Refusal:
                    continue
        return total
