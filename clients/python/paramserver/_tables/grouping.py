"""Joining a batch's pulls, and its pushes, into groups, so that fixed costs are paid once."""

import re
from collections.abc import Hashable, Sequence
from dataclasses import replace
from itertools import accumulate
from typing import Any

from ..protocol.errors import Error
from ..protocol.groups import joined
from ..protocol.text_keys import COLUMNS
from ..protocol.wire import Message
from .operation import Call, Operation
from .splitting import arrays_agree

_GROUPED = ("pull_sparse", "push_sparse", "prefetch")
# These touch only their own table. Any other may change what a push does, as a global step would.
_INDEPENDENT = (*_GROUPED, "pull_dense", "push_dense")
_MOST_IDS = 16_384  # With more, the copy costs more than a call of its own.
_LOCATION = re.compile(r"^(?:ops\[(\d+)\], )?(?=table )")


def entries_of(calls: Sequence[Call]) -> list[list[int]]:
    """The calls that each entry of the request stands for. Each table keeps its own order."""
    entries: list[list[int]] = []
    open_entries: dict[Hashable, int] = {}
    last_entry: dict[str, int] = {}  # by table
    for number, (table, op) in enumerate(calls):
        key = _likeness(table, op)
        entry = open_entries.get(key, -1)
        if key is not None and entry > last_entry.get(table.name, -1):
            entries[entry].append(number)
        else:
            open_entries[key] = entry = len(entries)
            entries.append([number])
            if op.name not in _INDEPENDENT:
                open_entries.clear()
            for member in op.group:
                last_entry[member.name] = entry
        last_entry[table.name] = entry
    return entries


def as_group(calls: Sequence[Call]) -> Call:
    """One call for them all. Its result is the list of theirs."""
    tables, ops = [table for table, _ in calls], [op for _, op in calls]
    fields = joined([table.name for table in tables], [op.fields for op in ops])

    def read(reply: Message) -> list[Any]:
        if ops[0].name != "pull_sparse":
            return [None] * len(ops)
        rows, counts = reply["values"], fields["lengths"]
        if "offsets" in fields:
            counts = [len(op.fields["offsets"]) - 1 for op in ops]
        each = zip(ops, counts, accumulate(counts), strict=True)
        return [op.read({"values": rows[end - count : end]}) for op, count, end in each]

    return tables[0], replace(ops[0], fields=fields, read=read, group=tables)


def relocated(error: Error, calls: Sequence[Call], entries: Sequence[list[int]]) -> Error:
    """The refusal, with the position in the caller's batch in place of that in the request."""
    if (found := _LOCATION.match(error.detail)) is None:
        return error
    at_fault = error.problem.get("table"), error.problem.get("op")
    for number in entries[int(found[1])] if found[1] else range(len(calls)):
        if (calls[number][0].name, calls[number][1].name) == at_fault:
            detail = f"ops[{number}], {error.detail[found.end() :]}"
            return type(error)(detail, error.problem | {"detail": detail})
    return error


def _likeness(table: Any, op: Operation[Any]) -> Hashable:
    """Calls that agree in this can be joined. None if this one cannot."""
    fields, config = op.fields, table.config
    if op.name == "prefetch":  # Of any dim and size, since a server runs only a few at once.
        return op.name
    if op.name not in _GROUPED or op.group or len(fields["ids"]) > _MOST_IDS:
        return None
    if len(fields) == 1 + op.writes:
        return op.name, config["dim"], config["barrier"]
    if not arrays_agree(fields):
        return None
    options = [(name, isinstance(own, COLUMNS) or repr(own)) for name, own in fields.items()]
    return op.name, config["dim"], config["barrier"], *options
