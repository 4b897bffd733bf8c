"""CSV and its kin: a header, and then a line for each text key."""

import csv
import io
from collections import Counter
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from xopen import xopen

from paramserver.protocol.arrays import first_unfit

from ..keys import Key
from ..spill import spill_file
from ..weights import Choice, Weights, asking, column_span, unfit

Row = tuple[int, list[str]]  # its last line's number, and its cells


def read(path: Path, choice: Choice) -> Weights:
    choice.allow_only("key_column", "value_column")
    key_name, doubts = str(choice.key_column), list[str]()
    rows = _rows(_lines(path, doubts), key_name)
    header = [name.strip() for name in next(rows)[1]]
    if (first := next(rows, None)) is None:
        raise ValueError("it has a header, and no rows")
    cells = dict(zip(header, first[1], strict=False))
    of_lists = [name for name, cell in cells.items() if name != key_name and _is_list(cell)]
    names = choice.value_columns({name: f"{cell!r:.40}" for name, cell in cells.items()}, of_lists)
    counts = Counter(header)
    for name in [key_name, *names]:
        if counts[name] > 1 or not name:
            raise ValueError(f"{name!r} does not name one column; give each a name of its own")
    key_place, places = header.index(key_name), list(map(header.index, names))

    keys: list[Key] = []
    with spill_file() as gathered:
        dim = len(_numbers(first, places, len(header)))
        for line, row in chain([first], rows):
            if len(numbers := _numbers((line, row), places, len(header))) != dim:
                raise ValueError(f"line {line} has {len(numbers)} weights, and the first row {dim}")
            if not row[key_place]:
                raise ValueError(f"line {line} has no key")
            keys.append(row[key_place])
            gathered.append(values=numbers[None])
        values = gathered.arrays()["values"]
    notes = [f"The keys are column {key_name!r}; the weights, {column_span(names)}."]
    if padded := [key for key in keys if key and key != key.strip()]:
        notes.append(f"Keys kept the spaces around them: {len(padded):,}, such as {padded[0]!r}.")
    return Weights({"values": values}, {}, notes + doubts, keys)


def _lines(path: Path, doubts: list[str]) -> Iterator[str]:
    """With their own line breaks, which may be inside a key."""
    line = "\n"
    with io.TextIOWrapper(xopen(path, "rb", threads=0), "utf-8-sig", newline="") as file:
        try:
            for line in file:
                yield line
        except UnicodeDecodeError:
            raise ValueError("it is not UTF-8 text; save it as UTF-8") from None
    if line[-1].isalnum() or line[-1] == ".":
        doubts.append("The last line has no line break. Check that the file was not cut short.")


def _rows(lines: Iterator[str], key_name: str) -> Iterator[Row]:
    """The header and the rows that are not blank. The delimiter is the one that gives the key."""
    start, first = next(((n, text) for n, text in enumerate(lines) if text.strip()), (0, ""))
    line = 0
    try:
        headers = {mark: _names(first, mark) for mark in ",;\t|"}
        delimiter = max(headers, key=lambda mark: (key_name in headers[mark], len(headers[mark])))
        if key_name not in (names := headers[delimiter]):
            contents = {repr(name): "" for name in names[:20]}
            raise asking(f"its first line, the header, has no column {key_name!r}", contents)
        is_spaced = f"{delimiter} " in first
        reader = csv.reader(
            chain([first], lines), delimiter=delimiter, skipinitialspace=is_spaced, strict=True
        )
        for cells in reader:
            line = reader.line_num
            if any(map(str.strip, cells)):
                yield start + line, cells
    except csv.Error as error:
        raise ValueError(f"it is not valid CSV after line {start + line}: {error}") from None


def _names(header: str, delimiter: str) -> list[str]:
    cells = next(csv.reader([header], delimiter=delimiter, skipinitialspace=True))
    return [cell.strip() for cell in cells]


def _numbers(row: Row, places: list[int], width: int) -> NDArray[Any]:
    line, cells = row
    if len(cells) < width or any(map(str.strip, cells[width:])):
        raise ValueError(f"line {line} has {len(cells)} cells, and the header has {width}")
    texts: list[str] = []
    for cell in map(cells.__getitem__, places):
        if _is_list(cell):  # as Python prints one, or with no commas, as numpy does
            texts += cell.strip()[1:-1].split("," if "," in cell else None)
        else:
            texts.append(cell)
    try:
        numbers = np.array(texts, np.float64)
    except ValueError as error:
        raise ValueError(f"line {line}: {error!s:.100}; write each weight as in -0.25") from None
    if (position := first_unfit(numbers)) is not None:
        raise unfit(f"line {line}", numbers[position])
    return numbers.astype(np.float32)


def _is_list(cell: str) -> bool:
    return cell.lstrip().startswith("[") and cell.rstrip().endswith("]")
