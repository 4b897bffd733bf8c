"""What a file of any format is read into, and the checks that it must pass."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from paramserver.protocol.arrays import MAX_MAGNITUDE, first_unfit
from paramserver.protocol.precision import widened
from paramserver.protocol.wire import DTYPES

from .keys import Key

Arrays = dict[str, NDArray[Any]]

ABOUT = "paramserver"  # The name under which an export keeps its `about`.
CHUNK_VALUES = 1 << 22


class Weights(NamedTuple):
    """`values`; for a sparse table `ids` too, and for its changes `deleted`.

    In an export that is being written, `keys` is among the arrays, from a `KeyWriter`.
    """

    arrays: Arrays
    about: dict[str, Any]  # its format, config and cursor; empty if another program wrote the file
    notes: Sequence[str] = ()  # for the user: what the reader chose or left out
    keys: list[Key] | None = None  # one for each row, if the file has them


@dataclass(frozen=True)
class Choice:
    """Which part of a file to read. Each field is the option of that name."""

    tensor: str | None = None
    id_tensor: str | None = None
    value_column: Sequence[str] = ()
    id_column: str | None = None
    row_numbers: bool = False
    key_column: str | None = None

    def allow_only(self, *names: str) -> None:
        for field in fields(self):
            if getattr(self, field.name) and field.name not in names:
                fitting = f"takes {', '.join(map(_option, names))}" if names else "needs no choice"
                raise ValueError(f"{_option(field.name)} is not for this format, which {fitting}")
        sources = ("row_numbers", "key_column", "id_tensor", "id_column")
        if len(given := [_option(name) for name in sources if getattr(self, name)]) > 1:
            raise ValueError(f"{given[0]} and {given[1]} both choose the ids; give one")

    def value_columns(self, contents: dict[str, str], of_lists: list[str]) -> list[str]:
        """The columns of the weights, among `contents`, which describes each by name."""
        naming, names = self.id_column or self.key_column, []
        for pattern in self.value_column:
            matches = [name for name in contents if name != naming and fnmatchcase(name, pattern)]
            if not matches and pattern not in contents:
                raise asking(f"it has no column {pattern!r}", contents)
            names += [pattern] if pattern in contents else matches
        if names:
            return names
        if "values" in contents:
            return ["values"]
        if len(of_lists) != 1:
            question = "choose the weights with --value-column NAME, or a pattern such as 'dim_*'"
            raise asking(
                question + ("" if naming else ", and the ids with --id-column NAME"), contents
            )
        return of_lists


def column_span(names: Sequence[str]) -> str:
    return f"column {names[0]!r}" if len(names) == 1 else f"columns {names[0]!r} to {names[-1]!r}"


def _option(field: str) -> str:
    return f"--{field.replace('_', '-')}"


def asking(question: str, contents: dict[str, str]) -> ValueError:
    """An error that lists what the file holds, by name."""
    width = max(map(len, contents), default=0)
    lines = [f"\n  {name:{width}}  {description}" for name, description in contents.items()]
    return ValueError(f"{question}. It holds:{''.join(lines) or ' nothing'}")


def as_numbers(values: NDArray[Any]) -> NDArray[Any]:
    """numpy has no bfloat16. It is widened a chunk at a time, so that a file can stay mapped."""
    return widened(values) if values.dtype == DTYPES["BF16"] else values


def check(arrays: Arrays) -> None:
    values, ids = arrays["values"], arrays.get("ids")
    if values.dtype.kind not in "fiu" and values.dtype != DTYPES["BF16"]:
        raise ValueError(f"the weights must be numbers, not {values.dtype}")
    for name in arrays.keys() & {"ids", "deleted"}:
        _check_ids(name, arrays[name])
    if values.ndim not in (1, 2) or values.shape[-1] == 0:
        raise ValueError(
            f"the weights have the shape {values.shape}; a sparse table takes a matrix, "
            "and a dense table a flat array"
        )
    if ids is not None and (values.ndim != 2 or len(values) != len(ids)):
        raise ValueError(
            f"the weights have the shape {values.shape}, not a row for each of {len(ids)} ids"
        )
    step = max(1, CHUNK_VALUES // max(1, values[:1].size))
    for start in range(0, len(values), step):
        with np.errstate(all="ignore"):
            chunk = as_numbers(values[start : start + step]).astype(np.float64)
            position = first_unfit(chunk)
        if position is not None:
            row = start + position[0]
            place = f"position {row}" if ids is None else f"id {ids[row]}"
            raise unfit(place, chunk[position])


def unfit(place: str, value: float) -> ValueError:
    return ValueError(
        f"a value of {place} is {value:g}, not a finite number within ±{MAX_MAGNITUDE:g}"
    )


def _check_ids(name: str, ids: NDArray[Any]) -> None:
    if ids.size and isinstance(first := ids.flat[0], str | bytes):
        raise ValueError(
            f"the ids are text, such as {str(first)[:40]!r}; save them as integers, "
            "or name them with --key-column"
        )
    if ids.ndim != 1 or (ids.dtype.kind not in "iu" and ids.size):
        raise ValueError(
            f"`{name}` must be a flat list of integers, not {ids.dtype} in the shape {ids.shape}"
        )
