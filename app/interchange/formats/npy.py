"""numpy's .npy, which is one array, and .npz, which is a zip file of them."""

import zipfile
from pathlib import Path
from typing import IO, Any, BinaryIO

import numpy as np
import orjson
from numpy.lib import format as npy
from numpy.typing import NDArray

from ..weights import ABOUT, Arrays, Choice, Weights
from .tensors import Tensor, choose


def write_npz(file: BinaryIO, arrays: Arrays, about: dict[str, Any]) -> None:
    named: dict[str, Any] = arrays | {ABOUT: np.array(orjson.dumps(about).decode())}
    np.savez(file, **named)


def read_npy(path: Path, choice: Choice) -> Weights:
    choice.allow_only("row_numbers")
    with path.open("rb") as file:
        tensor = _describe(file)
    _refuse_objects("it", tensor)
    try:
        array = np.asarray(np.load(path, mmap_mode="r", allow_pickle=False))
    except ValueError as error:
        raise ValueError(f"it is cut short of its shape {tensor.shape} ({error})") from None
    return choose({"values": tensor}, lambda _: array, {}, choice)


def read_npz(path: Path, choice: Choice) -> Weights:
    try:
        archive = zipfile.ZipFile(path)
    except zipfile.BadZipFile:
        raise ValueError("it is cut short, or is not the zip file that np.savez writes") from None

    def load(name: str) -> NDArray[Any]:
        _refuse_objects(repr(name), tensors[name])
        with archive.open(f"{name}.npy") as file:
            return npy.read_array(file, allow_pickle=False)

    with archive:
        tensors = {}
        for member in archive.namelist():
            if member.endswith(".npy"):
                with archive.open(member) as file:
                    tensors[member.removesuffix(".npy")] = _describe(file)
        if {"indptr", "indices", "data"} <= tensors.keys():
            raise ValueError("it is a SciPy sparse matrix; save its .toarray() with np.save")
        about = orjson.loads(str(load(ABOUT))) if ABOUT in tensors else {}
        tensors.pop(ABOUT, None)
        return choose(tensors, load, about, choice)


def _describe(file: IO[bytes]) -> Tensor:
    try:
        is_first_version = npy.read_magic(file) == (1, 0)
        read_header = npy.read_array_header_1_0 if is_first_version else npy.read_array_header_2_0
        shape, _, dtype = read_header(file)
    except ValueError as error:
        raise ValueError(f"it is cut short, or np.save did not write it ({error})") from None
    return Tensor("object" if dtype.hasobject else dtype.name, shape, dtype.kind == "f")


def _refuse_objects(subject: str, tensor: Tensor) -> None:
    if tensor.dtype == "object":
        raise ValueError(
            f"{subject} holds pickled Python objects, and loading those can run code. If you trust "
            "the file, load it with np.load(path, allow_pickle=True), and save plain numbers: "
            "np.save('vectors.npy', np.stack(rows).astype('float32')). For keys, use .astype(str)"
        )
