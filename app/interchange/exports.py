"""Weights in files that other programs read: safetensors, .npz and Parquet."""

import zipfile
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import orjson
from numpy.typing import NDArray

from paramserver.protocol import wire
from paramserver.protocol.arrays import MAX_MAGNITUDE, first_unfit

from ..storage import Damaged

Arrays = dict[str, NDArray[Any]]

_ABOUT = "paramserver"
_CHUNK_VALUES = 1 << 22

_VERSION = 1  # Exports have not changed with the server's own files.


class Export(NamedTuple):
    """`values`; for a sparse table `ids` too, and for its changes `deleted`."""

    arrays: Arrays
    about: dict[str, Any]  # its format, config and cursor; empty if another program wrote the file


def check_format(path: Path) -> None:
    if path.suffix.lower() not in _FORMATS:
        raise Damaged(f"{path}: the name must end in one of {', '.join(_FORMATS)}")
    if path.suffix.lower() == ".parquet":
        _pyarrow(path)


def write(path: Path, export: Export) -> None:
    """The file appears whole, or not at all."""
    partial = path.with_name(f"{path.name}.partial")
    try:
        with partial.open("wb") as file:
            _FORMATS[path.suffix.lower()][0](
                file, export.arrays, export.about | {"format": _VERSION}
            )
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def read(path: Path) -> Export:
    """A file's arrays, all of them checked."""
    check_format(path)
    try:
        arrays, about = _FORMATS[path.suffix.lower()][1](path)
        if about.get("format", _VERSION) > _VERSION:
            raise ValueError(f"it has format {about['format']}; upgrade paramserver")
        _check(arrays)
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise Damaged(f"{path}: {error}") from None
    return Export(arrays, about)


def _check(arrays: Arrays) -> None:
    values, ids = arrays.get("values"), arrays.get("ids")
    if values is None or values.dtype.kind not in "fiu":
        raise ValueError(f"it needs numbers named `values`, and has {sorted(arrays)}")
    for name in arrays.keys() & {"ids", "deleted"}:
        if arrays[name].ndim != 1 or (arrays[name].dtype.kind not in "iu" and arrays[name].size):
            raise ValueError(f"`{name}` must be a flat list of integers, not {arrays[name].dtype}")
    if ids is None and values.ndim != 1:
        raise ValueError("it has rows of `values`, but no `ids` to say whose they are")
    if ids is not None and (values.ndim != 2 or len(values) != len(ids)):
        raise ValueError(
            f"`values` has the shape {values.shape}, not a row for each of {len(ids)} ids"
        )
    step = max(1, _CHUNK_VALUES // max(1, values[:1].size))
    for start in range(0, len(values), step):
        if (position := first_unfit(values[start : start + step].astype(np.float64))) is not None:
            row = start + position[0]
            place = f"position {row}" if ids is None else f"id {ids[row]}"
            raise ValueError(f"a value of {place} is not a finite number within ±{MAX_MAGNITUDE:g}")


def _write_safetensors(file: BinaryIO, arrays: Arrays, about: dict[str, Any]) -> None:
    file.writelines(wire.encode(arrays | {_ABOUT: about}))


def _read_safetensors(path: Path) -> Export:
    message = wire.decode(np.memmap(path, np.uint8, "r").data)
    arrays = {name: value for name, value in message.items() if isinstance(value, np.ndarray)}
    return Export(arrays, message.get(_ABOUT, {}))


def _write_npz(file: BinaryIO, arrays: Arrays, about: dict[str, Any]) -> None:
    named: dict[str, Any] = arrays | {_ABOUT: np.array(orjson.dumps(about).decode())}
    np.savez(file, **named)


def _read_npz(path: Path) -> Export:
    with path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
        arrays = {name: archive[name] for name in archive.keys() & {"ids", "values", "deleted"}}
        about = orjson.loads(str(archive[_ABOUT])) if _ABOUT in archive else {}
        if "values" not in arrays:
            raise ValueError(f"it needs an array named `values`, and has {sorted(archive)}")
    return Export(arrays, about)


def _write_parquet(file: BinaryIO, arrays: Arrays, about: dict[str, Any]) -> None:
    """A row for each id. In a file of changes, the deleted ones come first, with zeros."""
    arrow, parquet = _pyarrow(Path())
    values = arrays["values"]

    def table(ids: NDArray[Any] | None, rows: NDArray[Any], deleted: bool) -> Any:
        if ids is None:
            columns = {"values": rows}
        else:
            lists = arrow.FixedSizeListArray.from_arrays(rows.reshape(-1), rows.shape[1])
            columns = {"ids": ids, "values": lists}
        columns |= {"deleted": np.full(len(rows), deleted)} if "deleted" in arrays else {}
        return arrow.table(columns, metadata={_ABOUT: orjson.dumps(about)})

    ids, gone = arrays.get("ids"), arrays.get("deleted", np.empty(0, np.uint64))
    step = max(1, _CHUNK_VALUES // values.shape[1]) if values.ndim == 2 else _CHUNK_VALUES
    schema = table(None if ids is None else ids[:0], values[:0], False).schema
    with parquet.ParquetWriter(file, schema, use_dictionary=False) as writer:
        for start in range(0, len(gone), step):
            chunk = gone[start : start + step]
            writer.write(table(chunk, np.zeros((len(chunk), values.shape[1]), np.float32), True))
        for start in range(0, len(values), step):
            span = slice(start, start + step)
            writer.write(table(None if ids is None else ids[span], values[span], False))


def _read_parquet(path: Path) -> Export:
    arrow, parquet = _pyarrow(path)
    with path.open("rb") as file:
        table = parquet.read_table(file)
    about = orjson.loads((table.schema.metadata or {}).get(_ABOUT.encode(), b"{}"))
    if "values" not in table.column_names:
        raise ValueError(f"it needs a column named `values`, and has {table.column_names}")
    arrays = {}
    for name in {"ids", "values", "deleted"}.intersection(table.column_names):
        column = table[name].combine_chunks()
        if column.null_count:
            raise ValueError(f"`{name}` is empty in row {column.is_null().index(True)}")
        if arrow.types.is_nested(column.type):
            lengths = column.value_lengths().to_numpy()
            width = lengths[0] if len(lengths) else getattr(column.type, "list_size", 1)
            if (lengths != width).any():
                raise ValueError(f"row {(lengths != width).argmax()} has another length than row 0")
            arrays[name] = column.flatten().to_numpy(zero_copy_only=False).reshape(-1, width)
        else:
            arrays[name] = column.to_numpy(zero_copy_only=False)
    if "deleted" in arrays and "ids" in arrays:
        ids, gone = arrays["ids"], arrays["deleted"].astype(bool)
        arrays = {"ids": ids[~gone], "values": arrays["values"][~gone], "deleted": ids[gone]}
    return Export(arrays, about)


def _pyarrow(path: Path) -> tuple[Any, Any]:
    try:
        import pyarrow
        import pyarrow.parquet
    except ImportError:
        raise Damaged(f"{path}: Parquet needs pyarrow; install the `parquet` extra") from None
    return pyarrow, pyarrow.parquet


_FORMATS: dict[str, tuple[Callable[..., None], Callable[[Path], Export]]] = {
    ".safetensors": (_write_safetensors, _read_safetensors),
    ".npz": (_write_npz, _read_npz),
    ".parquet": (_write_parquet, _read_parquet),
}
