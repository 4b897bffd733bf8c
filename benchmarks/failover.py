"""What a standby costs, and how long a push waits when a primary is lost.

It needs etcd, ip and nft.
"""

import argparse
import multiprocessing
import statistics
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

import paramserver as ps
from tests.faults.failover_hosts import TOKEN, Hosts, ask, isolate
from tests.helpers import until

from . import speed
from .contenders.ours import open_table
from .report import machine, table
from .workloads import DIM, ROWS, WORKLOADS, spread_ids

_STEP_SECONDS = 0.2  # of training before a fault, and after it


class _Pusher:
    """Pushes ones for the ids of a workload, and then checks that each push counted once."""

    def __init__(self, client: ps.Client, name: str, workload: str) -> None:
        self._table, self._size = (
            open_table(client, name, DIM, range(ROWS)),
            WORKLOADS[workload].ids,
        )
        self._counts, self._random = np.zeros(ROWS), np.random.default_rng(0)
        self._grads = np.ones((self._size, DIM), np.float32)
        self.seconds: list[float] = []

    def push_until(self, is_done: Callable[[], bool]) -> None:
        while not is_done():
            rows = self._random.choice(ROWS, self._size, replace=False)
            ids, start = spread_ids(rows), time.perf_counter()
            self._table.push(ids, self._grads)
            self.seconds.append(time.perf_counter() - start)
            self._counts[rows] += 1
        squares = self._table.inspect(spread_ids(np.arange(ROWS)))["state_sum"]
        np.testing.assert_array_equal(squares[:, 0], self._counts)

    def longest_in(self, action: Callable[[], object]) -> float:
        """The longest push from the start of the action until pushes go on after its end."""
        first = len(self.seconds)
        action()
        last = len(self.seconds)
        until(lambda: len(self.seconds) > last + 1, 60)
        time.sleep(_STEP_SECONDS)
        return max(self.seconds[first:])


@contextmanager
def _switched(primary: Any) -> Iterator[None]:
    status, reply = ask(primary.host, "/v1/switchover", {"to": primary.other.number}, seconds=30)
    assert status == 200, reply
    yield


_FAULTS: dict[str, Callable[[Any], AbstractContextManager[None]]] = {
    "killed": lambda primary: primary.stopped(),
    "frozen": lambda primary: primary.frozen(),
    "cut off": lambda primary: primary.cut("10.77.0.0/24"),
    "switched over": _switched,
}


def _in_step(pair: Any) -> Any:
    while (primary := pair.primary()) is None:
        time.sleep(0.1)
    return primary


def longest_pushes(hosts: Any, times: int) -> None:
    (pair,), stop, rows, returns = hosts.pairs, threading.Event(), [], []
    with ps.Client(hosts.urls[0], token=TOKEN) as client, ThreadPoolExecutor(1) as pool:
        pusher = _Pusher(client, "rows", "S")
        pushing = pool.submit(pusher.push_until, stop.is_set)
        try:
            for name, fault in _FAULTS.items():
                longest = []
                for _ in range(times):
                    primary = _in_step(pair)
                    time.sleep(_STEP_SECONDS)
                    with ExitStack() as stack:
                        strike = partial(stack.enter_context, fault(primary))
                        longest.append(pusher.longest_in(strike))
                    returns.append(pusher.longest_in(lambda: _in_step(pair)))
                    assert _in_step(pair) is primary.other
                rows.append([f"The primary is {name}", *_spread(longest)])
        finally:
            stop.set()
        pushing.result()
    rows.append(["The old primary returns, and catches up", *_spread(returns)])
    print(table(["The longest push, in s", "Median", "Most"], rows), end="\n\n")


def _spread(seconds: list[float]) -> list[str]:
    return [f"{statistics.median(seconds):.2f}", f"{max(seconds):.2f}"]


def cost(rounds: int) -> None:
    ways = {"S": speed.BATCH, "M": speed.MANY}
    plan = {way + kept: [w] for w, way in ways.items() for kept in (speed.LOGGED, speed.PAIRED)}
    times, rows = speed.measure(plan, rounds), []
    for workload, way in ways.items():
        alone, paired = (times[way + kept][workload] for kept in (speed.LOGGED, speed.PAIRED))
        rows.append([workload, f"{alone:.2f}", f"{paired:.2f}", f"{paired / alone:.2f}"])
    print(table(["ms a step", "`--data-dir`", "With a standby", "Ratio"], rows), end="\n\n")


def _push_for(url: str, name: str, workload: str, seconds: float) -> list[float]:
    with ps.Client(url, token=TOKEN) as client:
        pusher, end = _Pusher(client, name, workload), time.monotonic() + seconds
        pusher.push_until(lambda: time.monotonic() > end)
        return pusher.seconds


def full_load(hosts: Any, minutes: float) -> None:
    """Any failover, or any drop of the standby, would change the coordinator's record."""
    primary, (before,) = _in_step(hosts.pairs[0]), hosts.etcd.records()
    with ProcessPoolExecutor(4, multiprocessing.get_context("spawn")) as pool:
        jobs = [
            pool.submit(_push_for, primary.url, f"load{number}", workload, 60 * minutes)
            for number, workload in enumerate("SSSL")
        ]
        seconds = [each for job in jobs for each in job.result()]
    (after,) = hosts.etcd.records()
    print(
        f"{minutes:g} minutes of full load: {len(seconds):,} pushes, of which the longest took "
        f"{max(seconds):.2f} s. The coordinator's record "
        + ("never changed." if after == before else f"went from {before} to {after}.")
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parts = ["cost", "faults", "load"]
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts[:2])
    parser.add_argument("--times", type=int, default=5, help="How often each fault is made.")
    parser.add_argument("--rounds", type=int, default=10, help="Turns of each, for the cost.")
    parser.add_argument("--minutes", type=float, default=10, help="Of full load.")
    options = parser.parse_args()
    isolate()
    print(machine(), end="\n\n")
    if "cost" in options.parts:
        cost(options.rounds)
    if {"faults", "load"} & set(options.parts):
        with TemporaryDirectory() as folder, Hosts(Path(folder), ranks=1) as hosts:
            if "faults" in options.parts:
                longest_pushes(hosts, options.times)
            if "load" in options.parts:
                full_load(hosts, options.minutes)


if __name__ == "__main__":
    main()
