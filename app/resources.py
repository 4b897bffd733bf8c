"""How much of the machine this process may use: the least that its cgroups and the host allow."""

import math
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath

import psutil

_PROC = Path("/proc/self")


def usable_memory(proc: Path = _PROC) -> int:
    limits = [psutil.virtual_memory().total]
    for group in _cgroups("memory", proc):
        # Past memory.high, a process is slowed to a crawl.
        for name in ("memory.max", "memory.high", "memory.limit_in_bytes"):
            limits += _numbers(group / name)
        # Version 1 also tells of ancestors that a container cannot see.
        inherited = re.findall(r"hierarchical_memory_limit (\d+)", _read(group / "memory.stat"))
        limits += map(int, inherited)
    return min(limits)


def usable_cpus(proc: Path = _PROC) -> int:
    has_affinity = hasattr(os, "sched_getaffinity")
    limits = [len(os.sched_getaffinity(0)) if has_affinity else os.cpu_count() or 1]
    for group in _cgroups("cpu", proc):
        match _numbers(group / "cpu.max") or [
            *_numbers(group / "cpu.cfs_quota_us"),
            *_numbers(group / "cpu.cfs_period_us"),
        ]:
            case [quota, period] if quota and period:
                limits.append(math.ceil(quota / period))
    return min(limits)


def _cgroups(controller: str, proc: Path) -> Iterator[Path]:
    """The folders of this process's cgroup and its visible ancestors, in both versions."""
    paths = {}
    for controllers, path in re.findall(r"(?m)^\d+:([^:\n]*):(.*)$", _read(proc / "cgroup")):
        if not controllers or controller in controllers.split(","):
            paths["cgroup" if controllers else "cgroup2"] = PurePosixPath(path)
    mounts = r"(?m)^\S+ \S+ \S+ (\S+) (\S+) .* - (cgroup2?) \S* (\S+)$"
    for root, mounted_at, kind, options in re.findall(mounts, _read(proc / "mountinfo")):
        if kind in paths and (kind == "cgroup2" or controller in options.split(",")):
            # A container's mount may start at its own cgroup, under another name.
            steps: tuple[str, ...] = ()
            with suppress(ValueError):
                steps = paths[kind].relative_to(_unescaped(root)).parts
            for depth in range(1 if ".." in steps else len(steps) + 1):
                yield Path(_unescaped(mounted_at), *steps[:depth])


def _unescaped(path: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda escape: chr(int(escape[1], 8)), path)


def _numbers(file: Path) -> list[int]:
    """Without `max` and -1, which stand for no limit."""
    return [int(word) for word in _read(file).split() if word.isdecimal()]


def _read(file: Path) -> str:
    try:
        return os.fsdecode(file.read_bytes())
    except OSError:
        return ""
