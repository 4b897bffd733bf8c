"""An operation addressed to a table, and how one is read from a message."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from ..tables.base import INTERNAL_OPERATIONS, OPERATIONS, Operation
from ..tables.refusals import Refusal, invalid, quoted


class Call(NamedTuple):
    table: str
    operation: Operation[Any]


def context(table: str, op: str, number: int | None = None) -> str:
    """Where an error happened, for the start of its message."""
    place = f"table {quoted(table)}, {op}"
    return place if number is None else f"ops[{number}], {place}"


def parse_call(table: str, op: object, fields: object, number: int | None = None) -> Call:
    if not isinstance(op, str) or op not in OPERATIONS:
        detail = f"unknown operation {quoted(op)}; the known ones are {', '.join(OPERATIONS)}"
        if number is None:
            raise Refusal("unknown_operation", f"table {quoted(table)}: {detail}")
        raise invalid(f"ops[{number}]: {detail}")
    if number is not None and not OPERATIONS[op].batchable:
        raise invalid(f"ops[{number}]: {op} cannot be in a batch; send it by itself")
    try:
        return Call(table, OPERATIONS[op].parse(fields))
    except Refusal as refusal:
        raise refusal.within(context(table, op, number)) from None


def parse_batch(message: dict[str, Any], max_ops: int) -> list[Call]:
    ops = message.get("ops")
    if not isinstance(ops, list) or len(message) > 1:
        raise invalid('a batch has one field, `ops`: a list such as [{"table": …, "op": …}]')
    if len(ops) > max_ops:
        raise invalid(f"the batch has {len(ops)} ops and the limit is {max_ops}; split it")
    calls = []
    for number, entry in enumerate(ops):
        if not isinstance(entry, dict) or not isinstance(entry.get("table"), str):
            raise invalid(f"ops[{number}]: give an object with `table`, `op` and the op's fields")
        calls.append(parse_call(entry.pop("table"), entry.pop("op", None), entry, number))
    return calls


def to_record(calls: Sequence[Call]) -> list[dict[str, Any]]:
    return [{"table": table, "op": op.op, **op.fields()} for table, op in calls]


def from_record(ops: list[dict[str, Any]]) -> list[Call]:
    known = OPERATIONS | INTERNAL_OPERATIONS
    return [Call(entry.pop("table"), known[entry.pop("op")].parse(entry)) for entry in ops]
