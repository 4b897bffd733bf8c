"""safetensors: an export, or a model's state dict."""

from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import orjson
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from paramserver.protocol import wire

from ..weights import ABOUT, Arrays, Choice, Weights
from .tensors import Tensor, choose


def write(file: BinaryIO, arrays: Arrays, about: dict[str, Any]) -> None:
    file.writelines(wire.encode(arrays | {ABOUT: about}))


def read(path: Path, choice: Choice) -> Weights:
    try:
        with safe_open(path, "numpy") as file:
            fields = (file.metadata() or {}).get("fields", "")
            tensors = {name: _describe(file.get_slice(name)) for name in file.keys()}  # noqa: SIM118
    except SafetensorError as error:
        raise ValueError(f"it is cut short, or is not safetensors ({error})") from None
    # Another program may have a `fields` of its own.
    about = orjson.loads(fields).get(ABOUT, {}) if fields.startswith("{") else {}
    return choose(tensors, lambda name: _mapped(path, name, tensors[name]), about, choice)


def _describe(tensor: Any) -> Tensor:
    return Tensor(tensor.get_dtype(), tuple(tensor.get_shape()), "F" in tensor.get_dtype())


def _mapped(path: Path, name: str, tensor: Tensor) -> NDArray[Any]:
    """The library would copy the tensor into memory, and cannot give numpy a bfloat16."""
    if tensor.dtype not in wire.DTYPES:
        raise ValueError(f"tensor {name!r} is {tensor.dtype}; save it as float32 or bfloat16")
    document = np.memmap(path, np.uint8, "r").data
    data_start = 8 + int.from_bytes(document[:8], "little")
    start = data_start + orjson.loads(document[8:data_start])[name]["data_offsets"][0]
    return np.ndarray(tensor.shape, wire.DTYPES[tensor.dtype], document, start)
