"""Reads a ratings file: user, item, rating and perhaps time."""

import csv
import lzma
import math
import re
import statistics
import unicodedata
import zlib
from collections.abc import Iterable, Iterator
from datetime import UTC, datetime
from itertools import chain, islice
from pathlib import Path

import numpy as np
from xopen import xopen

import paramserver as ps

from ..failure import Failure
from .ratings import Ratings

_EXPECTED = (
    "expected user, item, rating and optionally time, separated by spaces, tab, comma, ';' or "
    "'::', with or without a header"
)
_SEPARATORS = ["::", "\t", ";", ","]
_EXCEL_SEPARATOR = re.compile(r'"?sep=(.)', re.IGNORECASE)
_HEAD_LINES = 50
_MOST_TITLES = 10
_FEWEST = 5
_LARGEST_RATING = 1e9
# What headers call the columns, in lower case and with only the letters.
_HEADINGS = [
    re.compile(r"(user|customer|member|reviewer|u)(id)?"),
    re.compile(r"(item|movie|film|product|book|anime|imdb|i)(id)?|asin|isbn"),
    re.compile(r"(book)?(rating|score|stars|overall)s?"),
    re.compile(r"(unix|rating)?(time|timestamp|date|datetime)|ts"),
]


class _BadLine(Exception):
    pass


def read_ratings(path: Path) -> Ratings:
    try:
        # Ids are only labels, so bytes that are not UTF-8 may stay as escapes.
        with xopen(path, "rt", threads=0, encoding="utf-8-sig", errors="backslashreplace") as file:
            rows = list(_Parser(path).rows(file))
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        raise Failure(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from None
    if len(rows) < _FEWEST:
        raise Failure(f"{path} has {len(rows)} ratings, and at least {_FEWEST} are needed")
    users, items, values, *times = zip(*rows, strict=True)
    return Ratings(ps.hash_ids(users), ps.hash_ids(items), np.array(values), *map(np.array, times))


class _Parser:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._line = 0

    def rows(self, file: Iterable[str]) -> Iterator[tuple[str | float, ...]]:
        try:
            lines = self._lines(file)
            head = list(islice(lines, _HEAD_LINES))
            if head and (declared := _EXCEL_SEPARATOR.match(head[0][1])):
                separator, head = declared[1], head[1:]
            else:
                separator = _commonest_separator(line for _, line in head)
            top = [cells for _, cells in self._records(head, separator)]
            titles = _count_titles(top, separator)
            records = islice(self._records(chain(head, lines), separator), titles, None)
            if (start := next(records, None)) is None:
                return
            self._line, first = start
            is_header = not any(map(_is_number, first))
            columns = _columns(first, is_header)
            for self._line, cells in records if is_header else chain([start], records):
                if not (is_header and cells == first):  # as files joined end to end have
                    yield _row(cells, columns, len(first))
        except (_BadLine, csv.Error) as error:
            raise Failure(f"{self._path}, line {self._line}: {error}") from None

    def _lines(self, file: Iterable[str]) -> Iterator[tuple[int, str]]:
        for self._line, line in enumerate(file, 1):
            if "\0" in line:
                raise _BadLine("this is UTF-16 or a binary file; save it as UTF-8 text")
            is_comment = line.startswith(("#", "%")) and _separator(line) == " "
            if line.strip(" \t\n,;:\x1a") and not is_comment:
                # So that a no-break space or a full-width digit does not make another id.
                yield self._line, unicodedata.normalize("NFKC", line.lstrip("\ufeff"))

    def _records(
        self, lines: Iterable[tuple[int, str]], separator: str
    ) -> Iterator[tuple[int, list[str]]]:
        def text() -> Iterator[str]:
            for self._line, line in lines:
                spaced = re.sub(r"[ \t]+", " ", line.lstrip()) if separator == " " else line
                # The reader takes separators of one character only.
                yield spaced.replace(separator, "\x1f")

        for cells in csv.reader(text(), delimiter="\x1f", skipinitialspace=True):
            cells = [cell.replace("\x1f", separator).strip() for cell in cells]
            while cells and not cells[-1]:
                cells.pop()
            if cells:
                yield self._line, cells


def _separator(line: str) -> str:
    unquoted = re.sub(r'"[^"]*"', "", line)
    return next((mark for mark in _SEPARATORS if unquoted.count(mark) >= 2), " ")


def _commonest_separator(lines: Iterable[str]) -> str:
    """By many lines, since the first may be a title."""
    return statistics.mode(list(map(_separator, lines)) or " ")


def _count_titles(records: list[list[str]], separator: str) -> int:
    """How many records stand above the header or, without one, above the first rating."""
    for count, cells in enumerate(records[:_MOST_TITLES]):
        if None not in _named(cells)[:3]:
            return count
        if len(cells) >= 3 and _is_number(cells[0]) and _is_number(cells[2]):
            break  # a rating, so any header below it starts a second file
    for count, cells in enumerate(records[:-1][:_MOST_TITLES]):
        if separator == " ":
            is_title = _is_sentence(cells, records[-1])
        else:
            is_title = len(cells) == 1 and _separator(cells[0]) == " "
        if not is_title:
            return count
    return 0


def _is_sentence(cells: list[str], rating: list[str]) -> bool:
    """Between spaces a title has many fields too, so it is compared with a rating."""
    if _is_number(cells[0]):
        return False
    if not any(map(_is_number, cells[1:])):
        is_header = len(cells) == len(rating) and _named(cells) != [None] * 4
        return not is_header
    return _is_number(rating[0]) and not all(map(_is_number, cells[1:]))


def _named(cells: list[str]) -> list[int | None]:
    """Which cells are the headings of user, item, rating and time."""
    names = [re.sub("[^a-z]", "", cell.lower()) * (not re.search(r"\d", cell)) for cell in cells]
    return [
        next((n for n, name in enumerate(names) if heading.fullmatch(name)), None)
        for heading in _HEADINGS
    ]


def _columns(first: list[str], is_header: bool) -> list[int]:
    """Where user, item, rating and time are: by their headings if known, else in that order."""
    named = _named(first if is_header else [])
    if None not in named[:3] and (
        named[3] is not None or len(first) != 4 or named[:3] != [0, 1, 2]
    ):
        return [n for n in named if n is not None]
    if len(first) not in (3, 4) or any(n not in (None, place) for place, n in enumerate(named)):
        raise _BadLine(f"cannot tell the columns from {first[:8]}; {_EXPECTED}")
    return list(range(len(first)))


def _row(cells: list[str], columns: list[int], width: int) -> tuple[str | float, ...]:
    if len(cells) > width:
        raise _BadLine(f"it has {len(cells)} fields, but the first line has {width}")
    fields = [cells[n] if n < len(cells) else "" for n in columns]
    if "" in fields:
        raise _BadLine(f"the {['user', 'item', 'rating', 'time'][fields.index('')]} is missing")
    # pandas writes 7 as 7.0 in a column that had blanks.
    user, item = (re.sub(r"^(\d+)\.0$", r"\1", field) for field in fields[:2])
    return user, item, _rating(fields[2]), *map(_time, fields[3:])


def _rating(text: str) -> float:
    # A comma is a decimal mark, unless it could be one between thousands.
    number = re.sub(r",(\d{1,2}|\d{4,})$", r".\1", text) if "," in text else text
    if not _is_number(number) or abs(float(number)) > _LARGEST_RATING:
        raise _BadLine(f"the rating {text[:40]!r} is not a plain number such as 4 or 3.5")
    return float(number)


def _time(text: str) -> float:
    if _is_number(text):
        return float(text)
    try:
        moment = datetime.fromisoformat(text)
    except ValueError:
        raise _BadLine(
            f"the time {text[:40]!r} is neither a number nor a date such as 2024-01-31 or "
            "2024-01-31 18:30:00; write it so, or remove the column"
        ) from None
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()


def _is_number(text: str) -> bool:
    try:
        return math.isfinite(float(text))
    except ValueError:
        return False
