"""Criteo's click logs and MovieTweetings, as the same kind of examples."""

from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

import paramserver as ps

from .criteo import read_rows
from .lines import BadData as BadData
from .lines import numbered_lines
from .model import NO_ID, Examples


def read(path: Path, limit: int | None = None) -> tuple[Examples, Examples]:
    """The earlier four fifths for training, and the rest for testing."""
    examples = _movietweetings(path, limit) if path.is_dir() else _criteo(path, limit)
    cut = len(examples.labels) * 4 // 5
    return examples.take(slice(cut)), examples.take(slice(cut, None))


def _criteo(path: Path, limit: int | None) -> Examples:
    rows = list(islice(read_rows(path), limit))
    if not rows:
        raise BadData(f"{path} has no rows")
    labels, numbers, hashes = zip(*rows, strict=True)
    fields = [_ids(column, f"C{n}") for n, column in enumerate(zip(*hashes, strict=True))]
    counts = torch.tensor(numbers, dtype=torch.float32).clamp(min=0).log1p()
    no_bags = torch.empty(len(labels), 0, dtype=torch.int64)
    return Examples(torch.stack(fields, 1), no_bags, counts, torch.tensor(labels))


def _movietweetings(folder: Path, limit: int | None) -> Examples:
    """The label is a rating of 8 or more, and a film's genres are a bag."""
    genres = {
        film: names.split("|") for _, (film, _, names) in _rows(_find(folder, "movies"), "::", 3)
    }
    ratings = [
        (_integer(time, place), user, film, _integer(rating, place) >= 8)
        for place, (user, film, rating, time) in islice(
            _rows(_find(folder, "ratings"), "::", 4), limit
        )
    ]
    _, users, films, labels = zip(*sorted(ratings), strict=True)
    longest = max(map(len, genres.values()))
    names = np.array([[*genres.get(film, []), *[""] * longest][:longest] for film in films])
    bags = _ids(names, "genre").masked_fill(torch.from_numpy(names == ""), NO_ID)
    ids = torch.stack([_ids(users, "user"), _ids(films, "film")], 1)
    return Examples(ids, bags, torch.empty(len(ids), 0), torch.tensor(labels, dtype=torch.float32))


def _rows(path: Path, separator: str, width: int) -> Iterator[tuple[str, list[str]]]:
    count = 0
    for place, line in numbered_lines(path):
        cells = [cell.strip() for cell in line.split(separator)]
        if len(cells) != width:
            found = f"{len(cells)} fields, not {width} separated by {separator!r}"
            raise BadData(f"{place}: it has {found}")
        count += 1
        yield place, cells
    if count == 0:
        raise BadData(f"{path} is empty")


def _find(folder: Path, stem: str) -> Path:
    return min(folder.glob(f"{stem}.dat*"), default=folder / f"{stem}.dat")


def _integer(cell: str, place: str) -> int:
    try:
        return int(cell.removesuffix(".0"))  # as pandas writes a column that has blanks
    except ValueError:
        raise BadData(f"{place}: {cell!r} is not an integer") from None


def _ids(keys: Any, field: str) -> Tensor:
    return torch.from_numpy(ps.hash_ids(keys, field).view(np.int64))
