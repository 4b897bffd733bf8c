"""The binary encoding: a message as a safetensors document, written and read without copies.

A message is a dict. Its arrays become tensors, and the rest is JSON in `__metadata__["fields"]`.
The arrays of the third entry of `ops` or `results` are named `2.ids`, `2.values`.
"""

import ctypes
import math
from collections.abc import Callable, Mapping
from typing import Any

import ml_dtypes
import numpy as np
import orjson
from numpy.typing import NDArray

JSON = "application/json"
SAFETENSORS = "application/x-safetensors"

Message = dict[str, Any]
Buffer = bytes | memoryview

ALIGNMENT = 64
DTYPES: dict[str, np.dtype[Any]] = {
    name: np.dtype(code)
    for name, code in {
        "F64": "<f8", "F32": "<f4", "F16": "<f2", "BF16": ml_dtypes.bfloat16, "BOOL": "?",
        "I64": "<i8", "I32": "<i4", "I16": "<i2", "I8": "i1",
        "U64": "<u8", "U32": "<u4", "U16": "<u2", "U8": "u1",
    }.items()
}  # fmt: skip
_DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}
_LISTS = ("ops", "results")
_JOIN_BELOW = 32 << 10


class WireError(ValueError):
    """The bytes are not a well-formed message."""


def allocate(size: int) -> memoryview:
    """An uninitialized buffer on a cache line: the kernel copies misaligned data more slowly."""
    if size < _JOIN_BELOW:
        return memoryview(bytearray(size))
    spare = np.empty(size + ALIGNMENT, np.uint8)
    start = -ctypes.addressof(ctypes.c_char.from_buffer(spare.data)) % ALIGNMENT
    return spare.data[start : start + size]


def encode(message: Mapping[str, Any]) -> list[Buffer]:
    """The document in pieces. Large ones are views of the message's own arrays."""
    tensors: dict[str, NDArray[Any]] = {}
    fields = _take_arrays(message, "", tensors)
    for key in _LISTS:
        if key in fields:
            fields[key] = [
                _take_arrays(entry, f"{n}.", tensors) for n, entry in enumerate(fields[key])
            ]
    # Widest first, so that every tensor is aligned.
    ordered = sorted(tensors.items(), key=lambda named: -named[1].itemsize)
    head = header({name: (array.dtype, array.shape) for name, array in ordered}, fields)
    pieces: list[Buffer] = [head, *(raw_bytes(array) for _, array in ordered if array.size)]
    # Copying a small message costs less than a system call for each piece.
    return [b"".join(pieces)] if sum(map(len, pieces)) < _JOIN_BELOW else pieces


def header(tensors: Mapping[str, tuple[np.dtype[Any], tuple[int, ...]]], fields: Message) -> bytes:
    """The bytes that go before tensors of these types and shapes, laid out in this order."""
    entries: Message = {"__metadata__": {"fields": dump_json(fields).decode()}}
    start = 0
    for name, (dtype, shape) in tensors.items():
        end = start + math.prod(shape) * dtype.itemsize
        entries[name] = {"dtype": _DTYPE_NAMES[dtype], "shape": shape, "data_offsets": (start, end)}
        start = end
    text = orjson.dumps(entries)
    text += b" " * (-(len(text) + 8) % ALIGNMENT)
    return len(text).to_bytes(8, "little") + text


def dump_json(value: Any) -> bytes:
    return orjson.dumps(value, option=orjson.OPT_SERIALIZE_NUMPY)


def raw_bytes(array: NDArray[Any]) -> memoryview:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data


def decode(
    document: Buffer,
    max_header_size: int = 2**63,
    check_json: Callable[[bytes], None] | None = None,
) -> Message:
    """The message in `document`. Its arrays are views of the document where that is aligned."""
    entries, data = _split(memoryview(document), max_header_size)
    message = _fields(entries.pop("__metadata__", None), check_json)
    layouts = sorted(_layout(name, entry) for name, entry in entries.items())
    position = 0
    for start, end, name, dtype, shape in layouts:
        if start != position:
            raise WireError(f"tensor {name!r} starts at byte {start}, but should at {position}")
        if end > len(data):
            raise WireError(f"tensor {name!r} ends at byte {end}, but the data has {len(data)}")
        try:
            array = np.ndarray(shape, dtype, data[start:end])
        except ValueError:
            raise WireError(f"tensor {name!r} has an impossible shape") from None
        _put_array(message, name, array if array.flags.aligned else array.copy())
        position = end
    if position != len(data):
        raise WireError(f"{len(data) - position} bytes follow the last tensor")
    return message


def _take_arrays(
    message: Mapping[str, Any], prefix: str, tensors: dict[str, NDArray[Any]]
) -> Message:
    rest = {}
    for name, value in message.items():
        if isinstance(value, np.ndarray):
            tensors[prefix + name] = value
        else:
            rest[name] = value
    return rest


def _put_array(message: Message, name: str, array: NDArray[Any]) -> None:
    number, dot, field = name.partition(".")
    if dot:
        entries = message.get("ops", message.get("results"))
        entry = None
        if isinstance(entries, list) and number.isdecimal() and len(number) < 10:
            entry = entries[int(number)] if int(number) < len(entries) else None
        if not isinstance(entry, dict):
            raise WireError(f"tensor {name!r} belongs to no entry of `ops`")
        message = entry
    else:
        field = name
    if field in message:
        raise WireError(f"{name!r} is given twice")
    message[field] = array


def _split(document: memoryview, max_header_size: int) -> tuple[Message, memoryview]:
    if len(document) < 8:
        raise WireError(f"it has {len(document)} bytes, fewer than the header's length takes")
    size = int.from_bytes(document[:8], "little")
    if size > len(document) - 8:
        raise WireError(f"it claims a header of {size} bytes, but {len(document) - 8} follow")
    if size > max_header_size:
        raise WireError(f"its header is over {max_header_size} bytes; send arrays as tensors")
    return _json_object(document[8 : 8 + size], "its header"), document[8 + size :]


def _fields(metadata: Any, check_json: Callable[[bytes], None] | None) -> Message:
    if metadata is None:
        return {}
    text = metadata.get("fields", "{}") if isinstance(metadata, dict) else None
    if not isinstance(text, str):
        raise WireError("__metadata__ must be an object, and its `fields` a string")
    if check_json is not None:
        check_json(text.encode())
    return _json_object(text, "__metadata__.fields")


def _json_object(text: memoryview | str, what: str) -> Message:
    try:
        value = orjson.loads(text)
    except orjson.JSONDecodeError as error:
        raise WireError(f"{what} is not JSON: {error}") from None
    if not isinstance(value, dict):
        raise WireError(f"{what} is not a JSON object")
    return value


def _layout(name: str, entry: Any) -> tuple[int, int, str, np.dtype[Any], list[int]]:
    try:
        dtype, shape, (start, end) = DTYPES[entry["dtype"]], entry["shape"], entry["data_offsets"]
    except (KeyError, TypeError, ValueError):
        raise WireError(
            f"tensor {name!r} needs a shape, two data_offsets and a dtype of {', '.join(DTYPES)}"
        ) from None
    if not isinstance(shape, list) or len(shape) > 32:
        raise WireError(f"the shape of tensor {name!r} must be a list of at most 32 sizes")
    if not all(type(number) is int and number >= 0 for number in (start, end, *shape)):
        raise WireError(f"tensor {name!r} has a size or offset that is not a whole number")
    if end - start != math.prod(shape) * dtype.itemsize:
        raise WireError(f"the shape {shape} of tensor {name!r} does not fill {end - start} bytes")
    return start, end, name, dtype, shape
