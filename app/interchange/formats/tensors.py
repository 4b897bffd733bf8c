"""Chooses the weights and the ids in a file of named tensors."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .. import keys
from ..weights import Choice, Weights, asking


class Tensor(NamedTuple):
    dtype: str
    shape: tuple[int, ...]
    is_float: bool


def choose(
    tensors: dict[str, Tensor],
    load: Callable[[str], NDArray[Any]],
    about: dict[str, Any],
    choice: Choice,
) -> Weights:
    choice.allow_only("tensor", "id_tensor", "key_column", "row_numbers")
    contents = {name: f"{tensor.dtype} {list(tensor.shape)}" for name, tensor in tensors.items()}
    for given in (choice.tensor, choice.id_tensor, choice.key_column):
        if given and given not in tensors:
            raise asking(f"it has no tensor {given!r}", contents)

    id_name = choice.id_tensor or ("ids" if "ids" in tensors and not choice.row_numbers else None)
    others = [name for name in tensors if name not in (id_name, choice.key_column)]
    name = choice.tensor or ("values" if "values" in tensors else None)
    if name is None and len(others) != 1:
        raise asking("choose the weights with --tensor NAME", contents)
    name = name or others[0]
    values = load(name)

    if choice.key_column:
        chosen = keys.from_array(choice.key_column, load(choice.key_column))
        return Weights(
            {"values": values[:, None] if values.ndim == 1 else values}, about, keys=chosen
        )
    if id_name:
        arrays = {"ids": load(id_name), "values": values}
        if name == "values" and "deleted" in tensors:
            arrays["deleted"] = load("deleted")
        has_keys = about and id_name == "ids" and "keys" in tensors
        return Weights(
            arrays, about, keys=keys.from_array("keys", load("keys")) if has_keys else None
        )
    if values.ndim == 1 and choice.row_numbers:
        values = values[:, None]
    if values.ndim != 2:
        return Weights({"values": values}, about)
    for other, tensor in tensors.items():
        could_be_ids = other != name and not tensor.is_float and tensor.shape == values.shape[:1]
        if could_be_ids and not choice.row_numbers:
            raise asking(
                f"{other!r} may be the ids; choose with --id-tensor NAME, --key-column NAME "
                "or --row-numbers",
                contents,
            )
    ids = np.arange(len(values), dtype=np.uint64)
    return Weights({"ids": ids, "values": values}, about, ["The ids are the row numbers, from 0."])
