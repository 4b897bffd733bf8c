"""Reading many records of a file, with no Python object for each and without the GIL."""

import ctypes
import os
from functools import cache

import numpy as np

from ..arrays import I64
from .compiled import call, i64, kernel, reads, u8, writes
from .xxh64 import Bytes

_NO_WAIT, _WILL_NEED = 8, 3  # Linux's RWF_NOWAIT and POSIX_FADV_WILLNEED


@kernel(reads(i64), i64, reads(i64), i64, writes(u8))
def _read(functions: I64, file: int, slots: I64, size: int, out: Bytes) -> None:
    pread, preadv2, fadvise = functions[0], functions[1], functions[2]
    start, count, waiting = np.int64(out.ctypes.data), len(slots), 0
    vector, runs = np.empty(2, np.int64), np.empty((count, 2), np.int64)
    first = 0
    while first < count:
        stop = first + 1
        while stop < count and slots[stop] == slots[stop - 1] + 1:
            stop += 1
        offset, length = slots[first] * size, (stop - first) * size
        vector[0], vector[1] = start + first * size, length
        # What the page cache lacks is all asked for first, so that the disk works on it at once.
        where = np.int64(vector.ctypes.data)
        if not preadv2 or call(preadv2, file, where, 1, offset, _NO_WAIT) != length:
            if fadvise:
                call(fadvise, file, offset, length, _WILL_NEED, 0)
            runs[waiting, 0], runs[waiting, 1] = first, length
            waiting += 1
        first = stop
    for run in range(waiting):
        first, length = runs[run, 0], runs[run, 1]
        done = call(pread, file, start + first * size, length, slots[first] * size, 0)
        out[first * size + max(done, 0) : first * size + length] = 0
    vector[0] = 0  # It must outlive the calls, which know only its address.


def read_records(file: int, slots: I64, size: int) -> Bytes:
    """One for each slot. What cannot be read is zeros."""
    records = np.empty((len(slots), size), np.uint8)
    _read(_functions(), file, slots, size, records.reshape(-1))
    return records


@cache
def _functions() -> I64:
    library = ctypes.CDLL(None)
    names = ["pread", "preadv2", "posix_fadvise"] if os.uname().sysname == "Linux" else ["pread"]
    found = [ctypes.cast(getattr(library, name, 0), ctypes.c_void_p).value or 0 for name in names]
    return np.array([*found, 0, 0], np.int64)
