"""Word vectors: the text of GloVe, word2vec and fastText, and word2vec's binary format."""

import io
import re
from collections.abc import Collection, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray
from xopen import xopen

from paramserver.protocol.arrays import first_unfit
from paramserver.protocol.text_keys import MAX_KEY_BYTES

from .. import keys
from ..spill import spill_file
from ..weights import Arrays, Choice, Weights, unfit

Vector = tuple[str, bytes, NDArray[Any]]  # its place in the file, its word and its numbers

_HEADER = re.compile(rb"\s*(\d{1,12})[ \t]+([1-9]\d{0,6})\s*")
_WORD = re.compile("[^\0- \ufeff][^\0- ]*")
_LINES_A_WRITE = 1024
_EXPECTED = (
    "expected a word and then its numbers, separated by spaces, "
    "or a .npy, .npz, .safetensors or .parquet file, or CSV with --key-column"
)


def write(file: BinaryIO, arrays: Arrays, about: dict[str, Any]) -> None:
    """word2vec's text, with each row's key as its word. It has no place for `about`."""
    remedy = "export to .parquet, .safetensors or .npz"
    if "keys" not in arrays or "deleted" in arrays:
        raise ValueError(f"word vectors need a table with keep_keys, and no --since; {remedy}")
    ids, values = arrays["ids"], arrays["values"]
    file.write(b"%d %d\n" % values.shape)
    numbers = b" %.9g" * values.shape[1] + b"\n"  # Nine digits give the same float32 back.
    rows = zip(ids, keys.stream(arrays["keys"]), values, strict=True)
    while some := list(islice(rows, _LINES_A_WRITE)):
        lines = []
        for id_, key, row in some:
            if key is None:
                raise ValueError(f"id {id_} has no key to be its word; {remedy}")
            if not _WORD.fullmatch(key):
                raise ValueError(
                    f"the key {key[:60]!r} cannot be a word, since it is empty, or has a space or "
                    f"a control character; {remedy}"
                )
            lines.append(key.encode() + numbers % tuple(row.tolist()))
        file.write(b"".join(lines))


def read(path: Path, choice: Choice) -> Weights:
    choice.allow_only()
    is_binary = ".bin" in map(str.lower, path.suffixes[-2:]) and path.suffix.lower() != ".txt"
    words: dict[bytes, None] = {}
    repeats = []
    doubts: list[str] = []
    with spill_file() as gathered:
        for place, word, numbers in _binary(path) if is_binary else _text(path, doubts):
            if (position := first_unfit(numbers)) is not None:
                raise unfit(f"{_shown(word)} ({place})", numbers[position])
            if word in words:
                repeats.append(f"{_shown(word)} ({place})")
            else:
                words[word] = None
                gathered.append(values=numbers.astype(np.float32)[None])
        if not words:
            raise ValueError(f"it has no vectors; {_EXPECTED}")
        values = gathered.arrays()["values"]
    _check_words(words)

    notes = [f"Each word is its row's key. The first word is {_shown(next(iter(words)))}."]
    if repeats:
        notes.append(
            f"Repeated words kept their first vector: {len(repeats):,}, such as {repeats[0]}."
        )
    # word2vec cuts long words at a byte, which may be inside a character.
    if cut := [word for word in words if word.decode(errors="ignore").encode() != word]:
        notes.append(
            f"Words that are not UTF-8 were hashed as bytes: {len(cut):,}, such as {cut[0]!r}."
        )
    if long := [word for word in words if len(word) > MAX_KEY_BYTES]:
        notes.append(
            f"Words of over {MAX_KEY_BYTES:,} bytes have only their ids: {len(long):,}, "
            f"such as {_shown(long[0])}."
        )
    return Weights({"values": values}, {}, notes + doubts, list(map(keys.decoded, words)))


def _check_words(words: Collection[bytes]) -> None:
    """Refuse a file that has the form of word vectors, but whose first column is not the words."""
    if all(map(_is_number, words)) and not all(word.lstrip(b"-").isdigit() for word in words):
        raise ValueError(
            "its lines start with numbers, not words. If it is a plain matrix, convert it: "
            "np.save('vectors.npy', np.loadtxt(path))"
        )
    if all(re.fullmatch(rb'".+"', word) for word in words):
        raise ValueError("every word is in quotes; save the file without them")


def _text(path: Path, doubts: list[str]) -> Iterator[Vector]:
    lines = _lines(path, doubts)
    for number, first in islice(lines, 1):
        if header := _HEADER.fullmatch(first):
            count, dim = map(int, header.groups())
        else:
            count, dim, lines = None, _width(first), chain([(number, first)], lines)
            if dim == 0:
                raise ValueError(f"line {number} is {_shown(first)}; {_EXPECTED}")
        found = 0
        for own, line in lines:
            found += 1
            yield f"line {own}", *_split(line, dim, own, number)
        if count not in (None, found):
            raise ValueError(
                f"line {number} says that it has {count:,} words, but it has {found:,}. If it was "
                "shortened or edited on purpose, remove that line"
            )


def _lines(path: Path, doubts: list[str]) -> Iterator[tuple[int, bytes]]:
    """As bytes, which split only at ASCII white space: a no-break space may be part of a word."""
    with xopen(path, "rt", threads=0, encoding="utf-8-sig", errors="surrogateescape") as file:
        for number, line in enumerate(file, 1):
            if re.search("[\0\udc80-\udcff]", line):
                raise ValueError(
                    f"line {number} is not UTF-8 text. Save it as UTF-8; or if it is in "
                    "word2vec's binary format, end its name in .bin"
                )
            # Files that were joined end to end have a byte order mark inside.
            if text := re.sub("^\ufeff(?![ \t])", "", line).encode().strip(b" \t\n\x1a"):
                yield number, text
                # Not an error, since many editors and scripts leave the last line so.
                if line[-1].isalnum() or line[-1] == ".":
                    doubts.append(
                        f"Line {number} has no line break after {_shown(text.split()[-1])}. "
                        "Check that the file was not cut short there."
                    )


def _width(line: bytes) -> int:
    """How many numbers end the line, after its word."""
    if b"\t" in line:
        return len(line.split(b"\t", 1)[1].split())
    cells = line.split()[:0:-1]
    return next((n for n, cell in enumerate(cells) if not _is_number(cell)), len(cells))


def _split(line: bytes, dim: int, number: int, first: int) -> tuple[bytes, NDArray[Any]]:
    word, *cells = line.rsplit(None, dim)
    # A word may have spaces in it, but one that ends in a number looks like a row that is too long.
    is_too_long = len(word.split()) > 1 and _is_number(word.split()[-1])
    if len(cells) < dim or (is_too_long and line.split(b"\t")[0] != word):
        raise ValueError(
            f"line {number} has {_width(line)} numbers after its word, but line {first} "
            f"calls for {dim}: {_shown(line)}"
        )
    try:
        numbers = np.array(cells, np.float64)
    except ValueError:
        bad = next((cell for cell in cells if not _is_number(cell)), line)
        raise ValueError(
            f"line {number} has {_shown(bad)} in place of one of its {dim} numbers"
        ) from None
    # If the first line has a bad number, all that comes before that looks like its word.
    if number == first and any(b"." in cell and _is_number(cell) for cell in word.split()[1:]):
        raise ValueError(f"line {number} has {_shown(word.split()[-1])} among its numbers")
    return word, numbers


def _binary(path: Path) -> Iterator[Vector]:
    """A line with the count and the width; then each word, a space, and its float32s."""
    with xopen(path, "rb", threads=0) as raw, io.BufferedReader(raw) as file:  # type: ignore[type-var]
        header = _HEADER.fullmatch(file.readline(64))
        if header is None:
            raise ValueError("it does not start as word2vec's binary files do, with two numbers")
        count, dim = map(int, header.groups())
        for number in range(1, count + 1):
            word = b"".join(iter(lambda: file.read(1).strip(b" "), b"")).lstrip(b"\n")
            data = file.read(4 * dim)
            if len(data) < 4 * dim or b"\n" in word:
                raise ValueError(
                    f"it is cut short or damaged at word {number:,} of {count:,}; "
                    "or if it is text, end its name in .txt"
                )
            yield f"word {number}", word, np.frombuffer(data, "<f4")
        if file.read(64).strip():
            raise ValueError(
                f"it goes on after its {count:,} words; if it is text, end its name in .txt"
            )


def _is_number(cell: bytes) -> bool:
    try:
        float(cell)
    except ValueError:
        return False
    return True


def _shown(text: bytes) -> str:
    return repr(text.decode(errors="replace")[:60])
