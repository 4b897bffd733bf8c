"""A replica: its lag and its cost to the source in training; its reads and memory beside Valkey."""

import argparse
import json
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import cycle
from typing import Any, NamedTuple

import numpy as np
import psutil

import paramserver as ps

from . import report
from .contenders import reading
from .contenders.our_batch import OurBatch
from .environments import ROOT, python_for
from .workloads import WORKLOADS, draw

_M = WORKLOADS["M"]
_DISTINCT_STEPS, _STEPS_A_PROBE, _TURN_SECONDS = 1000, 10, 4
_PROBE_ID = 1  # a row that training leaves alone, in which the trainer counts its probes


class Server(NamedTuple):
    client: ps.Client
    process: psutil.Process


@contextmanager
def server(**flags: Any) -> Iterator[Server]:
    before = set(psutil.Process().children())
    with ps.local(**flags) as client:
        (process,) = set(psutil.Process().children()) - before
        yield Server(client, process)


def catch_up(replica: Server) -> None:
    start = time.monotonic()
    while time.monotonic() - (replica.client.info()["lag_seconds"] or 0) < start:
        time.sleep(0.05)


class Training:
    """Workload M at full speed. Now and then it writes a count to a row of the largest table."""

    def __init__(self, source: Server) -> None:
        self._source = source
        self._trainer, random = OurBatch(source.client, False), np.random.default_rng(0)
        steps = [self._trainer.prepare(_M, draw(_M, random)) for _ in range(_DISTINCT_STEPS)]
        self._steps = cycle(steps)
        self._probed = max(steps[0][0], key=lambda table: table.stats()["rows"])
        self._probes: list[float] = []  # when each was acknowledged
        self.ages: list[float] = []  # of the oldest probe that the replica lacked
        self.stated: list[float] = []  # as `lag_seconds`

    def turn(self, replica: Server | None) -> float:
        """The source's CPU milliseconds for each step."""
        self._probe()
        if replica:
            catch_up(replica)
        copy = replica and replica.client.table(self._probed.name)
        cpu, end, steps = self._cpu(), time.monotonic() + _TURN_SECONDS, 0
        while time.monotonic() < end:
            for _ in range(_STEPS_A_PROBE):
                self._trainer.step(_M, next(self._steps))
            steps += _STEPS_A_PROBE
            self._probe()
            if replica and copy:
                lacking = self._probes[int(copy.pull([_PROBE_ID])[0, 0]) + 1 :]
                self.ages.append(time.monotonic() - lacking[0] if lacking else 0)
                self.stated.append(replica.client.info()["lag_seconds"] or 0)
        return 1e3 * (self._cpu() - cpu) / steps

    def _probe(self) -> None:
        self._probed.assign([_PROBE_ID], np.full((1, _M.dim), len(self._probes)))
        self._probes.append(time.monotonic())

    def _cpu(self) -> float:
        return float(sum(self._source.process.cpu_times()[:2]))


def following(turns: int) -> str:
    """Turns alternate between a replica that follows, and one that is suspended."""
    with server() as source:
        training, alone, followed = Training(source), [], []
        with server(follow=source.client.url) as replica:
            for _ in range(turns):
                replica.process.suspend()
                try:
                    alone.append(training.turn(None))
                finally:
                    replica.process.resume()
                followed.append(training.turn(replica))
            catch_up(replica)
            for table in source.client.tables():
                assert isinstance(table, ps.SparseTable)
                ids, weights, _ = table.scan(limit=_M.rows + 1)
                np.testing.assert_array_equal(replica.client.table(table.name).pull(ids), weights)
    added = np.median(np.divide(followed, alone)) - 1
    cpu = f"{np.median(alone):.2f} alone, {np.median(followed):.2f} followed: {added:+.0%}"
    lines = [
        ["Lag of a probed row, s", _spread(training.ages)],
        ["`lag_seconds`", _spread(training.stated)],
        ["Source's CPU a step, ms", cpu],
    ]
    return report.table(["Workload M", ""], lines)


def _spread(seconds: list[float]) -> str:
    return f"median {np.median(seconds):.2f}, most {max(seconds):.2f}"


def reads(turns: int) -> str:
    """Memory is what a process gains over its empty self, when the table appears."""
    with ExitStack() as stack:
        source = stack.enter_context(server()).client
        table = source.sparse_table("filling", dim=reading.DIM, optimizer={"type": "adagrad"})
        for ids, weights in reading.chunks():
            table.assign(ids, weights)
        pulls, sizes = {}, {}
        for dtype, tolerance in ("float32", 0), ("int8", 1 / 250):
            flags = {"follow": source.url, "follow_tables": dtype, "follow_dtype": dtype}
            replica, name = stack.enter_context(server(**flags)), f"Replica, {dtype}"
            empty = replica.process.memory_info().rss
            table.copy(dtype)
            catch_up(replica)
            pulls[name] = replica.client.table(dtype).pull
            reading.check(pulls[name], tolerance)
            sizes[name] = (replica.process.memory_info().rss - empty) / reading.ROWS

        command = [str(python_for("valkey_reads")), "-m", "benchmarks.contenders.valkey_reads"]
        pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        valkey: Any = stack.enter_context(subprocess.Popen(command, cwd=ROOT, **pipes))
        sizes["Valkey"] = float(valkey.stdout.readline())
        times: dict[str, list[float]] = {name: [] for name in sizes}
        for seed in range(turns):
            print(seed, file=valkey.stdin, flush=True)
            times["Valkey"] += json.loads(valkey.stdout.readline())
            for name, pull in pulls.items():
                times[name] += reading.turn(pull, seed)
    medians = {name: np.median(each) for name, each in times.items()}
    lines = [
        [
            *(name, f"{medians[name]:.2f}", f"{medians['Valkey'] / medians[name]:.1f}"),
            *(f"{sizes[name]:.0f}", f"{sizes[name] / sizes['Valkey']:.0%}"),
        ]
        for name in sizes
    ]
    headings = ["", "512 rows, ms", "Times as fast", "Resident bytes a row", "Of Valkey's"]
    return report.table(headings, lines)


def main() -> None:
    parts = {"following": following, "reads": reads}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--turns", type=int, default=15)
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    options = parser.parse_args()
    if "reads" in options.only and not shutil.which("valkey-server"):
        sys.exit("valkey-server is not on the PATH; conda-forge and Debian have it")
    print(f"On {report.machine()}:")
    for name in options.only:
        print(f"\n{parts[name](options.turns)}", flush=True)


if __name__ == "__main__":
    main()
