"""Gradients and pulled weights in 16 bits on the wire. Both ends compute in float32."""

from contextlib import suppress
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from .arrays import Floats, first_unfit
from .groups import row_spans
from .wire import DTYPES, Message

Precision = Literal["float32", "float16", "bfloat16"]
HALVES: dict[str, np.dtype[Any]] = {"float16": DTYPES["F16"], "bfloat16": DTYPES["BF16"]}


def narrowed(fields: Message, name: str, precision: str, request: Message | None = None) -> Message:
    """The fields, with this one in half precision unless it would not fit.

    In a group that does not, each table that fits is still rounded, as it would be alone. For a
    reply, `request` tells the group.
    """
    if name not in fields:
        return fields
    if (half := _halved(fields[name], precision)) is not None:
        return fields | {name: half}
    group = fields if request is None else request
    if "lengths" not in group:
        return fields
    values = fields[name].copy()
    for span in row_spans(group["lengths"], group.get("offsets")):
        if (half := _halved(values[span], precision)) is not None:
            values[span] = widened(half)
    return fields | {name: values}


def _halved(values: Floats, precision: str) -> NDArray[Any] | None:
    if first_unfit(values) is None:
        with suppress(FloatingPointError), np.errstate(over="raise"):
            return _to_bfloat16(values) if precision == "bfloat16" else values.astype(np.float16)
    return None


def widened(values: NDArray[Any]) -> Floats:
    if values.dtype == HALVES["bfloat16"]:
        bits: NDArray[np.uint32] = np.left_shift(values.view(np.uint16), 16, dtype=np.uint32)
        return bits.view(np.float32)
    return values.astype(np.float32)


def with_narrow_gradients(message: Message, precision: str) -> Message:
    if "ops" in message:
        return {"ops": [narrowed(op, "grads", precision) for op in message["ops"]]}
    return narrowed(message, "grads", precision)


def widen(reply: Message) -> None:
    for result in reply.get("results", [reply]):
        if "values" in result and result["values"].dtype in HALVES.values():
            result["values"] = widened(result["values"])


def _to_bfloat16(values: Floats) -> NDArray[Any]:
    """The upper half of each, rounded to even. ml_dtypes would add a second to every start."""
    bits = np.ascontiguousarray(values).view(np.uint32)
    rounded = bits >> 16
    rounded &= 1
    rounded += bits
    rounded += 0x7FFF
    rounded >>= 16
    return rounded.astype(np.uint16).view(HALVES["bfloat16"]).reshape(values.shape)
