"""The lines of a data file, gzipped or not."""

import lzma
import zlib
from collections.abc import Iterator
from pathlib import Path

from xopen import xopen


class BadData(Exception):
    pass


def numbered_lines(path: Path) -> Iterator[tuple[str, str]]:
    """Each line that is not blank, after its place for a message."""
    try:
        with xopen(path, "rt", threads=0, encoding="utf-8-sig", errors="backslashreplace") as file:
            for number, line in enumerate(file, 1):
                if "\0" in line:
                    raise BadData(f"{path} is UTF-16 or binary; unpack it, or save it as UTF-8")
                if line.strip(" \t\n,;\x1a"):
                    yield f"{path}, line {number}", line.lstrip("\ufeff")
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        raise BadData(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from None
