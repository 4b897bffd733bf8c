"""Text keys in two arrays, so that a million of them are not a million Python objects."""

from collections.abc import Sequence
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .arrays import Ids
from .hashing import hash_keys

MAX_KEY_BYTES = 1024
NULL = -1  # the length of a key that is not known
_GATHERED_AT_ONCE = 1 << 17  # bytes, each of which takes an 8-byte index meanwhile


class Keys:
    """A flat list of keys and nulls. The nth is `lengths[n]` bytes of UTF-8 in `data`."""

    def __init__(
        self,
        data: NDArray[np.uint8],
        lengths: NDArray[np.int32],
        starts: NDArray[np.int64] | None = None,
    ) -> None:
        """Without `starts`, the keys lie end to end and fill `data`."""
        self.data, self.lengths, self._starts = data, lengths, starts

    @classmethod
    def of(cls, keys: Sequence[Any]) -> "Keys":
        """From strings and Nones. Raises ValueError for anything else."""
        return cls.of_utf8(utf8(keys))

    @classmethod
    def of_utf8(cls, keys: Sequence[Any]) -> "Keys":
        """From bytes and Nones."""
        try:
            data, lengths = b"".join(keys), np.fromiter(map(len, keys), np.int32, len(keys))
        except TypeError:
            data = b"".join(filter(None, keys))
            lengths = np.array([NULL if key is None else len(key) for key in keys], np.int32)
        _check_lengths(lengths)
        return cls(np.frombuffer(data, np.uint8), lengths)

    @classmethod
    def nulls(cls, count: int) -> "Keys":
        return cls(np.empty(0, np.uint8), np.full(count, NULL, np.int32))

    @classmethod
    def concatenate(cls, parts: Sequence["Keys"]) -> "Keys":
        packed = [part.packed() for part in parts]
        data = np.concatenate([part.data for part in packed])
        return cls(data, np.concatenate([part.lengths for part in packed]))

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, which: slice | NDArray[Any]) -> "Keys":
        """Those of a slice, a mask or some positions. They share `data` until they are `packed`."""
        return Keys(self.data, np.ascontiguousarray(self.lengths[which]), self.starts[which].copy())

    def __repr__(self) -> str:
        return f"<{len(self)} keys>"

    def take(self, positions: NDArray[Any], axis: int = 0) -> "Keys":
        """As an array's, so that a message's arrays and keys can be divided alike."""
        return self[positions]

    @cached_property
    def sizes(self) -> NDArray[np.int64]:
        """The bytes of each, which are 0 for a null."""
        return np.maximum(self.lengths, 0, dtype=np.int64)

    @cached_property
    def starts(self) -> NDArray[np.int64]:
        return self.sizes.cumsum() - self.sizes if self._starts is None else self._starts

    @property
    def present(self) -> NDArray[np.bool_]:
        return self.lengths >= 0

    @property
    def nbytes(self) -> int:
        """On the wire."""
        return int(self.sizes.sum()) + self.lengths.nbytes

    def packed(self) -> "Keys":
        """End to end, with no other key's bytes."""
        if self._starts is None:
            return self
        sizes, ends = self.sizes, self.sizes.cumsum()
        data, shifts = np.empty(sizes.sum(), np.uint8), self._starts - (ends - sizes)
        cuts = ends.searchsorted(np.arange(0, len(data), _GATHERED_AT_ONCE))
        for first, stop in pairwise([*cuts.tolist(), len(self)]):
            start, end = ends[first] - sizes[first], ends[stop - 1]
            places = np.arange(start, end) + shifts[first:stop].repeat(sizes[first:stop])
            data[start:end] = self.data[places]
        return Keys(data, self.lengths)

    def only(self, kept: NDArray[np.bool_]) -> "Keys":
        """With nulls in place of the others."""
        return Keys(self.data, np.where(kept, self.lengths, np.int32(NULL)), self.starts)

    def of_groups(self, groups: NDArray[np.int64], count: int) -> "Keys":
        """For each of `count` groups, the first of its keys that is not null, if any."""
        present = self.present.nonzero()[0]
        firsts = np.full(count, len(self))
        np.minimum.at(firsts, groups[present], present)
        found = firsts < len(self)
        return self[firsts * found].only(found)

    def tolist(self) -> list[str | None]:
        return [None if key is None else key.decode() for key in self._each()]

    def ids(self, namespace: str) -> Ids:
        """A null gives 0."""
        digests = hash_keys([key or b"" for key in self._each()], namespace)
        ids: Ids = np.fromiter(digests, np.uint64, len(self)) * self.present
        return ids

    def check(self) -> None:
        """For keys that came as tensors: raise ValueError unless each is text within the limit."""
        packed = self.packed()
        _check_lengths(self.lengths)
        starts = packed.starts[self.lengths > 0]
        faults = starts[packed.data[starts] & 0xC0 == 0x80][:1].tolist()  # inside a character
        try:
            str(packed.data.data, "utf-8")
        except UnicodeDecodeError as error:
            faults.append(error.start)
        if faults:
            position = packed.starts.searchsorted(min(faults), "right") - 1
            raise ValueError(f"key {position} is not UTF-8; send text, and `ids` for anything else")

    def _each(self) -> list[bytes | None]:
        packed = self.packed()
        data, spans = packed.data.tobytes(), (packed.starts.tolist(), packed.lengths.tolist())
        return [None if n < 0 else data[at : at + n] for at, n in zip(*spans, strict=True)]


# What a message may have with one entry for each id.
COLUMNS = (np.ndarray, Keys)


def concatenate(parts: Sequence[Any]) -> Any:
    """Of arrays, or of keys."""
    return Keys.concatenate(parts) if isinstance(parts[0], Keys) else np.concatenate(parts)


def with_nulls(parts: Sequence[tuple[Keys | None, int]]) -> Keys | None:
    """End to end, the keys of each part or its count of nulls. None if no part has keys."""
    if all(keys is None for keys, _ in parts):
        return None
    return Keys.concatenate([Keys.nulls(count) if keys is None else keys for keys, count in parts])


def utf8(keys: Sequence[Any]) -> list[Any]:
    """The bytes of each string. A None stays."""
    try:
        return list(map(str.encode, keys))
    except (TypeError, UnicodeEncodeError):
        return [None if key is None else _encoded(n, key) for n, key in enumerate(keys)]


def _encoded(position: int, key: object) -> bytes:
    if not isinstance(key, str):
        raise ValueError(f"key {position} is {key!r:.40}; send a string, or numbers as `ids`")
    try:
        return key.encode()
    except UnicodeEncodeError:
        raise ValueError(f"key {position} has a lone surrogate; send valid Unicode") from None


def _check_lengths(lengths: NDArray[np.int32]) -> None:
    if len(lengths) and lengths.max() > MAX_KEY_BYTES:
        raise ValueError(
            f"key {lengths.argmax()} has {lengths.max():,} bytes of UTF-8, and the limit is "
            f"{MAX_KEY_BYTES:,}; shorten it, or hash it yourself and send `ids`"
        )
