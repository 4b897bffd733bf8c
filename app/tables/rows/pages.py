"""Memory for random access, straight from the system."""

import mmap
from contextlib import suppress

import numpy as np
from numpy.typing import NDArray

from paramserver.protocol import wire

HUGE_PAGE = 2 << 20


def aligned(count: int, width: int) -> NDArray[np.float32]:
    """Rows that start on a cache line, so that threads which fill them in share none."""
    return np.ndarray((count, width), np.float32, wire.allocate(4 * count * width))


def zeroed(size: int) -> NDArray[np.uint8]:
    """Zeros. Many take no memory until written, and give it all back when dropped.

    Huge pages spare random access most of its TLB misses.
    """
    if size < HUGE_PAGE:
        return np.zeros(size, np.uint8)
    try:
        # The system aligns a mapping to a huge page only if its size is a multiple of one.
        memory = mmap.mmap(-1, size + -size % HUGE_PAGE, access=mmap.ACCESS_COPY)
    except OSError:  # The heap can still grow when no more mappings are allowed.
        return np.zeros(size, np.uint8)
    with suppress(AttributeError, OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(memory, np.uint8, size)
