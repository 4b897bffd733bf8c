"""Gradients and pulled weights in 16 bits on the wire. Both ends compute in float32."""

from contextlib import suppress
from typing import Any, Literal

import numpy as np

from ._wire import DTYPES, Message

Precision = Literal["float32", "float16", "bfloat16"]
HALVES: dict[str, np.dtype[Any]] = {"float16": DTYPES["F16"], "bfloat16": DTYPES["BF16"]}


def narrowed(fields: Message, name: str, half: np.dtype[Any]) -> Message:
    """The fields, with this one in half precision unless it would overflow."""
    if name in fields:
        with suppress(FloatingPointError), np.errstate(over="raise", invalid="ignore"):
            return fields | {name: fields[name].astype(half)}
    return fields


def with_narrow_gradients(message: Message, half: np.dtype[Any]) -> Message:
    if "ops" in message:
        return {"ops": [narrowed(op, "grads", half) for op in message["ops"]]}
    return narrowed(message, "grads", half)


def widen(reply: Message) -> None:
    for result in reply.get("results", [reply]):
        if "values" in result and result["values"].dtype in HALVES.values():
            result["values"] = result["values"].astype(np.float32)
