"""Settings of the process itself, which keep memory management out of the way of requests."""

import ctypes
import gc
import platform

# glibc's numbers for mallopt's options.
_TRIM_THRESHOLD, _MMAP_THRESHOLD, _ARENA_MAX = -1, -3, -8


def reuse_buffers() -> None:
    """Have malloc keep freed buffers, in one heap for all threads.

    Left alone, it hands them back after each large request, and the next one faults them in again.
    """
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_MMAP_THRESHOLD, 32 << 20)
        mallopt(_TRIM_THRESHOLD, 64 << 20)
        mallopt(_ARENA_MAX, 1)


def collect_less() -> None:
    """Call once started. Otherwise each full collection stalls on all that the imports made."""
    gc.freeze()
    gc.set_threshold(20_000)
