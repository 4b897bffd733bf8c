"""An operation addressed to a table, and how one is read from a message."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from ..settings import Limits
from ..tables.operation import INTERNAL_OPERATIONS, OPERATIONS, CheckedCall, Operation
from ..tables.refusals import Refusal, invalid, quoted
from .limits import over_limit


class Call(NamedTuple):
    table: str
    operation: Operation[Any]

    @property
    def tables(self) -> Sequence[str]:
        return self.operation.table_names() or (self.table,)


def tables_of(calls: Sequence[Call]) -> Iterator[str]:
    return (name for call in calls for name in call.tables)


def with_location(refusal: Refusal, table: str, op: str, number: int | None = None) -> Refusal:
    """The refusal, saying where it happened."""
    table = refusal.facts.get("table", table)  # of a group
    place = f"table {quoted(table)}, {op}"
    place = place if number is None else f"ops[{number}], {place}"
    return refusal.within(place, table=table[:128], op=op)


def after_barrier(refusal: Refusal) -> Refusal:
    """A refusal of the reads that follow a barrier call, with their numbers in the whole batch."""
    detail = re.sub(r"^ops\[(\d+)]", lambda match: f"ops[{int(match[1]) + 1}]", refusal.detail)
    return Refusal(refusal.code, detail, **refusal.facts, arrived=True)


Known = Mapping[str, type[Operation[Any]]]

# The lead of release 0.1.0 sends all but the first as parts, until the end of a rolling upgrade.
_BETWEEN_SERVERS = ("has_write", "create", "patch", "declare", "copy", "drop", "follow")


def parse_call(
    table: str, op: object, fields: object, number: int | None = None, known: Known = OPERATIONS
) -> Call:
    if not isinstance(op, str) or op not in known:
        detail = f"unknown operation {quoted(op)}; the known ones are {', '.join(known)}"
        if number is None:
            raise Refusal("unknown_operation", f"table {quoted(table)}: {detail}")
        raise invalid(f"ops[{number}]: {detail}")
    if number is not None and not known[op].batchable:
        remedy = "send it by itself" + ", or first, with only reads after it" * (op == "barrier")
        raise invalid(f"ops[{number}]: {op} cannot be in a batch; {remedy}")
    try:
        return Call(table, known[op].parse(fields))
    except Refusal as refusal:
        raise with_location(refusal, table, op, number) from None


def parse_batch(message: dict[str, Any], limits: Limits) -> list[Call]:
    entries = _entries(message, limits)
    if len(entries) < 2 or entries[0][1] != "barrier":
        return [parse_call(*entry, number) for number, entry in enumerate(entries)]
    calls = [parse_call(*entry, number or None) for number, entry in enumerate(entries)]
    for number, (_, operation) in enumerate(calls[1:], 1):
        if operation.writes:
            raise invalid(f"ops[{number}]: {operation.op} writes; only reads may follow barrier")
    return calls


def parse_parts(message: dict[str, Any], limits: Limits) -> list[Call]:
    """A batch for one server of a cluster. One operation alone may be of any kind."""
    entries = _entries(message, limits)
    known = OPERATIONS | {op: INTERNAL_OPERATIONS[op] for op in _BETWEEN_SERVERS}
    if len(entries) == 1:
        return [parse_call(*entries[0], None, known)]
    return [parse_call(*entry, number, known) for number, entry in enumerate(entries)]


def parse_decisions(message: dict[str, Any]) -> list[Call]:
    known = {"follow": INTERNAL_OPERATIONS["follow"]}
    return [parse_call(*entry, None, known) for entry in _entries(message, None)]


def _entries(message: dict[str, Any], limits: Limits | None) -> list[tuple[str, object, object]]:
    ops = message.get("ops")
    if not isinstance(ops, list) or len(message) > 1:
        raise invalid('a batch has one field, `ops`: a list such as [{"table": …, "op": …}]')
    if limits and len(ops) > limits.max_batch_ops:
        raise over_limit(limits, "max_batch_ops")
    for number, entry in enumerate(ops):
        if not isinstance(entry, dict) or not isinstance(entry.get("table"), str):
            raise invalid(f"ops[{number}]: give an object with `table`, `op` and the op's fields")
    groups = [entry["tables"] for entry in ops if isinstance(entry.get("tables"), list)]
    if limits and len(ops) - len(groups) + sum(map(len, groups)) > limits.max_batch_ops:
        raise over_limit(limits, "max_batch_ops")
    return [(entry.pop("table"), entry.pop("op", None), entry) for entry in ops]


def to_record(calls: Sequence[Call | CheckedCall]) -> list[dict[str, Any]]:
    return [{"table": c.table, "op": c.operation.op, **c.operation.fields()} for c in calls]


def from_record(ops: list[dict[str, Any]]) -> list[Call]:
    known = OPERATIONS | INTERNAL_OPERATIONS
    return [Call(entry.pop("table"), known[entry.pop("op")].parse(entry)) for entry in ops]
