"""Groups: one pull or push for several sparse tables, whose ids lie end to end."""

from collections.abc import Collection, Mapping, Sequence
from itertools import accumulate, pairwise

import numpy as np
from numpy.typing import NDArray

from .text_keys import COLUMNS, concatenate
from .wire import Message

_FOR_EACH_ID = ("ids", "keys", "weights")  # even in bags


def joined(tables: list[str], parts: Sequence[Message]) -> Message:
    """One operation's fields, from those of each table. They must agree in all but their arrays."""
    lengths = [len(part["ids"]) for part in parts]
    fields = parts[0] | {"tables": tables, "lengths": lengths}
    for name, value in parts[0].items():
        if name == "offsets":
            each = zip(parts, accumulate(lengths, initial=0), strict=False)
            fields[name] = np.concatenate([[0], *[part[name][1:] + start for part, start in each]])
        elif isinstance(value, COLUMNS):
            fields[name] = concatenate([part[name] for part in parts])
    return fields


def row_spans(lengths: Sequence[int], offsets: NDArray[np.int64] | None) -> list[slice]:
    """Each table's rows of `grads` or of `values`: one for each id, or for each bag."""
    ends = [*accumulate(lengths)]
    if offsets is not None:
        ends = [*offsets.searchsorted(ends[:-1]).tolist(), len(offsets) - 1]
    return [slice(start, end) for start, end in pairwise([0, *ends])]


def restricted(op: Message, tables: Collection[str]) -> Message:
    """An entry of a batch, for only these of its tables."""
    if "tables" not in op:
        return op
    wanted = [name in tables for name in op["tables"]]
    kept = np.repeat(wanted, op["lengths"])
    own: Message = {name: [*np.array(op[name], object)[wanted]] for name in ("tables", "lengths")}
    if "offsets" in op:  # The other tables' bags stay, and are empty.
        own["offsets"] = np.append(0, kept.cumsum())[op["offsets"]]
    for name, value in op.items():
        if isinstance(value, COLUMNS) and ("offsets" not in op or name in _FOR_EACH_ID):
            own[name] = value[kept]
    return op | own | {"table": own["tables"][0]}


def epochs_of(op: Message, result: Message) -> dict[str, str]:
    """The epoch in which an entry of a batch ran, for each of its tables."""
    if "tables" in op:
        return dict(zip(op["tables"], result["epochs"], strict=True))
    return {op["table"]: result["epoch"]}


def with_epochs(op: Message, result: Message, changes: Mapping[str, str]) -> Message:
    epochs = [changes.get(table, epoch) for table, epoch in epochs_of(op, result).items()]
    return result | {"epoch": epochs[0]} | ({"epochs": epochs} if "tables" in op else {})
