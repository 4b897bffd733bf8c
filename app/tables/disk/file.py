"""A file of one shard's rows, each with a checksum in a slot of fixed size."""

import errno
import logging
import os
import threading
import time
import weakref
from contextlib import suppress
from pathlib import Path

import numpy as np

from ..arrays import I64, U64
from ..refusals import Refusal
from ..rows.reading import read_records
from ..rows.xxh64 import Bytes, hash_records
from .slots import Slots

logger = logging.getLogger("paramserver")

_LEAST_BYTES = 1 << 20
_WINDOW_BYTES = 1 << 20
_LARGEST_GAP = 16 << 10  # Writing so much again costs less than another call.
_LONGEST_WAIT = 30.0


def seeds_of(ids: U64, stamps: I64) -> U64:
    """With these in its checksum, neither another row nor an older state passes for a row."""
    return ids ^ (stamps.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15))


class RowFile:
    """It is made when its first row is written."""

    def __init__(self, path: Path, slot_size: int) -> None:
        self.path, self.slot_size = path, slot_size
        self.slots = Slots(_LEAST_BYTES // slot_size)
        # Held from taking slots until they are written, since a write also covers those between.
        self.writing = threading.RLock()
        self.is_retired = False  # Another object has the file now.
        self._descriptor: int | None = None
        self._sync_fault: OSError | None = None
        self.size = 0
        if path.exists():
            self.size = os.fstat(self._open()).st_size

    def read(self, slots: I64, seeds: U64) -> tuple[Bytes, I64]:
        """The records, and the places of those that are not what was written."""
        descriptor = -1 if self._descriptor is None else self._descriptor
        records = read_records(descriptor, slots, self.slot_size)
        return records, np.flatnonzero(self._checksums(records, seeds) != _first_words(records))

    def damaged(self, id: int) -> Refusal:
        return Refusal(
            "damaged_rows",
            f"{self.path} is damaged or cannot be read, at the row of id {id}; load a checkpoint, "
            "switch over to a standby, or delete that row",
        )

    def write(self, slots: I64, records: Bytes, seeds: U64) -> None:
        """To rising slots. Hold `writing`."""
        _first_words(records)[:] = self._checksums(records, seeds)
        self._write(slots, records)

    def sync(self) -> None:
        """The kernel reports a lost write once, and a second fsync would seem to succeed."""
        if self._sync_fault is None and self._descriptor is not None:
            try:
                os.fsync(self._descriptor)
            except OSError as error:
                self._sync_fault = error
        if self._sync_fault is not None:
            raise OSError(*self._sync_fault.args)

    def is_cut_or_missing(self) -> bool:
        with self.writing:
            if self._descriptor is None or self.is_retired:
                return False
            return not self.path.exists() or os.fstat(self._descriptor).st_size < self.size

    def mend(self) -> None:
        """A start refuses a snapshot whose file is cut or missing, so none may be made of one."""
        with self.writing:
            if not self.is_cut_or_missing():
                return
            descriptor = self._open()
            if os.fstat(descriptor).st_size < self.size:
                logger.error("%s was cut short, and the rows that it lost are damaged", self.path)
                os.ftruncate(descriptor, self.size)
            if not self.path.exists():
                logger.error("%s was removed; it is still open, and is written again", self.path)
                self._put_back(descriptor)

    def _put_back(self, descriptor: int) -> None:
        self.path.parent.mkdir(exist_ok=True)
        with self.path.open("x+b") as copy:
            try:
                for offset in range(0, self.size, _WINDOW_BYTES):
                    copy.write(os.pread(descriptor, _WINDOW_BYTES, offset))
                copy.flush()
            except OSError:
                self.path.unlink()
                raise
            os.dup2(copy.fileno(), descriptor, inheritable=False)

    def erase(self) -> None:
        """Overwrite whatever the free slots still hold."""
        step, deadline = max(1, _WINDOW_BYTES // self.slot_size), time.monotonic() + _LONGEST_WAIT
        self.shorten()
        for start in range(1, self.slots.extent, step):
            while True:
                with self.writing:
                    free, is_awaited = self.slots.free(start, start + step)
                    if not is_awaited:
                        self._write(free, np.zeros((len(free), self.slot_size), np.uint8))
                        break
                if time.monotonic() > deadline:
                    raise OSError(errno.EBUSY, "a save is still reading the deleted rows")
                time.sleep(0.01)
        self.sync()

    def shorten(self) -> None:
        with self.writing:
            self.slots.shorten()
            size = self.slots.extent * self.slot_size
            if self._descriptor is not None and size < self.size and not self.is_retired:
                os.ftruncate(self._descriptor, size)
                self.size = size

    def retire(self) -> None:
        with self.writing:
            self.is_retired = True

    def _write(self, slots: I64, records: Bytes) -> None:
        """A stretch at a time: read it, fill in these slots, and write it back.

        So the disk sees few large writes, and the rows in between get the bytes that they had.
        """
        if self.is_retired:
            raise OSError(errno.ESTALE, "the table was replaced")
        if len(slots) == 0:
            return
        descriptor, size = self._open(), self.slot_size
        offsets = slots * size
        is_apart = (np.diff(offsets) > size + _LARGEST_GAP) | (
            np.diff(offsets // _WINDOW_BYTES) > 0
        )
        ends = [*(np.flatnonzero(is_apart) + 1).tolist(), len(slots)]
        for start, stop in zip([0, *ends], ends, strict=False):
            first, count = int(slots[start]), int(slots[stop - 1] - slots[start]) + 1
            stretch = records[start:stop]
            if count > stop - start:
                stretch = np.empty((count, size), np.uint8)
                done = os.preadv(descriptor, [stretch.data], first * size)
                if done < stretch.nbytes and first * size + done < os.fstat(descriptor).st_size:
                    raise OSError(errno.EIO, f"{self.path} cannot be read")
                stretch.reshape(-1)[done:] = 0
                stretch[slots[start:stop] - first] = records[start:stop]
            left, offset = stretch.reshape(-1).data, first * size
            while left:
                done = os.pwrite(descriptor, left, offset)
                left, offset = left[done:], offset + done
                self.size = max(self.size, offset)

    def _checksums(self, records: Bytes, seeds: U64) -> U64:
        checksums = np.empty(len(records), np.uint64)
        hash_records(records.reshape(-1), self.slot_size, seeds, checksums)
        return checksums

    def _open(self) -> int:
        if self._descriptor is None:
            self.path.parent.mkdir(exist_ok=True)
            self._descriptor = os.open(self.path, os.O_RDWR | os.O_CREAT, 0o666)
            weakref.finalize(self, os.close, self._descriptor)
            with suppress(AttributeError, OSError):  # Reading ahead would only push rows out.
                os.posix_fadvise(self._descriptor, 0, 0, os.POSIX_FADV_RANDOM)
        return self._descriptor


def _first_words(records: Bytes) -> U64:
    return records.view(np.uint64)[:, 0]
