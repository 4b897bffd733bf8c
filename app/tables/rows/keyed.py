"""A store that keeps a text key with each row, in memory of its own."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from paramserver.protocol.text_keys import MAX_KEY_BYTES, Keys

from ..arrays import I64
from .compiled import copy, i64, inlined, kernel, load, reads, store, u8, writes
from .records import Column, Records, address, locator
from .store import RowStore
from .xxh64 import Bytes

# Removed keys may leave this much unused, for each row, before the rest are moved together.
SLACK_A_ROW = 8
_LEAST_SLACK = 4096
_WORD = 8
_LENGTH_BITS = (MAX_KEY_BYTES + 1).bit_length()
_LENGTH_MASK = (1 << _LENGTH_BITS) - 1
_NONE = -1


def _words(sizes: Any) -> Any:
    return (sizes + _WORD - 1) // _WORD


_words_in_kernel = inlined(_words)


@inlined
def _unpacked(reference: int) -> Any:
    """The first word of a key, and its length. The reference 0 is a null, whose length is -1."""
    return reference >> _LENGTH_BITS, (reference & _LENGTH_MASK) - 1


@inlined
def _transfer(where: Any, first: int, outside: int, size: int, is_stored: bool) -> None:
    """A word at a time, since a key may lie across two blocks."""
    for done in range(0, size, _WORD):
        word, bytes_ = address(where, first + done // _WORD), outside + done
        target, source = (word, bytes_) if is_stored else (bytes_, word)
        if size - done >= _WORD:
            copy(target, source, _WORD)
        else:
            copy(target, source, size - done)


@kernel(
    *(reads(i64), writes(i64), i64, reads(u8), reads(i64), reads(i64), writes(i64)),
    allocates=False,
)
def _add(layout: I64, free: I64, end: int, data: Bytes, starts: I64, sizes: I64, out: I64) -> int:
    where, source = locator(layout), np.int64(data.ctypes.data)
    for n in range(len(out)):
        words = _words_in_kernel(sizes[n])
        first: Any = free[words]
        if first == _NONE:
            first, end = end, end + words
        else:
            free[words] = np.int64(load(address(where, first)))
        _transfer(where, first, source + starts[n], sizes[n], True)
        out[n] = first << _LENGTH_BITS | (sizes[n] + 1)
    return end


@kernel(reads(i64), reads(i64), writes(u8), allocates=False)
def _read(layout: I64, references: I64, data: Bytes) -> None:
    where, target = locator(layout), np.int64(data.ctypes.data)
    for reference in references:
        first, size = _unpacked(reference)
        _transfer(where, first, target, size, False)
        target += max(size, 0)


@kernel(reads(i64), writes(i64), reads(i64), allocates=False)
def _release(layout: I64, free: I64, references: I64) -> int:
    where, total = locator(layout), 0
    for reference in references:
        first, size = _unpacked(reference)
        words = _words_in_kernel(size)
        if words > 0:
            store(address(where, first), np.uint64(free[words]))
            free[words], total = first, total + words
    return total


def bytes_for(keys: Keys) -> int:
    """What storing these adds, beyond their rows' records."""
    return _WORD * int(_words(keys.sizes).sum())


class _Heap:
    """Keys in whole words. Those that were released are in a free list for each count of words."""

    def __init__(self) -> None:
        self.words = Records({"word": Column(np.uint64)})
        self._free = np.full(_words(MAX_KEY_BYTES) + 1, _NONE)
        self._end = 0
        self.used = 0  # bytes

    @property
    def unused(self) -> int:
        return _WORD * self._end - self.used

    def reserve(self, size: int) -> None:
        self.words.reserve(self._end + size // _WORD)

    def add(self, keys: Keys) -> I64:
        """A reference to each of these, none of which is null. Their room must be reserved."""
        references = np.empty(len(keys), np.int64)
        self._end = _add(
            self.words.layout, self._free, self._end, keys.data, keys.starts, keys.sizes, references
        )
        self.used += bytes_for(keys)
        return references

    def read(self, references: I64) -> Keys:
        lengths = (references & _LENGTH_MASK).astype(np.int32) - 1
        data = np.empty(lengths.sum(where=lengths > 0), np.uint8)
        _read(self.words.layout, references, data)
        return Keys(data, lengths)

    def release(self, references: I64) -> None:
        self.used -= _WORD * _release(self.words.layout, self._free, references)


class KeyedStore(RowStore):
    """A record's `key` refers to its key. It is 0 if the row has none, or the record is free."""

    def __init__(self, columns: Mapping[str, Column], *others: Any) -> None:
        super().__init__({**columns, "key": Column(np.int64)}, *others)
        self._heap = _Heap()

    @property
    def key_bytes(self) -> int:
        return self._heap.used

    def next_mapping(self) -> int:
        return super().next_mapping() + self._heap.words.next_mapping()

    def keys(self, rows: I64) -> Keys:
        return self._heap.read(self._references(rows))

    def set_keys(self, rows: I64, keys: Keys) -> None:
        if len(places := self._lacking(rows, keys)) == 0:
            return
        rows, keys = rows[places], keys[places]
        with self.lock:
            self._heap.reserve(bytes_for(keys))
        self.set(rows, key=self._heap.add(keys)[:, None])
        self.longest_key = max(self.longest_key, int(keys.sizes.max()))

    def key_growth(self, rows: I64, keys: Keys) -> int:
        return bytes_for(keys[self._lacking(rows, keys)])

    def remove(self, rows: I64) -> None:
        references = self._references(rows)
        super().remove(rows)  # Views copy the keys now.
        self.set(rows, key=0)
        self._heap.release(references)
        if self._heap.unused > max(_LEAST_SLACK, SLACK_A_ROW * self.extent):
            self._compact()

    def _compact(self) -> None:
        heap, references = _Heap(), []
        with suppress(MemoryError):  # The write has been logged, and this can wait for the next.
            heap.reserve(self._heap.used)
            for rows in self.sweep(chunk=4096):
                keys = self.keys(rows)
                batch = self.batch(int(keys.present.sum()), "key")
                batch["key"][:, 0] = heap.add(keys[keys.present])
                references.append((rows[keys.present], batch))
            with self.lock:  # No row changes, so views need no copies.
                for rows, batch in references:
                    Records.write(self, rows, batch)
                self._heap = heap

    def _lacking(self, rows: I64, keys: Keys) -> I64:
        """The places of the keys whose rows have none, or are -1."""
        has_none = rows < 0
        has_none[~has_none] = self._references(rows[~has_none]) == 0
        return np.flatnonzero(has_none & keys.present)

    def _references(self, rows: I64) -> I64:
        return self.read(rows, "key")["key"].reshape(-1)
