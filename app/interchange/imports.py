"""Reads weights from a file of any format, and checks all of them."""

import re
import zipfile
from collections.abc import Callable
from itertools import compress
from pathlib import Path
from typing import Any

import numpy as np
from xopen import xopen

from ..storage import Damaged
from . import keys
from .exports import VERSION
from .formats import delimited, npy, parquet, safetensors, word_vectors
from .weights import Choice, Weights, check

Reader = Callable[[Path, Choice], Weights]

# Each with its suffix, and how its files start.
_READERS: dict[str, tuple[bytes, Reader]] = {
    ".npy": (rb"\x93NUMPY", npy.read_npy),
    ".npz": (rb"PK\x03\x04.{26}[^\0]*\.npy", npy.read_npz),
    ".parquet": (rb"PAR1\x15", parquet.read),
    ".safetensors": (rb".{4}\0{4}\{", safetensors.read),
}
_PICKLE = (
    "it is a pickle, and loading one can run code. If you trust the file, convert it. For PyTorch: "
    "safetensors.torch.save_file(torch.load(path, weights_only=True), 'model.safetensors'). For "
    "gensim: vectors.save_word2vec_format('vectors.txt'). For an array: np.save"
)
_REFUSED = {
    rb"\x80[\x02-\x05]|PK\x03\x04.{26}[^\0]*data\.pkl": _PICKLE,
    rb"\xba\x16\x4f\x2f": "it is a fastText model; import the .vec file that comes with it",
    rb"\x89HDF": "it is HDF5; read the matrix with h5py, and save it with np.save",
    rb"version https://git-lfs": "it is only a Git LFS pointer; fetch the file with `git lfs pull`",
}


def read(path: Path, choice: Choice, hash_keys: keys.HashKeys) -> Weights:
    """`hash_keys` gives the ids of a file that has only keys."""
    try:
        weights = _reader(path, choice)(path, choice)
        _check_about(weights.about)
        if choice.key_column:
            keys.check_chosen(choice.key_column, weights.keys or ())
        if weights.keys is not None:
            if weights.arrays["values"].shape[:1] != (len(weights.keys),):
                raise ValueError(f"it has {len(weights.keys):,} keys, and not as many rows")
            if "ids" not in weights.arrays:
                weights.arrays["ids"] = hash_keys(weights.keys)
        check(weights.arrays)
    except EOFError:
        raise Damaged(f"{path}: it is cut short") from None
    # Each library, and each kind of compression, has errors of its own for a damaged file.
    except Exception as error:
        reason = getattr(error, "strerror", None) or str(error) or type(error).__name__
        raise Damaged(f"{path}: {reason}") from None
    ids = weights.arrays.get("ids")
    if ids is not None and not weights.about and (repeats := len(ids) - len(np.unique(ids))):
        what = "ids" if weights.keys is None else "keys"
        note = f"Repeated {what} kept their last row; {repeats:,} earlier rows were replaced."
        return weights._replace(notes=[*weights.notes, note])
    return weights


def in_namespace(path: Path, weights: Weights, namespace: str, hash_keys: keys.HashKeys) -> Weights:
    """The same rows, with the ids that their keys have in a table that hashes with `hash_keys`."""
    saved = weights.about.get("config", {}).get("namespace", "")
    differs = f"its ids are of the namespace {saved!r}, and the table's is {namespace!r}"
    if weights.keys is None:
        if "config" not in weights.about or saved == namespace:
            return weights
        note = f"The file has no keys, and {differs}, so these rows are found only by id."
        return weights._replace(notes=[*weights.notes, note])
    known = np.array([key is not None for key in weights.keys], bool)
    ids = hash_keys(compress(weights.keys, known))
    has_deletions = len(weights.arrays.get("deleted", ())) > 0
    if saved != namespace and (has_deletions or not known.all()):
        raise Damaged(
            f"{path}: {differs}. Its deletions and its rows without keys cannot be hashed again; "
            f"import it into a table with the namespace {saved!r}"
        )
    if known.all():
        return weights._replace(arrays=weights.arrays | {"ids": ids})
    all_ids = weights.arrays["ids"].astype(np.uint64)
    all_ids[known] = ids
    return weights._replace(arrays=weights.arrays | {"ids": all_ids})


def _reader(path: Path, choice: Choice) -> Reader:
    if path.is_dir():
        return parquet.read
    if path.exists() and not path.is_file():
        raise ValueError("it is a pipe or a device; save it as a file first")
    with path.open("rb") as file:
        start = file.read(512)
    for pattern, reader in _READERS.values():
        if re.match(pattern, start, re.DOTALL):
            return reader
    for pattern, reason in _REFUSED.items():
        if re.match(pattern, start, re.DOTALL):
            raise ValueError(reason)
    if path.suffix.lower() in _READERS:
        return _READERS[path.suffix.lower()][1]
    if start.startswith(b"PK\x03\x04"):
        with zipfile.ZipFile(path) as archive:
            raise ValueError(f"unzip it, and import one of {archive.namelist()[:20]}")
    with xopen(path, "rb", threads=0) as unpacked:
        start = unpacked.read(512)
    if start[257:262] == b"ustar" or any(re.match(p, start, re.S) for p, _ in _READERS.values()):
        raise ValueError("unpack it first; only word vectors are read while compressed")
    return delimited.read if choice.key_column else word_vectors.read


def _check_about(about: Any) -> None:
    if not isinstance(about, dict) or not all(
        isinstance(about.get(name, {}), dict) for name in ("config", "references")
    ):
        raise ValueError("its `paramserver` metadata is damaged")
    if about.get("format", VERSION) > VERSION:
        raise ValueError(f"it has format {about['format']}; upgrade paramserver")
