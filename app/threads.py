"""Pools whose threads all exist from the start, so that accepted work never lacks one."""

import threading
from concurrent.futures import ThreadPoolExecutor

# The usual 8 MiB for each core of a large machine would take much of a `ulimit -v`.
_STACK_BYTES = 2 << 20


def started_pool(size: int, name: str) -> ThreadPoolExecutor:
    pool, everyone = ThreadPoolExecutor(size, name), threading.Barrier(size + 1)
    usual = threading.stack_size(_STACK_BYTES)
    try:
        for _ in range(size):
            pool.submit(everyone.wait)  # A pool adds a thread only while none is idle.
        everyone.wait()
    except RuntimeError as error:
        raise OSError(
            f"the system refuses {size} {name} threads ({error}); raise the limit on processes "
            "(ulimit -u, pids.max) or on address space (ulimit -v)"
        ) from None
    finally:
        threading.stack_size(usual)
        everyone.abort()
    return pool
