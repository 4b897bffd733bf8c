"""From what callers pass to the arrays that go on the wire."""

import operator
from collections.abc import Iterable
from typing import Any, cast

import numpy as np
from numpy.typing import ArrayLike, NDArray

from .protocol.arrays import Floats, Ids
from .protocol.errors import InvalidInput
from .protocol.hashing import hash_keys
from .protocol.text_keys import Keys, utf8

# One string, or strings in any shape. Beside ids, a key may be None.
KeysLike = str | Iterable[Any] | Keys

_FLOAT32, _INT64, _UINT64 = np.dtype(np.float32), np.dtype(np.int64), np.dtype(np.uint64)


def hash_ids(strings: Iterable[Any] | str, namespace: str = "") -> Ids:
    """Turn text keys into ids, the same way in every process and language.

    An id is the XXH64 of the key's UTF-8 bytes. The seed is 0 without a namespace, and otherwise
    the namespace's own XXH64 with seed 0.

    Args:
        strings: One key, or a list or an array of them. Each is `str` or `bytes`.
        namespace: Keeps equal keys of different features apart in one table.

    Returns:
        A uint64 array in the shape of `strings`.

    Raises:
        InvalidInput: A key is not text.

    Example:
        ```python
        users = ps.hash_ids(["ann", "bob"], namespace="user")
        assert users[0] != ps.hash_ids("ann", namespace="seller")
        ```
    """
    shaped = isinstance(strings, str | bytes) or hasattr(strings, "__array__")
    keys = np.asarray(strings if shaped else list(strings), dtype=object)
    digests = hash_keys(map(_utf8, keys.flat), namespace)
    return np.fromiter(digests, np.uint64, keys.size).reshape(keys.shape)


def _utf8(key: object) -> bytes:
    if isinstance(key, str):
        return key.encode()
    if isinstance(key, bytes):
        return key
    raise InvalidInput(f"hash_ids takes strings, not {key!r}; convert it with str()")


def as_keys(keys: KeysLike, namespace: str) -> tuple[Ids, Keys]:
    """The ids in the shape of `keys`, with 0 for a None, and the keys flat."""
    if isinstance(keys, Keys):
        return keys.ids(namespace), keys
    flat, shape = _flattened(keys)
    try:
        packed = Keys.of_utf8(encoded := utf8(flat))
    except ValueError as error:
        raise InvalidInput(f"keys: {error}") from None
    if not packed.present.all():
        return packed.ids(namespace).reshape(shape), packed
    return np.fromiter(hash_keys(encoded, namespace), np.uint64, len(flat)).reshape(shape), packed


def _flattened(keys: Any) -> tuple[list[Any], tuple[int, ...]]:
    if isinstance(keys, Iterable) and not (isinstance(keys, str | bytes) or hasattr(keys, "shape")):
        keys = list(keys)
        if not keys or isinstance(keys[0], str):
            return keys, (len(keys),)
    array = np.asarray(keys, dtype=object)
    return array.reshape(-1).tolist(), array.shape


def as_ids(ids: ArrayLike) -> Ids:
    if type(ids) is np.ndarray and ids.dtype is _UINT64:
        return ids
    array = as_array(ids, "ids")
    if array.dtype.kind in "iu" or array.size == 0:
        return array.view(_UINT64) if array.dtype == _INT64 else array.astype(_UINT64, copy=False)
    # numpy reads [2**63, -1] as floats, so go back to the caller's own integers.
    exact = np.asarray(array if hasattr(ids, "dtype") else ids, dtype=object)
    return np.fromiter(map(_as_id, exact.flat), np.uint64, exact.size).reshape(exact.shape)


def _as_id(value: Any) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        remedy = (
            "pass text as `keys`, or use hash_ids"
            if isinstance(value, str)
            else "floats lose digits"
        )
        raise InvalidInput(f"ids must be integers, not {value!r}: {remedy}")
    number = operator.index(value)
    if not -(2**63) <= number < 2**64:
        raise InvalidInput(f"id {number} does not fit in 64 bits")
    return number % 2**64


def as_floats(values: ArrayLike, name: str) -> Floats:
    if type(values) is np.ndarray and values.dtype is _FLOAT32:
        return values
    array = as_array(values, name)
    if array.dtype == _FLOAT32:
        return array
    if array.dtype.kind not in "fiub":
        raise InvalidInput(f"{name} must be numbers, not {array.dtype}")
    # What overflows becomes an infinity, which the server refuses by position.
    with np.errstate(over="ignore"):
        return array.astype(np.float32)


def as_integers(values: ArrayLike, name: str) -> NDArray[np.int64]:
    array = as_array(values, name)
    if array.ndim != 1 or (array.size and array.dtype.kind not in "iu"):
        raise InvalidInput(f"{name} must be a flat list of integers")
    return array.astype(np.int64, copy=False)


def as_array(values: ArrayLike, name: str) -> NDArray[Any]:
    """numpy has no bfloat16 of its own, so that becomes float32, which holds it exactly."""
    try:
        array = np.asarray(values)
    except ValueError:
        raise InvalidInput(f"{name} is ragged: give every row the same length") from None
    except TypeError:
        if str(getattr(values, "dtype", None)) != "torch.bfloat16":
            raise
        return np.asarray(cast(Any, values).float())
    # JAX's is that of ml_dtypes. The kind comes first, since a dtype's name is slow to get.
    if array.dtype.kind == "V" and array.dtype.name == "bfloat16":
        return array.astype(np.float32)
    return array
