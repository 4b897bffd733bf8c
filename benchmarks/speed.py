"""Time per step, beside the peers. Contenders take turns, so that noise falls on all alike."""

import argparse
import json
import statistics
import subprocess
import sys
import time
from collections import defaultdict
from contextlib import ExitStack

PEER = "torch RPC"
PLAIN = "paramserver, one batch a step"
LOGGED = "paramserver, one batch a step, --data-dir"
CONTENDERS = {
    PLAIN: ["ours"],
    LOGGED: ["ours", "--data-dir"],
    "paramserver, separate push and pull": ["ours", "--separate"],
    "paramserver, one batch, httpx's stock transport": ["ours", "--stock-transport"],
    PEER: ["torch_rpc"],
    "bare socket": ["bare_socket"],
}


def _start(module: str, *flags: str) -> "subprocess.Popen[str]":
    command = [
        sys.executable,
        "-W",
        "ignore::UserWarning",
        "-m",
        f"benchmarks.contenders.{module}",
        *flags,
    ]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


def _ask(process: "subprocess.Popen[str]", command: str | None = None) -> str:
    assert process.stdin is not None
    assert process.stdout is not None
    if command:
        print(command, file=process.stdin, flush=True)
    return process.stdout.readline() or sys.exit(f"{process.args!r} ended early")


def measure(
    names: list[str], workloads: str, rounds: int, seconds: float
) -> dict[tuple[str, str], list[float]]:
    """The milliseconds of each step of each contender on each workload."""
    samples: dict[tuple[str, str], list[float]] = defaultdict(list)
    with ExitStack() as stack:
        processes = {name: stack.enter_context(_start(*CONTENDERS[name])) for name in names}
        for process in processes.values():
            _ask(process)
        for _ in range(rounds):
            for workload in workloads:
                for name, process in processes.items():
                    samples[name, workload] += json.loads(_ask(process, f"{workload} {seconds}"))
                    if name == LOGGED:
                        time.sleep(1)  # Its background syncing must not slow the next one.
        for name, process in processes.items():
            process.communicate()
            if process.returncode:
                sys.exit(f"{name} failed its check")
    return samples


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", default="SLDT")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=0.6, help="for each turn")
    parser.add_argument("--only", nargs="+", default=[""], help="parts of contenders' names")
    options = parser.parse_args()
    names = [name for name in CONTENDERS if any(part in name for part in options.only)]
    samples = measure(names, options.workloads, options.rounds, options.seconds)
    medians = {key: statistics.median(times) for key, times in samples.items()}

    print(f"| ms a step (times as fast as {PEER}) | {' | '.join(options.workloads)} |")
    print("|---" * (len(options.workloads) + 1) + "|")
    for name in names:
        cells = []
        for workload in options.workloads:
            own, peer = medians[name, workload], medians.get((PEER, workload))
            cells.append(f"{own:.3g}" + (f" ({peer / own:.1f})" if peer and name != PEER else ""))
        print(f"| {name} | {' | '.join(cells)} |")

    if {PLAIN, LOGGED} <= set(names):
        # The mean has the pauses for snapshots in it, and the median does not.
        for average in (statistics.median, statistics.mean):
            ratios = {
                w: average(samples[LOGGED, w]) / average(samples[PLAIN, w])
                for w in options.workloads
            }
            added = ", ".join(f"{workload} {ratio - 1:+.0%}" for workload, ratio in ratios.items())
            print(f"the log adds to the {average.__name__}: {added}")


if __name__ == "__main__":
    main()
