"""Which operations the client splits among a cluster's servers itself.

A part that only some servers refuse would leave a write half done. So anything that may be
refused goes whole to one server, which validates it before splitting it.
"""

from typing import Any

import numpy as np

from .._requests import Divisible
from .._session import Session
from ..protocol.arrays import first_unfit
from ..protocol.bags import check_bags
from ..protocol.errors import InvalidInput
from ..protocol.wire import Message
from .operation import Calls

_MINIMUMS = {"shows": 0, "clicks": 0, "counts": 1}


def _can_split(fields: Message) -> bool:
    # `if_unset` writes must reach every server in the same order, so the lead sends them.
    if fields.get("if_unset") or "state" in fields or "rows" in fields:
        return False
    arrays = (value for value in fields.values() if isinstance(value, np.ndarray))
    floats = (array for array in arrays if array.dtype == np.float32)
    return arrays_agree(fields) and all(first_unfit(array) is None for array in floats)


def arrays_agree(fields: Message) -> bool:
    """Whether bags and tallies fit the ids, so that the arrays can be cut or joined."""
    try:
        check_bags(fields)
    except InvalidInput:
        return False
    return all(
        len(fields[name]) == len(fields["grads"]) and not (fields[name] < _MINIMUMS[name]).any()
        for name in fields.keys() & _MINIMUMS
    )


async def as_divisible(session: Session[Any], calls: Calls) -> list[Divisible] | None:
    """None if the calls must go whole to one server."""
    limits = await session.limits()
    if not (
        sum([len(op.group) or 1 for _, op in calls]) <= limits["max_batch_ops"]
        and all(op.splitter for _, op in calls)
        and (calls[0][1].name != "barrier" or len(calls) == 1)  # The reads must wait for it.
        and all(_can_split(op.fields) for _, op in calls)
        and not any(op.writes and table.config.get("frozen") for table, op in calls)
        and sum(table._reply_size(op) for table, op in calls) <= limits["max_reply_size"]
    ):
        return None
    operations = []
    for table, op in calls:
        assert op.splitter is not None
        if (has_home := table._has_home) is None:
            return None
        config = table.config
        if op.group:
            config = config | {"padding_id": [each.config["padding_id"] for each in op.group]}
        operations.append(
            Divisible(table.name, op.name, op.writes, op.splitter, op.fields, config, has_home)
        )
    return operations
