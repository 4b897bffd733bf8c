"""Array fields, which arrive as tensors or as nested JSON lists and mean the same either way."""

import re
from collections.abc import Set
from itertools import chain
from typing import Annotated, Any

import numpy as np
from numpy.typing import NDArray
from pydantic import PlainSerializer, PlainValidator, WithJsonSchema

from paramserver.protocol.arrays import MAX_MAGNITUDE, first_unfit
from paramserver.protocol.precision import HALVES, widened
from paramserver.protocol.text_keys import MAX_KEY_BYTES, Keys

from .refusals import quoted

U64 = NDArray[np.uint64]
I64 = NDArray[np.int64]
F32 = NDArray[np.float32]
F64 = NDArray[np.float64]

_ID_TYPES = np.dtype(np.uint64), np.dtype(np.int64)
_DECIMAL = re.compile(r"-?[0-9]{1,20}")


def parse_id(value: object) -> int:
    """An id as the unsigned number with the same 64 bits."""
    if isinstance(value, str) and _DECIMAL.fullmatch(value):
        value = int(value)
    if type(value) is not int or not -(2**63) <= value < 2**64:
        raise ValueError(
            f"{quoted(value)} is not an id; send a 64-bit integer or its decimal string, "
            "with no fraction or exponent, or send text as `keys`"
        )
    return value % 2**64


def _ids(value: object) -> U64:
    if isinstance(value, np.ndarray):
        if value.dtype not in _ID_TYPES or value.ndim != 1:
            raise ValueError(f"send a flat U64 or I64 tensor, not {_describe(value)}")
        return value.view(np.uint64)
    if not isinstance(value, list):
        raise ValueError(f"send a list of ids, not {quoted(value)}")
    return np.fromiter(map(parse_id, value), np.uint64, len(value))


def _keys(value: object) -> Keys:
    if isinstance(value, Keys):
        value.check()
        return value
    if not isinstance(value, list):
        raise ValueError(
            f"send a list of strings, or `key_bytes` and `key_lengths`, not {quoted(value)}"
        )
    return Keys.of(value)


def _floats(value: object, ndim: int | None = None) -> F32:
    array = value if isinstance(value, np.ndarray) else from_lists(value, np.float32, {int, float})
    if array.dtype != np.float32:
        if array.dtype not in HALVES.values():
            raise ValueError(f"send an F32, F16 or BF16 tensor, not {_describe(array)}")
        array = widened(array)
    if ndim is None:
        return array
    if array.shape == (0,):
        return array.reshape((0,) * ndim)
    if array.ndim != ndim:
        wanted = "a flat list of numbers" if ndim == 1 else "a list of rows, such as [[0.1, 0.2]]"
        raise ValueError(f"send {wanted}, not the shape {list(array.shape)}")
    return array


def _integers(value: object) -> I64:
    array = value if isinstance(value, np.ndarray) else from_lists(value, np.int64, {int})
    if array.dtype.kind not in "iu" or array.ndim != 1:
        raise ValueError(f"send a flat list of integers, not {_describe(array)}")
    return array.astype(np.int64, copy=False)


def from_lists(value: object, dtype: type[np.generic], allowed: Set[type]) -> NDArray[Any]:
    """An array from nested lists. numpy alone would take "1", true and null for numbers."""
    if not isinstance(value, list):
        raise ValueError(f"send a list, not {quoted(value)}")
    shape, items = [len(value)], value
    while (types := set(map(type, items))) == {list} and len(shape) < 16:
        if len(set(map(len, items))) > 1:
            odd = next(n for n, row in enumerate(items) if len(row) != len(items[0]))
            raise ValueError(
                f"the lists are ragged: row {odd} has {len(items[odd])} values and row 0 has "
                f"{len(items[0])}; give every row the same length"
            )
        shape.append(len(items[0]))
        items = list(chain.from_iterable(items))
    if not types <= allowed:
        odd = next(n for n, item in enumerate(items) if type(item) not in allowed)
        place = list(map(int, np.unravel_index(odd, shape)))
        raise ValueError(
            f"{quoted(items[odd])} at {place} is not a value of the dtype {np.dtype(dtype)}"
        )
    try:
        # What overflows a float becomes an infinity, which is then refused by position.
        with np.errstate(over="ignore"):
            return np.array(items, dtype).reshape(shape)
    except OverflowError:
        raise ValueError(f"a number does not fit in {np.dtype(dtype)}") from None


def check_magnitudes(name: str, values: F32, ids: U64 | None = None) -> None:
    """Refuse NaN and its like, naming the id if the rows of `values` have ids."""
    position = first_unfit(values)
    if position is not None:
        owner = "" if ids is None else f", for id {ids[position[0]]},"
        raise ValueError(
            f"{name}{list(position)}{owner} is {values[position]}; "
            f"send finite numbers within ±{MAX_MAGNITUDE:g}"
        )


def check_boundaries(name: str, offsets: I64, end: int) -> None:
    if len(offsets) == 0 or offsets[0] != 0 or offsets[-1] != end:
        raise ValueError(f"{name} must start at 0 and end at {end}: n + 1 boundaries for n groups")
    falls = np.flatnonzero(offsets[1:] < offsets[:-1])
    if len(falls):
        raise ValueError(f"{name} must rise, but falls after position {falls[0]}")


def check_rows(rows: I64, height: int) -> None:
    beyond = rows[(rows < 0) | (rows >= height)]
    if len(beyond):
        raise ValueError(f"rows has {beyond[0]}, but the height is {height}; use 0 to {height - 1}")


def _describe(array: NDArray[Any]) -> str:
    return f"{array.dtype} in the shape {list(array.shape)}"


def _list_of(items: dict[str, Any]) -> dict[str, Any]:
    return {"type": "array", "items": items}


_ID = {"anyOf": [{"type": "integer"}, {"type": "string", "pattern": f"^{_DECIMAL.pattern}$"}]}
_KEY = {"anyOf": [{"type": "string", "maxLength": MAX_KEY_BYTES}, {"type": "null"}]}
_NUMBERS = _list_of({"type": "number"})
_ANY_SHAPE = _list_of({"anyOf": [{"type": "number"}, _list_of({})]})

Id = Annotated[int, PlainValidator(parse_id), PlainSerializer(str), WithJsonSchema(_ID)]
Ids = Annotated[U64, PlainValidator(_ids), WithJsonSchema(_list_of(_ID))]
TextKeys = Annotated[Keys, PlainValidator(_keys), WithJsonSchema(_list_of(_KEY))]
Integers = Annotated[I64, PlainValidator(_integers), WithJsonSchema(_list_of({"type": "integer"}))]
Vector = Annotated[F32, PlainValidator(lambda v: _floats(v, 1)), WithJsonSchema(_NUMBERS)]
Matrix = Annotated[F32, PlainValidator(lambda v: _floats(v, 2)), WithJsonSchema(_list_of(_NUMBERS))]
Floats = Annotated[F32, PlainValidator(lambda v: _floats(v)), WithJsonSchema(_ANY_SHAPE)]
