"""Parquet: one file, or a folder of parts. The weights are a column of lists, or many columns."""

import re
from itertools import compress, islice
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import orjson
from numpy.typing import NDArray

from .. import keys
from ..weights import ABOUT, CHUNK_VALUES, Arrays, Choice, Weights, asking, column_span

_ID_NAME = re.compile(r"(?i:(.*[_ ])?ids?)|.*[a-z]I[dD]s?")
_MOST_KEYS_A_GROUP = 1 << 17


def pyarrow() -> Any:
    try:
        import pyarrow
        import pyarrow.parquet
    except ImportError:
        raise ValueError("Parquet needs pyarrow; install the `parquet` extra") from None
    return pyarrow


def write(file: BinaryIO, arrays: Arrays, about: dict[str, Any]) -> None:
    """A row for each id. In a file of changes, the deleted ones come first, with zeros."""
    arrow, values = pyarrow(), arrays["values"]
    texts = keys.stream(arrays["keys"]) if "keys" in arrays else None

    def table(ids: NDArray[Any] | None, rows: NDArray[Any], deleted: bool) -> Any:
        if ids is None:
            columns = {"values": rows}
        else:
            lists = arrow.FixedSizeListArray.from_arrays(rows.reshape(-1), rows.shape[1])
            columns = {"ids": ids, "values": lists}
        if texts is not None:
            own = [None] * len(rows) if deleted else list(islice(texts, len(rows)))
            columns["keys"] = arrow.array(own, arrow.string())
        columns |= {"deleted": np.full(len(rows), deleted)} if "deleted" in arrays else {}
        return arrow.table(columns, metadata={ABOUT: orjson.dumps(about)})

    ids, gone = arrays.get("ids"), arrays.get("deleted", np.empty(0, np.uint64))
    step = max(1, CHUNK_VALUES // values.shape[1]) if values.ndim == 2 else CHUNK_VALUES
    step = step if texts is None else min(step, _MOST_KEYS_A_GROUP)
    schema = table(None if ids is None else ids[:0], values[:0], False).schema
    with arrow.parquet.ParquetWriter(file, schema, use_dictionary=False) as writer:
        for start in range(0, len(gone), step):
            chunk = gone[start : start + step]
            writer.write(table(chunk, np.zeros((len(chunk), values.shape[1]), np.float32), True))
        for start in range(0, len(values), step):
            span = slice(start, start + step)
            writer.write(table(None if ids is None else ids[span], values[span], False))


def read(path: Path, choice: Choice) -> Weights:
    choice.allow_only("value_column", "id_column", "key_column", "row_numbers")
    try:
        return _read(path, choice)
    except pyarrow().ArrowException as error:
        raise ValueError(f"it cannot be read as Parquet: {error}") from None


def _read(path: Path, choice: Choice) -> Weights:
    dataset = pyarrow().parquet.ParquetDataset(path)
    _check_parts(dataset.fragments)
    schema = dataset.schema
    about = orjson.loads((schema.metadata or {}).get(ABOUT.encode(), b"{}"))
    types = dict(zip(schema.names, schema.types, strict=True))
    index = _pandas_index(schema) if path.is_file() else {}
    id_name, names = _choose(dict.fromkeys(index, pyarrow().int64()) | types, choice)

    has_usual_names = (id_name, names) == ("ids", ["values"])
    has_deleted = has_usual_names and "deleted" in types
    has_keys = has_usual_names and about and "keys" in types
    key_name = choice.key_column or ("keys" if has_keys else None)
    wanted = {id_name, key_name, *names, "deleted" if has_deleted else None}
    table = dataset.read([name for name in types if name in wanted])
    columns = [_numbers(name, table[name]) for name in names]
    is_flat = names == ["values"] and columns[0].ndim == 1
    if is_flat and not (id_name or key_name or choice.row_numbers):
        return Weights({"values": columns[0]}, about)
    values = columns[0] if len(columns) == 1 and columns[0].ndim == 2 else np.column_stack(columns)
    span = column_span(names)
    texts = None
    if key_name:
        cells = index[key_name].tolist() if key_name in index else table[key_name].to_pylist()
        texts = keys.from_list(key_name, cells)
    if choice.key_column:
        note = f"The keys are column {key_name!r}; the weights, {span}."
        return Weights({"values": values}, about, [note], texts)
    if id_name is None:
        ids = np.arange(len(values))
    else:
        ids = index[id_name] if id_name in index else _filled(id_name, table[id_name]).to_numpy()
    arrays = {"ids": ids, "values": values}
    if has_deleted:
        gone = _filled("deleted", table["deleted"]).to_numpy().astype(bool)
        arrays = {"ids": ids[~gone], "values": values[~gone], "deleted": ids[gone]}
        texts = texts and list(compress(texts, ~gone))

    source = f"column {id_name!r}" if id_name else "the row numbers, from 0"
    notes = [] if about else [f"The ids are {source}; the weights, {span}."]
    return Weights(arrays, about, notes, texts)


def _check_parts(parts: list[Any]) -> None:
    """pyarrow would take the first part's columns for those of all."""
    if not parts:
        raise ValueError("the folder has no Parquet files")
    for part in parts[1:]:
        if part.physical_schema != parts[0].physical_schema:
            raise ValueError(f"{part.path} has other columns than {parts[0].path}")
        if ABOUT.encode() in (part.physical_schema.metadata or {}):
            raise ValueError("it holds several exports; import each of them, the oldest first")


def _pandas_index(schema: Any) -> Arrays:
    """pandas saves evenly spaced ids in its index as a range, and not as a column."""
    return {
        str(index["name"] or "index"): np.arange(index["start"], index["stop"], index["step"])
        for index in (schema.pandas_metadata or {}).get("index_columns", [])
        if isinstance(index, dict)
        and (index["name"] or (index["start"], index["step"]) != (0, 1))
        and (index["name"] or "index") not in schema.names
    }


def _choose(types: dict[str, Any], choice: Choice) -> tuple[str | None, list[str]]:
    """The column of the ids, or None for row numbers or keys, and the columns of the weights."""
    contents = {name: str(type_) for name, type_ in types.items()}
    naming = choice.id_column or choice.key_column
    if naming and naming not in types:
        raise asking(f"it has no column {naming!r}", contents)
    nested = [name for name, type_ in types.items() if _storage(type_).num_fields]
    names = choice.value_columns(contents, nested)
    others = [name for name in types if name not in names]
    if naming or choice.row_numbers:
        return choice.id_column, names
    if not others and not (len(names) > 1 and any(map(_ID_NAME.fullmatch, names))):
        return None, names
    likely = ["ids"] if "ids" in others else list(filter(_ID_NAME.fullmatch, others))
    if len(likely) != 1:
        raise asking(
            "choose the ids with --id-column NAME, --key-column NAME or --row-numbers", contents
        )
    return likely[0], names


def _storage(type_: Any) -> Any:
    return getattr(type_, "storage_type", type_)


def _filled(name: str, column: Any) -> Any:
    if column.null_count:
        row = column.is_null().index(True)
        raise ValueError(f"column {name!r} is empty in row {row}, counting from 0")
    return column


def _numbers(name: str, column: Any) -> NDArray[Any]:
    """A matrix for a column of lists, and otherwise a flat array."""
    arrow = pyarrow()
    column = _filled(name, column.cast(_storage(column.type)))
    if arrow.types.is_struct(column.type):
        parts = {
            field.name: part for field, part in zip(column.type, column.flatten(), strict=True)
        }
        if {"type", "values"} <= parts.keys():  # a vector of Spark ML
            if (parts["type"].to_numpy() != 1).any():
                raise ValueError(f"column {name!r} has sparse vectors; use Spark's vector_to_array")
            column = _filled(name, parts["values"])
    item = getattr(column.type, "value_type", column.type)
    if not (arrow.types.is_floating(item) or arrow.types.is_integer(item)):
        raise ValueError(f"column {name!r} has {column.type}, not numbers or lists of numbers")
    if not column.type.num_fields:
        flat: NDArray[Any] = column.to_numpy()
        return flat
    if len(column) == 0:
        return np.empty((0, getattr(column.type, "list_size", 0)), np.float32)
    lengths = np.concatenate([chunk.value_lengths().to_numpy() for chunk in column.chunks])
    if row := (lengths != lengths[0]).argmax():
        raise ValueError(
            f"column {name!r} has {lengths[row]} numbers in row {row}, but {lengths[0]} in row 0"
        )
    chunks = [chunk.flatten().to_numpy(zero_copy_only=False) for chunk in column.chunks]
    return np.concatenate(chunks).reshape(len(lengths), lengths[0])
