"""Finding a table's files, and reading their lines."""

import logging
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from xopen import xopen

from paramserver.protocol.arrays import MAX_MAGNITUDE

from ...storage import Damaged
from .layouts import Current, Layout, Older, Rule

logger = logging.getLogger("paramserver")

Chunk = dict[str, NDArray[Any]]

_PART = re.compile(r"part-[0-9]+-([0-9]+)(?:\.gz)?")
_BLOCK = re.compile(r"(.+)\.block([0-9]+)\.txt")
_CHUNK_NUMBERS = 1 << 19


def find_table(folder: Path, dim: int, rule: Rule) -> dict[Path, Layout]:
    """The files of the one sparse table in this folder or directly below it."""
    if not folder.is_dir():
        raise Damaged(f"{folder} is not a folder; give the table's folder or its parent")
    candidates = [folder] if _files(folder) else list(filter(_files, sorted(folder.iterdir())))
    if not candidates:
        raise Damaged(f"{folder} has no sparse table: no part-000-00000[.gz], no NAME.block0.txt")
    if len(candidates) > 1:
        raise Damaged(f"{folder} has several tables; give one of {', '.join(map(str, candidates))}")
    files = _files(candidates[0])
    gaps = set(range(max(files.values()))) - set(files.values())
    if gaps:
        raise Damaged(f"{candidates[0]} lacks the file of shard {min(gaps)}; copy every server's")
    current = Current(dim, rule)
    return {
        file: Older(file.with_suffix(".meta"), dim, rule) if file.suffix == ".txt" else current
        for file in files
    }


def _files(folder: Path) -> dict[Path, int]:
    """With each one's shard number."""
    paths = sorted(folder.iterdir()) if folder.is_dir() else []
    matches = {path: _PART.fullmatch(path.name) or _BLOCK.fullmatch(path.name) for path in paths}
    return {path: int(match.groups()[-1]) for path, match in matches.items() if match}


def read_rows(path: Path, layout: Layout) -> Iterator[Chunk]:
    """Chunks of `ids`, `values` and `state`."""
    lines: list[int] = []
    ids: list[int] = []
    numbers: list[float] = []
    rows = 0
    for number, line in _lines(path):
        try:
            if not line.endswith("\n"):
                logger.warning("%s, line %d has no line end: was the file cut short?", path, number)
            id_, fields = layout.split(line)
            rows += 1
            if fields is None:
                continue
            if not (id_.isdecimal() and int(id_) < 2**64):
                raise ValueError(f"{id_[:40]!r} is not an unsigned 64-bit id")
            numbers += map(float, fields)
        except ValueError as error:
            raise Damaged(f"{path}, line {number}: {error}") from None
        lines.append(number)
        ids.append(int(id_))
        if len(numbers) >= _CHUNK_NUMBERS:
            yield _chunk(path, layout, lines, ids, numbers)
            lines, ids, numbers = [], [], []
    if layout.rows_written not in (None, rows):
        raise Damaged(f"{path} has {rows} rows, but its .meta file counts {layout.rows_written}")
    yield _chunk(path, layout, lines, ids, numbers)


def check_confirmed(files: dict[Path, Layout]) -> None:
    """After reading: lines with one weight fit any --dim, so they alone prove nothing."""
    for path, layout in files.items():
        for number, _ in () if layout.confirmed else _lines(path):
            raise Damaged(
                f"{path}, line {number}: with this --rule, it and every other line has a single "
                "weight; check --dim and --rule, or give --dim 1"
            )


def _lines(path: Path) -> Iterator[tuple[int, str]]:
    try:
        with xopen(path, "rt", threads=0, encoding="utf-8-sig", errors="replace") as file:
            for number, line in enumerate(file, 1):
                if line.strip() and not line.startswith("#"):
                    yield number, line
    except (OSError, EOFError, zlib.error) as error:
        raise Damaged(f"{path} cannot be read: {error}") from None


def _chunk(
    path: Path, layout: Layout, lines: list[int], ids: list[int], flat: list[float]
) -> Chunk:
    numbers = np.array(flat).reshape(len(ids), layout.width)
    finite = (np.abs(numbers) <= MAX_MAGNITUDE).all(axis=1)
    if not finite.all():
        raise Damaged(
            f"{path}, line {lines[finite.argmin()]}: a number is not finite, or over 1e15"
        )
    values, state, possible = layout.convert(numbers)
    if not possible.all():
        raise Damaged(
            f"{path}, line {lines[possible.argmin()]}: this cannot be that rule's state (a sum "
            "of squares is negative, or a power is over 1); check --dim and --rule"
        )
    chunk: Chunk = {"ids": np.array(ids, np.uint64), "values": values.astype(np.float32)}
    return chunk | ({"state": state.astype(np.float32)} if state.shape[1] else {})
