"""Which operations the client splits among a cluster's servers itself.

A part that only some servers refuse would leave a write half done. So anything that may be
refused goes whole to one server, which validates it before splitting it.
"""

import numpy as np

from ..protocol.arrays import first_unfit
from ..protocol.bags import check_bags
from ..protocol.errors import InvalidInput
from ..protocol.wire import Message

_MINIMUMS = {"shows": 0, "clicks": 0, "counts": 1}


def can_split(fields: Message) -> bool:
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
