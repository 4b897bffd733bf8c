"""Which operations the client divides among a cluster's servers itself.

A part that only some servers refuse would leave a write half done. So whatever is in doubt goes
whole to one server, which checks it before dividing it, and words the error.
"""

import numpy as np

from ..protocol.arrays import first_unfit
from ..protocol.bags import check_bags
from ..protocol.errors import InvalidInput
from ..protocol.wire import Message

_LEAST_TALLY = {"shows": 0, "clicks": 0, "counts": 1}


def can_divide(fields: Message) -> bool:
    # Offers must reach every server in the same order, which the lead sees to.
    if fields.get("if_unset") or "state" in fields or "rows" in fields:
        return False
    try:
        check_bags(fields)
    except InvalidInput:
        return False
    for name in fields.keys() & _LEAST_TALLY:
        if len(fields[name]) != len(fields["grads"]) or (fields[name] < _LEAST_TALLY[name]).any():
            return False
    arrays = (value for value in fields.values() if isinstance(value, np.ndarray))
    return all(first_unfit(array) is None for array in arrays if array.dtype == np.float32)
