"""The defaults fit the memory and the CPUs that the process may use."""

import os
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

from paramserver.app import resources
from paramserver.app.settings import Settings

MIB, GIB = 1 << 20, 1 << 30
NO_LIMIT_V1 = 9223372036854771712
V2 = "30 25 0:26 / {at} rw,nosuid shared:4 - cgroup2 cgroup2 rw,nsdelegate"
V1 = """31 25 0:27 {root} {at}/memory rw - cgroup cgroup rw,memory
32 25 0:28 {root} {at}/cpuset rw - cgroup cgroup rw,cpuset
33 25 0:29 {root} {at}/cpu,cpuacct rw - cgroup cgroup rw,cpu,cpuacct
34 25 0:30 / {at}/unified rw - cgroup2 cgroup2 rw"""

# /proc/self/cgroup, the mounts, their files, and the memory and CPUs that follow.
TREES = {
    "a container": ("0::/", V2, {"memory.max": GIB, "cpu.max": "150000 100000"}, GIB, 2),
    "no limits": ("0::/a", V2, {"a/memory.max": "max", "a/cpu.max": "max 100000"}, 64 * GIB, 16),
    "limits above the host's": (
        "0::/a", V2, {"a/memory.max": 99 * GIB, "a/cpu.max": "9900000 100000"}, 64 * GIB, 16
    ),
    "a Slurm step under its job's limits": (
        "0::/slurm/job_7/step_0/task_0",
        V2,
        {
            "slurm/job_7/memory.max": 2 * GIB,
            "slurm/job_7/step_0/memory.max": 3 * GIB,
            "slurm/job_7/step_0/task_0/memory.max": "max",
            "slurm/job_8/memory.max": GIB,
            "slurm/cpu.max": "300000 100000",
            "slurm/job_7/cpu.max": "400000 50000",
        },
        2 * GIB,
        3,
    ),
    "systemd's MemoryHigh": (
        "0::/system.slice/a:b.service",
        V2,
        {"system.slice/a:b.service/memory.high": GIB, "system.slice/cpu.max": "5000 100000"},
        GIB,
        1,
    ),
    "version 1, nested": (
        "5:memory:/slurm/job/step\n4:cpuset:/other\n3:cpu,cpuacct:/batch/job\n0::/",
        V1.replace("{root}", "/"),
        {
            "memory/memory.limit_in_bytes": NO_LIMIT_V1,
            "memory/slurm/job/memory.limit_in_bytes": 5 * GIB,
            "memory/slurm/job/step/memory.limit_in_bytes": NO_LIMIT_V1,
            "cpu,cpuacct/batch/cpu.cfs_quota_us": 400000,
            "cpu,cpuacct/batch/cpu.cfs_period_us": 100000,
            "cpu,cpuacct/batch/job/cpu.cfs_quota_us": -1,
            "cpu,cpuacct/batch/job/cpu.cfs_period_us": 100000,
        },
        5 * GIB,
        4,
    ),
    "version 1, mounted from the container down": (
        "5:memory:/pod\\x2d1/box/inner\n3:cpu,cpuacct:/pod\\x2d1/box/inner",
        V1.replace("{root}", "/pod\\134x2d1/box"),
        {
            "memory/memory.limit_in_bytes": NO_LIMIT_V1,
            "memory/memory.stat": f"rss 4096\nhierarchical_memory_limit {GIB}\ntotal_rss 4096",
            "cpu,cpuacct/inner/cpu.cfs_quota_us": 200000,
            "cpu,cpuacct/inner/cpu.cfs_period_us": 100000,
        },
        GIB,
        2,
    ),
    "no cgroups": ("", "", {}, 64 * GIB, 16),
}  # fmt: skip


@pytest.mark.parametrize("tree", TREES)
def test_the_least_limit_over_the_ancestors_counts(tree, tmp_path, monkeypatch):
    membership, mounts, files, memory, cpus = TREES[tree]
    host = psutil.virtual_memory()._replace(total=64 * GIB)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: host)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(16))
    if membership:
        (tmp_path / "cgroup").write_text(f"{membership}\n")
        (tmp_path / "mountinfo").write_text(mounts.format(at=f"{tmp_path}/the\\040groups") + "\n")
    for name, content in files.items():
        (file := tmp_path / "the groups" / name).parent.mkdir(parents=True, exist_ok=True)
        file.write_text(f"{content}\n")
    assert (resources.usable_memory(tmp_path), resources.usable_cpus(tmp_path)) == (memory, cpus)


def threads_after(preparation):
    """The CPUs that a new process finds, and the size of its largest BLAS or OpenMP pool."""
    script = f"""import os, threadpoolctl
from paramserver.app.cli import tuning
{preparation}
tuning.limit_threads()
print(tuning.usable_cpus(), max(pool["num_threads"] for pool in threadpoolctl.threadpool_info()))"""
    env = {name: value for name, value in os.environ.items() if "_NUM_THREADS" not in name}
    return subprocess.check_output([sys.executable, "-c", script], env=env, text=True).split()


def test_threads_follow_the_affinity():
    assert threads_after("os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])") == ["1", "1"]


def test_threads_follow_the_quota_of_a_real_cgroup():
    # Beneath the test's own cgroup, so that whatever limits it still holds.
    own = resources._cgroups("cpu", Path("/proc/self"))
    own = [each for each in own if (each / "cpu.cfs_quota_us").exists()]
    try:
        (group := own[-1] / f"paramserver-test-{os.getpid()}").mkdir()
    except (IndexError, OSError):
        pytest.skip("it needs the right to make a version 1 cgroup")
    try:
        (group / "cpu.cfs_quota_us").write_text((group / "cpu.cfs_period_us").read_text())
        enter = f"with open('{group}/cgroup.procs', 'w') as file: file.write('0')"
        assert threads_after(enter) == ["1", "1"]
    finally:
        group.rmdir()


def settings_with(memory, **flags):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(resources, "usable_memory", lambda: memory)
        return Settings(**flags)


@given(st.integers(320 * MIB, 8 * GIB) | st.integers(GIB, 4096 * GIB), st.integers(1, 8))
def test_the_defaults_fit_any_share_of_memory(share, servers):
    peers = [f"http://127.0.0.{n + 1}:8000" for n in range(servers)]
    limits = settings_with(share * servers, peers=peers, rank=0)
    alone = [limits.max_body_size, limits.max_reply_size, 10 * limits.max_json_size]
    assert max(alone) <= limits.max_in_flight
    assert 256 * MIB + 2 * limits.max_in_flight + limits.held_reserve + limits.max_memory <= share
    assert min((share - 256 * MIB) // 3, share * 4 // 5) <= limits.max_memory <= share * 4 // 5


@pytest.mark.parametrize(
    ("memory", "flags", "tables", "held", "in_flight", "body"),
    [
        (512, {}, 128, 64, 32, 32),
        (4096, {}, 2560, 320, 480, 256),
        (40_960, {}, 32_768, 4096, 1024, 256),
        (4096, {"max_memory": "64MiB"}, 64, 64, 480, 256),
        (4096, {"max_memory": "8MiB"}, 8, 8, 480, 256),
        (4096, {"max_memory": "8GiB"}, 8192, 1024, 480, 256),
        (4096, {"max_in_flight": "1GiB", "held_reserve": "1GiB"}, 768, 1024, 1024, 256),
        (512, {"max_body_size": "1GiB"}, 128, 64, 32, 1024),
    ],
)
def test_given_sizes_win_and_the_others_make_room(memory, flags, tables, held, in_flight, body):
    limits = settings_with(memory * MIB, **flags)
    sizes = [limits.max_memory, limits.held_reserve, limits.max_in_flight, limits.max_body_size]
    assert sizes == [each * MIB for each in (tables, held, in_flight, body)]


def test_a_variable_wins_too(monkeypatch):
    monkeypatch.setenv("PARAMSERVER_MAX_IN_FLIGHT", "1GiB")
    assert settings_with(GIB).max_in_flight == GIB


def test_servers_on_one_host_divide_the_default_memory():
    peers = "http://a:1,http://b:1,http://A:2,http://a:3"
    shares = [settings_with(120 * GIB, peers=peers, rank=n).max_memory for n in (0, 1)]
    assert shares == [32 * GIB, 96 * GIB]
    assert Settings(peers=peers, rank=0, max_memory="3MB").max_memory == 3_000_000
