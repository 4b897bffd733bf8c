"""Gradients and pulled weights in 16 bits on the wire. Both ends compute in float32."""

from contextlib import suppress
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from .arrays import Floats, first_unfit
from .wire import DTYPES, Message

Precision = Literal["float32", "float16", "bfloat16"]
HALVES: dict[str, np.dtype[Any]] = {"float16": DTYPES["F16"], "bfloat16": DTYPES["BF16"]}


def narrowed(fields: Message, name: str, precision: str) -> Message:
    """The fields, with this one in half precision unless it would not fit."""
    if name in fields and first_unfit(values := fields[name]) is None:
        with suppress(FloatingPointError), np.errstate(over="raise"):
            half = _to_bfloat16(values) if precision == "bfloat16" else values.astype(np.float16)
            return fields | {name: half}
    return fields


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
