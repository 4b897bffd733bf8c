"""Text keys in files.

Arrays cannot hold text of any length, nor a null, without pickling it. So in safetensors and .npz,
keys are the bytes of a JSON list.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import orjson
from numpy.typing import NDArray

from paramserver.protocol.arrays import Ids
from paramserver.protocol.text_keys import MAX_KEY_BYTES

from .spill import SpillFile

Key = str | bytes | None  # Bytes are not UTF-8, and None is for a row that has only an id.
HashKeys = Callable[[Iterable[Any]], Ids]

_BLOCK_BYTES = 1 << 20


class KeyWriter:
    """Gathers the array `keys`, with a key on each line so that `stream` can read it in parts."""

    def __init__(self, gathered: SpillFile) -> None:
        self._gathered, self._separator = gathered, b""
        self._write(b"[")

    def append(self, keys: Sequence[str | None]) -> None:
        if keys:
            self._write(self._separator + b",\n".join(map(orjson.dumps, keys)))
            self._separator = b",\n"

    def close(self) -> None:
        self._write(b"]\n")

    def _write(self, text: bytes) -> None:
        self._gathered.append(keys=np.frombuffer(text, np.uint8))


def stream(text: NDArray[np.uint8]) -> Iterator[str | None]:
    """The keys that a `KeyWriter` gathered."""
    rest = b""
    for start in range(0, len(text), _BLOCK_BYTES):
        lines, _, rest = (rest + text[start : start + _BLOCK_BYTES].tobytes()).rpartition(b"\n")
        yield from orjson.loads(b"[%s]" % lines.strip(b"[],"))


def from_array(name: str, array: NDArray[Any]) -> list[Key]:
    """From the bytes of a JSON list, or from an array of strings or integers."""
    if array.ndim != 1:
        raise ValueError(f"{name!r} has the shape {array.shape}; keys must be a flat list")
    if array.dtype != np.uint8:
        return from_list(name, array.tolist())
    try:
        keys = orjson.loads(array.tobytes())
    except orjson.JSONDecodeError:
        keys = None
    if not isinstance(keys, list):
        raise ValueError(f"{name!r} has bytes that are not a JSON list of keys")
    return from_list(name, keys)


def from_list(name: str, cells: list[Any]) -> list[Key]:
    def key(cell: Any) -> Key:
        if cell is None or isinstance(cell, str):
            return cell
        if isinstance(cell, bytes):
            return decoded(cell)
        if type(cell) is int:
            return str(cell)
        raise ValueError(f"{name!r} has {cell!r:.60}, which is not text; save the keys as strings")

    return list(map(key, cells))


def decoded(key: bytes) -> str | bytes:
    try:
        return key.decode()
    except UnicodeDecodeError:
        return key


def can_be_kept(key: Key) -> bool:
    return isinstance(key, str) and len(key.encode()) <= MAX_KEY_BYTES


def check_chosen(name: str, keys: Sequence[Key]) -> None:
    """For keys that are all that names their rows."""
    for row, key in enumerate(keys):
        if can_be_kept(key):
            continue
        place = f"in row {row}, counting from 0"
        if key is None:
            raise ValueError(f"{name!r} is empty {place}")
        fault = f"is over {MAX_KEY_BYTES:,} bytes" if isinstance(key, str) else "is not UTF-8"
        raise ValueError(f"{name!r} has a key that {fault} {place}: {key[:40]!r}")
