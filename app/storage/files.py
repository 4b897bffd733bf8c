"""System calls for a file that is appended to quickly. Each has a way out where it is missing."""

import ctypes
import errno
import io
import os
import sys
from collections.abc import Sequence
from contextlib import suppress

from paramserver.protocol.wire import Buffer

_KEEP_SIZE = 1  # FALLOC_FL_KEEP_SIZE
_MOST_PIECES = 1024  # IOV_MAX

if sys.platform == "linux":
    import resource

    # `os.posix_fallocate` would lengthen the file, whose size says where its records end.
    _libc = ctypes.CDLL(None, use_errno=True)
    _fallocate = getattr(_libc, "fallocate64", None) or _libc.fallocate
    _fallocate.argtypes = [ctypes.c_int, ctypes.c_int, ctypes.c_int64, ctypes.c_int64]

    def allocate(file: io.FileIO, start: int, end: int) -> None:
        """Take the disk's blocks for these bytes, and leave the file's size alone."""
        if _fallocate(file.fileno(), _KEEP_SIZE, start, end - start):
            raise OSError(code := ctypes.get_errno(), os.strerror(code))

    def is_within_limit(size: int) -> bool:
        """Whether `ulimit -f` allows a file of this size, which allocating does not ask."""
        limit, _ = resource.getrlimit(resource.RLIMIT_FSIZE)
        return limit == resource.RLIM_INFINITY or size <= limit

else:

    def allocate(file: io.FileIO, start: int, end: int) -> None:
        raise OSError(errno.EOPNOTSUPP, "only Linux allocates beyond a file's end")

    def is_within_limit(size: int) -> bool:
        return True


def write_all(file: io.FileIO, pieces: Sequence[Buffer]) -> None:
    """Write in as few calls as can be, and without joining the pieces."""
    left = list(pieces)
    while left:
        if hasattr(os, "writev"):
            count = os.writev(file.fileno(), left[:_MOST_PIECES])
        else:
            count = file.write(left[0])
        whole = 0
        while whole < len(left) and count >= len(left[whole]):
            count -= len(left[whole])
            whole += 1
        del left[:whole]
        if count:
            left[0] = memoryview(left[0])[count:]


def free_pages(file: io.FileIO, end: int) -> None:
    """Of the cached pages before `end`, free those on disk, and start the others on their way."""
    if end:  # 0 would mean all
        with suppress(AttributeError, OSError, ValueError):  # It may have been closed meanwhile.
            os.posix_fadvise(file.fileno(), 0, end, os.POSIX_FADV_DONTNEED)
