"""Criteo's rows: a label, 13 counts and 26 hashes. Any but the label may be blank."""

import csv
import math
import re
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path

from .lines import BadData, numbered_lines

_FIELDS = ["label", *(f"I{n}" for n in range(1, 14)), *(f"C{n}" for n in range(1, 27))]
_HEADINGS = [r"label|click|clicked|target|y", r"(i|int|dense|num)\D*\d+", r"(c|cat|sparse)\D*\d+"]
_BLANKS = {"", "nan", "na", "n/a", "null", "none", "\\n"}
_EXPECTED = "expected a label, 13 counts and 26 hashes, separated by tab, comma or ';'"


def read_rows(path: Path) -> Iterator[tuple[float, list[float], list[str]]]:
    lines = numbered_lines(path)
    head = list(islice(lines, 100))
    separator = max("\t,;", key="".join(line for _, line in head).count)

    def split(place: str, line: str) -> list[str]:
        try:
            cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
        except csv.Error as error:
            raise BadData(f"{place}: {error}") from None
        return [cell.strip() for cell in cells]

    # A title, or Excel's `sep=` line, is a few words above the rows.
    while len(head) > 1 and _is_title(split(*head[0])):
        del head[0]
    if not head:
        raise BadData(f"{path} is empty")
    first = split(*head[0])
    if header := first if _is_header(first) else None:
        columns, width = _columns(head[0][0], first), len(first)
    else:
        has_id = _has_id([split(*entry) for entry in head])
        columns, width = list(range(has_id, 40 + has_id)), 40 + has_id

    is_trimmed = False
    for place, line in chain(head, lines):
        if (cells := split(place, line)) == header:
            continue
        if any(cells[width:]):
            raise BadData(f"{place}: it has {len(cells)} fields, not {width}; {_EXPECTED}")
        if len(cells) <= max(columns):
            if not is_trimmed and not line.endswith("\n"):
                raise BadData(f"{place}: it ends after {len(cells)} fields; is the file cut short?")
            is_trimmed, cells = True, cells + [""] * width
        label, *rest = ("" if cells[n].lower() in _BLANKS else cells[n] for n in columns)
        if _number(label) not in (0, 1):
            raise BadData(f"{place}: the label is {label[:40]!r}, not 0 or 1; {_EXPECTED}")
        counts = [_count(cell, f"{place}: I{n}") for n, cell in enumerate(rest[:13], 1)]
        yield float(label), counts, rest[13:]


def _is_title(cells: list[str]) -> bool:
    return sum(map(bool, cells)) < 5 and not cells[0][:1].isdigit()


def _is_header(cells: list[str]) -> bool:
    is_numbered = [cell for cell in cells if cell] == list(map(str, range(40)))  # by pandas
    return is_numbered or not any(re.fullmatch(r"-?[\d.]+", cell) for cell in cells)


def _columns(place: str, header: list[str]) -> list[int]:
    """Where the 40 fields are: by their headings if known, else in order after any Id column."""
    names = [name.lower().lstrip("# ") for name in header]
    groups = [[n for n, name in enumerate(names) if re.fullmatch(h, name)] for h in _HEADINGS]
    if list(map(len, groups)) == [1, 13, 26]:
        return [
            column
            for group in groups
            for column in sorted(group, key=lambda n: int("0" + re.sub(r"\D", "", names[n])))
        ]
    unknown = [n for n, name in enumerate(names) if name not in ("", "id", "index", "unnamed: 0")]
    if len(unknown) == 40 and groups[0] in ([], unknown[:1]):
        return unknown
    missing = [field for field in _FIELDS if field.lower() not in names]
    raise BadData(f"{place}: the header has no {', '.join(missing[:3]) or 'end'}; {_EXPECTED}")


def _has_id(rows: list[list[str]]) -> bool:
    """Whether rows without a header have a number of their own before the label."""
    firsts = {cells[0] for cells in rows}
    return len(firsts) == len(rows) > 2 and all(cells[1:2] in (["0"], ["1"]) for cells in rows)


def _count(cell: str, place: str) -> float:
    if re.fullmatch(r"-?[1-9]\d{0,2}\.\d{3}", cell):
        raise BadData(f"{place} is {cell!r}, which may mean thousands; write counts as integers")
    count = _number(cell or "0")
    if not abs(count) < 1e38:  # float32's range
        raise BadData(f"{place} is {cell[:40]!r}, which is not a count; {_EXPECTED}")
    return count


def _number(cell: str) -> float:
    try:
        return float(cell)
    except ValueError:
        return math.nan
