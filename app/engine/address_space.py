"""The system's limits on what this process may map, whether or not it uses the memory."""

import sys
from typing import NamedTuple

import psutil


class FreeAddresses(NamedTuple):
    free: int
    limit: int
    name: str


def room() -> FreeAddresses | None:
    """Under the tightest limit, if there is any. Only Linux enforces them."""
    if sys.platform != "linux":
        return None
    import resource

    rooms = []
    for kind, figure, name in [
        (resource.RLIMIT_AS, "vms", "ulimit -v (RLIMIT_AS)"),
        (resource.RLIMIT_DATA, "data", "ulimit -d (RLIMIT_DATA)"),
    ]:
        if (limit := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
            rooms.append(
                FreeAddresses(limit - getattr(psutil.Process().memory_info(), figure), limit, name)
            )
    return min(rooms, default=None)


def remedy() -> str:
    """For a process that was refused memory."""
    if (tightest := room()) is None:
        return "give the server more memory, or raise vm.max_map_count"
    return f"raise the server's {tightest.name}, which is {tightest.limit:,} bytes"
