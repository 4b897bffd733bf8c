"""The binary encoding: a message as a safetensors document, written and read without copies.

A message is a dict. Its arrays become tensors, and the rest is JSON in `__metadata__["fields"]`.
The arrays of the third entry of `ops` or `results` are named `2.ids`, `2.values`.
The field `keys` travels as the two tensors `key_bytes` and `key_lengths`.
"""

import ctypes
import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import orjson
from numpy.typing import NDArray

from .text_keys import NULL, Keys

JSON = "application/json"
SAFETENSORS = "application/x-safetensors"

Message = dict[str, Any]
Buffer = bytes | memoryview
_TensorEntry = tuple[int, int, str, np.dtype[Any], list[int]]  # start, end, name, dtype, shape

ALIGNMENT = 64
DTYPES: dict[str, np.dtype[Any]] = {
    name: np.dtype(code)  # type: ignore[call-overload]
    for name, code in {
        "F64": "<f8", "F32": "<f4", "F16": "<f2", "BF16": [("bfloat16", "<u2")], "BOOL": "?",
        "I64": "<i8", "I32": "<i4", "I16": "<i2", "I8": "i1",
        "U64": "<u8", "U32": "<u4", "U16": "<u2", "U8": "u1",
    }.items()
}  # fmt: skip
_DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}
_LISTS = ("ops", "results")
_KEY_TENSORS = ("key_bytes", "key_lengths")
_JOIN_BELOW = 32 << 10
_MAX_CACHED_HEADER = 16 << 10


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
    specs = tuple([(name, array.dtype, array.shape) for name, array in tensors.items()])
    text = dump_json(fields)
    head, order = (_cached_build_header if len(text) < _MAX_CACHED_HEADER else _build_header)(
        specs, text
    )
    pieces: list[Buffer] = [head, *[raw_bytes(tensors[name]) for name in order]]
    # Copying a small message costs less than a system call for each piece.
    return [b"".join(pieces)] if sum(map(len, pieces)) < _JOIN_BELOW else pieces


def _build_header(
    tensors: tuple[tuple[str, np.dtype[Any], tuple[int, ...]], ...], fields: bytes
) -> tuple[bytes, list[str]]:
    """The header, and the names of the tensors whose bytes must follow it."""
    entries: Message = {"__metadata__": {"fields": fields.decode()}}
    start, order = 0, []
    # Widest first, so that every tensor is aligned.
    for name, dtype, shape in sorted(tensors, key=lambda tensor: -tensor[1].itemsize):
        end = start + math.prod(shape) * dtype.itemsize
        entries[name] = {"dtype": _DTYPE_NAMES[dtype], "shape": shape, "data_offsets": (start, end)}
        order += [name] * (end > start)
        start = end
    text = orjson.dumps(entries)
    text += b" " * (-(len(text) + 8) % ALIGNMENT)
    return len(text).to_bytes(8, "little") + text, order


# Steps of one size repeat their header.
_cached_build_header = functools.lru_cache(64)(_build_header)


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
    text, data = _split(memoryview(document), max_header_size)
    fields, tensors = (_cached_read_header if len(text) < _MAX_CACHED_HEADER else _read_header)(
        text
    )
    if check_json is not None:
        check_json(fields)
    message, position = _json_object(fields, "__metadata__.fields"), 0
    with_keys: list[Message] = []
    for start, position, name, dtype, shape in tensors:
        if position > len(data):
            raise WireError(
                f"tensor {name!r} ends at byte {position}, but the data has {len(data)}"
            )
        try:
            array = np.ndarray(shape, dtype, data[start:position])
        except ValueError:
            raise WireError(f"tensor {name!r} has an impossible shape") from None
        entry = _put_array(message, name, array if array.flags.aligned else array.copy())
        if name.endswith(_KEY_TENSORS):
            with_keys.append(entry)
    if position != len(data):
        raise WireError(f"{len(data) - position} bytes follow the last tensor")
    for entry in with_keys:
        _join_keys(entry)
    return message


def _join_keys(message: Message) -> None:
    data, lengths = (message.pop(name, None) for name in _KEY_TENSORS)
    if data is None and lengths is None:
        return
    for tensor, dtype in (data, np.uint8), (lengths, np.int32):
        if not isinstance(tensor, np.ndarray) or tensor.dtype != dtype or tensor.ndim != 1:
            raise WireError("keys need two flat tensors: `key_bytes` of U8, `key_lengths` of I32")
    if "keys" in message:
        raise WireError("`keys` is given twice, once as `key_bytes`")
    keys = message["keys"] = Keys(data, lengths)
    if lengths.min(initial=0) < NULL or keys.sizes.sum() != len(data):
        raise WireError(f"`key_lengths` must add up to {len(data)}, with {NULL} for a null")


def _read_header(text: bytes) -> tuple[bytes, list[_TensorEntry]]:
    """The JSON of the fields, and the tensors in the order of their bytes."""
    entries = _json_object(text, "its header")
    metadata = entries.pop("__metadata__", None)
    metadata = {} if metadata is None else metadata
    fields = metadata.get("fields", "{}") if isinstance(metadata, dict) else None
    if not isinstance(fields, str):
        raise WireError("__metadata__ must be an object, and its `fields` a string")
    tensors, position = sorted(_tensor_entry(name, entry) for name, entry in entries.items()), 0
    for start, end, name, _, _ in tensors:
        if start != position:
            raise WireError(f"tensor {name!r} starts at byte {start}, but should at {position}")
        position = end
    return fields.encode(), tensors


_cached_read_header = functools.lru_cache(64)(_read_header)


def _take_arrays(
    message: Mapping[str, Any], prefix: str, tensors: dict[str, NDArray[Any]]
) -> Message:
    rest = {}
    for name, value in message.items():
        if isinstance(value, np.ndarray):
            tensors[prefix + name] = value
        elif type(value) is Keys:
            tensors[f"{prefix}key_bytes"] = value.packed().data
            tensors[f"{prefix}key_lengths"] = value.lengths
        else:
            rest[name] = value
    return rest


def _put_array(message: Message, name: str, array: NDArray[Any]) -> Message:
    """Gives the entry of the message that it went to."""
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
    return message


def _split(document: memoryview, max_header_size: int) -> tuple[bytes, memoryview]:
    if len(document) < 8:
        raise WireError(f"it has {len(document)} bytes, fewer than the header's length takes")
    size = int.from_bytes(document[:8], "little")
    if size > len(document) - 8:
        raise WireError(f"it claims a header of {size} bytes, but {len(document) - 8} follow")
    if size > max_header_size:
        raise WireError(f"its header is over {max_header_size} bytes; send arrays as tensors")
    return bytes(document[8 : 8 + size]), document[8 + size :]


def _json_object(text: bytes, what: str) -> Message:
    try:
        value = orjson.loads(text)
    except orjson.JSONDecodeError as error:
        raise WireError(f"{what} is not JSON: {error}") from None
    if not isinstance(value, dict):
        raise WireError(f"{what} is not a JSON object")
    return value


def _tensor_entry(name: str, entry: Any) -> _TensorEntry:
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
