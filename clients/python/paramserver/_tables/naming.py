"""The fields that say which rows a call means: ids, text keys, or both."""

import numpy as np
from numpy.typing import ArrayLike

from .._arrays import KeysLike, as_ids, as_keys
from ..protocol.errors import InvalidInput
from ..protocol.text_keys import Keys
from ..protocol.wire import Message


def row_fields(
    ids: ArrayLike | None, keys: KeysLike | None, namespace: str
) -> tuple[Message, tuple[int, ...]]:
    """Flat `ids`, any `keys` beside them, and the shape that they came in.

    Keys are hashed here, since their ids decide which server gets them. They are sent all the same:
    the table may have begun to keep them, and the server notices if its namespace is another.
    """
    if keys is None:
        if ids is None:
            raise InvalidInput("give `ids`, or text as `keys`")
        array = as_ids(ids)
        return {"ids": array if array.ndim == 1 else array.reshape(-1)}, array.shape
    if ids is None:
        array, keys = as_keys(keys, namespace)
        if not keys.present.all():
            raise InvalidInput(f"keys: key {keys.present.argmin()} is None; give `ids` too")
        return {"ids": array.reshape(-1), "keys": keys}, array.shape
    array = as_ids(ids)
    flat = array.reshape(-1)
    hashed, keys = (flat, keys) if isinstance(keys, Keys) else as_keys(keys, namespace)
    if len(keys) != len(flat):
        raise InvalidInput(f"{len(keys)} keys for {len(flat)} ids; give one each, or only `keys`")
    if len(wrong := np.flatnonzero((hashed.reshape(-1) != flat) & keys.present)):
        raise InvalidInput(
            f"key {wrong[0]} does not hash to id {flat[wrong[0]]} in the table's namespace, "
            f"{namespace!r}; give only `keys`, or only `ids`"
        )
    return {"ids": flat, "keys": keys}, array.shape
