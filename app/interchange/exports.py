"""Writes a table's weights in a format that other programs read."""

import io
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ..storage import Damaged
from .formats import npy, parquet, safetensors, word_vectors
from .weights import Weights

VERSION = 1  # Exports have not changed with the server's own files.

_WRITERS = {
    ".safetensors": safetensors.write,
    ".npz": npy.write_npz,
    ".parquet": parquet.write,
    ".vec": word_vectors.write,
    ".txt": word_vectors.write,
}
_PIECE_BYTES = 16 << 20


class _InPieces(io.BufferedWriter):
    """One write of a mapped array would bring all of it into this process's memory."""

    def __init__(self, path: Path, release: Callable[[], None]) -> None:
        super().__init__(io.FileIO(path, "wb"))
        self._release = release

    def write(self, data: Any, /) -> int:
        content = memoryview(data)
        for start in range(0, content.nbytes, _PIECE_BYTES):
            super().write(content.cast("B")[start : start + _PIECE_BYTES])
            self._release()
        return content.nbytes


def check_format(path: Path) -> None:
    if path.suffix.lower() not in _WRITERS:
        raise Damaged(f"{path}: the name must end in one of {', '.join(_WRITERS)}")
    if path.suffix.lower() == ".parquet":
        try:
            parquet.pyarrow()
        except ValueError as error:
            raise Damaged(f"{path}: {error}") from None


def write(path: Path, weights: Weights, release: Callable[[], None]) -> None:
    """The file appears whole, or not at all. `release` frees the pages of mapped weights."""
    partial = path.with_name(f"{path.name}.partial")
    try:
        with _InPieces(partial, release) as file:
            _WRITERS[path.suffix.lower()](file, weights.arrays, weights.about | {"format": VERSION})
        partial.replace(path)
    except ValueError as error:
        raise Damaged(f"{path}: {error}") from None
    finally:
        partial.unlink(missing_ok=True)
