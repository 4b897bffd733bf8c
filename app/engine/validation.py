"""Whether calls fit the tables as they are now. Nothing here changes anything."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from ..tables.operation import OPERATIONS, CheckContext, CheckedCall, Operation
from ..tables.refusals import Refusal, at_fault, invalid, misplaced, mixed_state, quoted
from .calls import Call, with_location
from .catalog import Catalog, Drop, RecordTransaction
from .limits import over_limit


class Checked(NamedTuple):
    """Calls that may be committed, as long as nothing else is committed first."""

    calls: list[CheckedCall]
    values: int  # that they will read for their replies

    @property
    def writes(self) -> list[CheckedCall]:
        return [call for call in self.calls if call.operation.writes]


def locked(table: str) -> Refusal:
    detail = f"table {table!r} is being changed on all servers; try again shortly"
    return Refusal("not_ready", detail, locked=table)


class Validator:
    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog

    def check(self, calls: Sequence[Call], max_values: int, is_whole: bool = False) -> Checked:
        """Check each call once, and find what it needs. `is_whole` is for a request to be split."""
        share = self._catalog.share
        is_part = share.servers > 1 and not is_whole
        ends_transaction = bool(calls) and type(calls[-1].operation) is RecordTransaction
        is_decided = self._catalog.is_replaying or ends_transaction
        if not is_decided:
            self._check_usable(calls)
        context = CheckContext(max_values, [], is_whole, is_part, is_decided)
        for number, (name, operation) in enumerate(calls):
            try:
                target = self._target(name, operation)
                names = operation.table_names()
                group = None if names is None else self._group(name, names, operation)
                if is_part and not operation.for_every_copy and not target.is_here:
                    raise misplaced("the table", share)
                resolved = operation.resolved(target)
                needs = resolved.check(target, context)
                context.max_values -= needs.values
                if context.max_values < 0:
                    raise over_limit(self._catalog.limits, "max_reply_size")
            except Refusal as refusal:
                # A part's numbers are not those of the caller's batch.
                position = number if len(calls) > 1 and not is_part else None
                raise with_location(refusal, name, operation.op, position) from None
            to_run = resolved if needs.instead is None else needs.instead
            context.earlier.append(CheckedCall(name, to_run, target, needs, group))
        return Checked(context.earlier, max_values - context.max_values)

    def _check_usable(self, calls: Sequence[Call]) -> None:
        """Refuse tables whose state on this server may not be their state on the others."""
        catalog, state = self._catalog, self._catalog.transactions
        if state.open is None and not state.mixed:
            return
        for call in calls:
            for name in call.tables:
                if catalog.is_locked(name):
                    raise locked(name)
                if name in state.mixed and not isinstance(call.operation, Drop):
                    raise mixed_state(name)

    def _group(self, first: str, names: Sequence[str], operation: Operation[Any]) -> list[Any]:
        if names[0] != first:
            raise invalid(f"send a group to the first of its `tables`, {quoted(names[0])}")
        if len(names) > self._catalog.limits.max_batch_ops:
            raise over_limit(self._catalog.limits, "max_batch_ops")
        tables = [self._catalog.tables.get(name) for name in names]
        # `isinstance` is slow for abstract classes, so each class is tried once.
        if not all(issubclass(kind, operation.target) for kind in set(map(type, tables))):
            for name in names:
                try:
                    self._target(name, operation)
                except Refusal as refusal:
                    raise at_fault(refusal, name) from None
        return tables

    def _target(self, name: str, operation: Operation[Any]) -> Any:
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
