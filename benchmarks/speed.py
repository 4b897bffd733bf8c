"""Time per step. Contenders take turns, so that noise falls on all alike."""

import argparse
import json
import os
import statistics
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from importlib.util import find_spec
from signal import SIGCONT, SIGSTOP
from tempfile import TemporaryFile

import psutil

from .environments import ROOT, cut_off_from_the_network, package_at, python_for
from .workloads import WORKLOADS

BATCH, SEPARATE, ASYNC = "One batch a step", "Separate push and pull", "Async communicator"
PADDLE, PIPELINED, TORCH, RAY = "Paddle", "Paddle, pipelined", "torch RPC", "Ray actor"
BARE, LOGGED = "Bare socket", ", --data-dir"
PAIRED = f"{LOGGED} and a standby"
COLLECTION, SYNC = "EmbeddingCollection", "EmbeddingCollection, sync"
FBGEMM, PLAIN = "FBGEMM", "nn.Embedding(sparse=True)"
MANY, ONE = "client.batch()", "client.batch(), the same ids in one table"
CPU_ON_1, CPU_ON_4 = "The client's CPU, 1 server", "The client's CPU, 4 servers"
EARLIER, RELEASE = f"{BATCH}, earlier commit", "825f151"
ONE_TABLE = {
    BATCH: ["ours", "batch"],
    BATCH + LOGGED: ["ours", "batch", "--data-dir"],
    SEPARATE: ["ours", "separate"],
    SEPARATE + LOGGED: ["ours", "separate", "--data-dir"],
    f"{BATCH}, float16": ["ours", "batch", "--precision=float16"],
    f"{BATCH}, bfloat16": ["ours", "batch", "--precision=bfloat16"],
    PADDLE: ["paddle_server"],
    TORCH: ["torch_rpc"],
    RAY: ["ray_actor"],
    BARE: ["bare_socket"],
    ASYNC: ["ours", "async"],
    ASYNC + LOGGED: ["ours", "async", "--data-dir"],
    PIPELINED: ["paddle_server", "--pipelined"],
}
CONTENDERS = ONE_TABLE | {
    EARLIER: ["ours", "batch"],
    COLLECTION: ["our_collection", "half-async"],
    SYNC: ["our_collection", "sync"],
    FBGEMM: ["fbgemm"],
    PLAIN: ["fbgemm", "--plain"],
    MANY: ["our_batch"],
    MANY + LOGGED: ["our_batch", "--data-dir"],
    MANY + PAIRED: ["our_batch", "--data-dir", "--standbys"],
    BATCH + PAIRED: ["ours", "batch", "--data-dir", "--standbys"],
    ONE: ["our_batch", "--one-table"],
    CPU_ON_1: ["our_batch", "--cpu"],
    CPU_ON_4: ["our_batch", "--cpu", "--servers=4"],
}
Times = dict[str, dict[str, float]]  # median milliseconds, by contender and workload


class _Running:
    def __init__(self, name: str, stack: ExitStack, commit: str) -> None:
        self._name, (module, *flags) = name, CONTENDERS[name]
        path = [package_at(commit), ROOT] if name == EARLIER else [ROOT]
        self._log = stack.enter_context(TemporaryFile("w+"))  # noqa: SIM115
        self._process = subprocess.Popen(
            [python_for(module), "-m", f"benchmarks.contenders.{module}", *flags],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            text=True,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, path))},
        )
        stack.callback(self._finish)

    def read(self) -> str:
        assert self._process.stdout is not None
        return self._process.stdout.readline() or sys.exit(f"{self._name} ended early")

    def turn(self, workload: str) -> list[float]:
        self._signal(SIGCONT)
        print(workload, file=self._process.stdin, flush=True)
        times: list[float] = json.loads(self.read())
        if LOGGED in self._name:
            time.sleep(0.6)  # Its syncing must not slow the next one down.
        self.rest()
        return times

    def rest(self) -> None:
        """Paddle's queues poll all the time, which would be at the others' expense."""
        if self._name in (PADDLE, PIPELINED):
            self._signal(SIGSTOP)

    def _signal(self, number: int) -> None:
        with suppress(psutil.NoSuchProcess):
            own = psutil.Process(self._process.pid)
            for process in [own, *own.children(recursive=True)]:
                process.send_signal(number)

    def _finish(self) -> None:
        self._signal(SIGCONT)
        self._process.communicate()
        if self._process.returncode:
            self._log.seek(0)
            sys.exit(f"{self._name} failed:\n{self._log.read()[-3000:]}")


def measure(plan: Mapping[str, Sequence[str]], rounds: int, commit: str = RELEASE) -> Times:
    """`plan` has each contender's workloads. All verify their results at the end."""
    samples: dict[str, dict[str, list[float]]] = {name: defaultdict(list) for name in plan}
    with ExitStack() as stack:
        running = {name: _Running(name, stack, commit) for name in plan}
        for each in running.values():
            each.read()
            each.rest()
        for _ in range(rounds):
            for workload in WORKLOADS:
                for name in (name for name in plan if workload in plan[name]):
                    samples[name][workload] += running[name].turn(workload)
    return {
        name: {workload: statistics.median(times) for workload, times in own.items()}
        for name, own in samples.items()
    }


def prepare(names: Sequence[str]) -> None:
    if {COLLECTION, SYNC} & set(names) and find_spec("torch") is None:
        sys.exit(f"{COLLECTION} needs torch here: use `uv run --group dev --extra torch`")
    for name in names:
        python_for(CONTENDERS[name][0])
    cut_off_from_the_network()


def main() -> None:
    """Part of the benchmark, for trying a change out."""
    parser = argparse.ArgumentParser(description=__doc__)
    workloads = [name for name, workload in WORKLOADS.items() if workload.tables == 1]
    parser.add_argument("--workloads", nargs="+", choices=workloads, default=[*"SLDT"])
    parser.add_argument("--contenders", nargs="+", choices=ONE_TABLE, default=[BATCH, TORCH])
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    prepare(options.contenders)
    plan = dict.fromkeys(options.contenders, options.workloads)
    for name, times in measure(plan, options.rounds).items():
        print(f"{name:36}", *(f"{workload} {ms:<7.3g}" for workload, ms in times.items()))


if __name__ == "__main__":
    main()
