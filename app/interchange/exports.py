"""Writes a table's weights in a format that other programs read."""

from pathlib import Path

from ..storage import Damaged
from .formats import npy, parquet, safetensors
from .weights import Weights

VERSION = 1  # Exports have not changed with the server's own files.

_WRITERS = {".safetensors": safetensors.write, ".npz": npy.write_npz, ".parquet": parquet.write}


def check_format(path: Path) -> None:
    if path.suffix.lower() not in _WRITERS:
        raise Damaged(f"{path}: the name must end in one of {', '.join(_WRITERS)}")
    if path.suffix.lower() == ".parquet":
        try:
            parquet.pyarrow()
        except ValueError as error:
            raise Damaged(f"{path}: {error}") from None


def write(path: Path, weights: Weights) -> None:
    """The file appears whole, or not at all."""
    partial = path.with_name(f"{path.name}.partial")
    try:
        with partial.open("wb") as file:
            _WRITERS[path.suffix.lower()](file, weights.arrays, weights.about | {"format": VERSION})
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
