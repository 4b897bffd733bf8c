"""A store's rows as they were at a cut. It sweeps them, and copies those that change first."""

import asyncio
from collections import deque
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from paramserver.protocol.text_keys import Keys

from ..arrays import I64
from ..plan import Result
from ..views import PART_BYTES, Abandoned
from .compiled import boolean, i64, kernel, load, reads, writes
from .records import RowBatch, address, locator
from .segments import Mask
from .store import STAMP_OFFSET, RowStore

_CHUNKS_A_PART = 16  # Writes to the store wait while a chunk is read.
_BATCH_OVERHEAD = 1024
# One write, such as a shrink, can change every row. Past this backlog, it waits for the reader.
_LARGEST_BACKLOG = 16 * PART_BYTES
_LONGEST_WAIT = 30.0


@kernel(reads(i64), reads(i64), i64, i64, writes(boolean), writes(i64), allocates=False)
def _claim(layout: I64, rows: I64, first: int, after: int, is_claimed: Mask, wanted: I64) -> int:
    """Mark the rows from `first` on. Lists those that had no mark, and have a later stamp."""
    where, count = locator(layout), 0
    for row in rows:
        if first <= row < len(is_claimed):
            stamp = address(where, row) + STAMP_OFFSET
            if not is_claimed[row] and np.int64(load(stamp)) > after:
                wanted[count] = row
                count += 1
            is_claimed[row] = True
    return count


class Rows(NamedTuple):
    batch: RowBatch
    keys: Keys | None
    finish: Callable[[], object]

    @property
    def nbytes(self) -> int:
        keys = 0 if self.keys is None else self.keys.data.nbytes + self.keys.lengths.nbytes
        return self.batch.words.nbytes + keys + _BATCH_OVERHEAD


class RowsView:
    def __init__(self, store: RowStore, kind: str, names: Mapping[str, str], after: int) -> None:
        """The rows written `after` this stamp, as parts of this kind. `names` are the columns'."""
        self._store, self._kind, self._names, self._after = store, kind, names, after
        self._swept, self._extent = 0, store.extent
        self._is_claimed = np.zeros(store.extent, bool)
        self._copies: deque[Rows] = deque()
        self._chunk = max(1, PART_BYTES // _CHUNKS_A_PART // (store.row_size + store.longest_key))
        self._is_closed = False
        self.backlog = 0
        with store.lock:
            store.views += (self,)

    def preserve(self, rows: I64) -> None:
        """These distinct rows are about to change. The store's lock is held."""
        has_room = self.backlog < _LARGEST_BACKLOG or _is_on_event_loop()
        if not has_room and not self._store.lock.wait_for(self._has_room, _LONGEST_WAIT):
            self.close()
        if self._is_closed:
            return
        try:
            wanted = self._claim(rows)
            for start in range(0, len(wanted), self._chunk):
                self._keep_copy(self._read(wanted[start : start + self._chunk]))
        except MemoryError:  # The write has been logged, so it is the save that must fail.
            self.close()

    def next_part(self) -> Result | None:
        room, count = min(max(1, PART_BYTES // self._store.row_size), self._extent), 0
        part = self._store.batch(room, *self._names)
        keys, key_room = [], PART_BYTES
        while key_room > 0 and (rows := self._next_rows(room - count)) is not None:
            rows.finish()
            for name, values in rows.batch.items():
                part[name][count : count + len(values)] = values
            count += rows.batch.count
            if rows.keys is not None:
                keys.append(rows.keys)
                key_room -= rows.keys.data.nbytes
        if count == 0:
            return None
        return as_part(
            self._kind, self._names, {name: values[:count] for name, values in part.items()}, keys
        )

    def close(self) -> None:
        with self._store.lock:
            self._is_closed, self._copies, self.backlog = True, deque(), 0
            self._store.views = tuple(view for view in self._store.views if view is not self)
            self._store.lock.notify_all()

    def _next_rows(self, room: int) -> Rows | None:
        """Up to `room` rows, or None if no more fit. Copies come first, as they take memory."""
        with self._store.lock:
            if self._is_closed:
                raise Abandoned
            if self._copies:
                if self._copies[0].batch.count > room:
                    return None
                self.backlog -= (copied := self._copies.popleft()).nbytes
                self._store.lock.notify_all()
                return copied
            if room == 0 or self._swept == self._extent:
                return None
            rows = np.arange(self._swept, min(self._swept + min(room, self._chunk), self._extent))
            wanted = self._claim(rows)
            self._swept += len(rows)
            return self._read(wanted)

    def _keep_copy(self, rows: Rows) -> None:
        self._copies.append(rows)
        self.backlog += rows.nbytes

    def _read(self, rows: I64) -> Rows:
        batch, finish = self._store.read_later(rows, *self._names)
        return Rows(batch, self._store.keys(rows), finish)

    def _claim(self, rows: I64) -> I64:
        """Those of these rows that the view has yet to give. The caller must now read them."""
        wanted, layout = np.empty(len(rows), np.int64), self._store.layout
        return wanted[: _claim(layout, rows, self._swept, self._after, self._is_claimed, wanted)]

    def _has_room(self) -> bool:
        return self.backlog < _LARGEST_BACKLOG


def as_part(
    kind: str, names: Mapping[str, str], columns: Mapping[str, NDArray[Any]], keys: list[Keys]
) -> Result:
    fields = {names[name]: values for name, values in columns.items()}
    flat = {name: fields[name][:, 0] for name in ("ids", "stamps")}
    named = {"keys": Keys.concatenate(keys)} if keys else {}
    return fields | flat | named | {"part": kind}


def _is_on_event_loop() -> bool:
    with suppress(RuntimeError):
        asyncio.get_running_loop()
        return True
    return False
