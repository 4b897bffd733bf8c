"""Settings of the process itself: its memory management, threads and open files."""

import ctypes
import gc
import os
import platform
from contextlib import suppress

from ..resources import usable_cpus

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


def allow_connections() -> None:
    """The usual soft limit of 1,024 open files is fewer than a job's connections."""
    with suppress(ImportError, ValueError, OSError):
        import resource

        _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


def limit_threads() -> None:
    """BLAS and OpenMP size their pools by the host's CPUs, whatever the cgroup's quota.

    numpy is imported before any of the server, so it is too late for their variables.
    """
    if (cpus := usable_cpus()) < (os.cpu_count() or 1):
        from threadpoolctl import ThreadpoolController

        for pool in ThreadpoolController().lib_controllers:
            pool.set_num_threads(min(pool.num_threads or cpus, cpus))


def start_without_collecting() -> None:
    """Imports make many objects and next to no garbage."""
    gc.disable()


def collect_less() -> None:
    """Call once started. Otherwise each full collection stalls on all that the imports made."""
    gc.freeze()
    gc.set_threshold(20_000)
    gc.enable()
