"""What metrics and hot-id tracking add to S.

Two servers would differ by more than that, so one server has them switched off and on by a signal.
"""

import os
import signal
import statistics
import subprocess
import sys
import time

import numpy as np

import paramserver as ps

from .memory import CONFIG, push_range
from .workloads import DIM, ROWS, WORKLOADS, draw, spread_ids

_PAIRS, _STEPS = 150, 30


def _serve() -> None:
    from paramserver.app.api.metrics import Metrics
    from paramserver.app.cli import main
    from paramserver.app.tables.activity import Activity

    hooks = {
        (cls, name): getattr(cls, name)
        for cls, name in [(Metrics, "observe"), (Activity, "pulled"), (Activity, "pushed")]
    }

    def switch(number: int, _: object) -> None:
        for (cls, name), real in hooks.items():
            setattr(cls, name, real if number == signal.SIGUSR1 else lambda *_: None)

    signal.signal(signal.SIGUSR1, switch)
    signal.signal(signal.SIGUSR2, switch)
    main()


def _compare(client: ps.Client, pid: int) -> None:
    table, random = client.sparse_table("table", **CONFIG), np.random.default_rng(0)
    push_range(table, 0, ROWS)
    grads, before = np.ones((WORKLOADS["S"].ids, DIM), np.float32), table.activity()["pushes"]

    def seconds(switch: int) -> float:
        batches = [spread_ids(draw(WORKLOADS["S"], random)) for _ in range(_STEPS + 1)]
        os.kill(pid, switch)
        client.info()
        start = time.perf_counter()
        for step in range(_STEPS):
            with client.batch() as batch:
                batch.push(table, batches[step], grads)
                batch.pull(table, batches[step + 1])
        return time.perf_counter() - start

    ratios = [seconds(signal.SIGUSR1) / seconds(signal.SIGUSR2) for _ in range(_PAIRS)]
    if table.activity()["pushes"] - before != _PAIRS * _STEPS:
        raise AssertionError("the switch did not work")
    error = 1.25 * statistics.stdev(ratios) / _PAIRS**0.5
    print(
        f"they add {statistics.median(ratios) - 1:.1%} to S, with a standard error of {error:.1%}"
    )


def main() -> None:
    command = [sys.executable, "-m", __spec__.name, "serve", "--port=0", "--until-stdin-closes"]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as server:
        assert server.stdout is not None
        with ps.Client(server.stdout.readline().split()[4]) as client:
            _compare(client, server.pid)


if __name__ == "__main__":
    _serve() if sys.argv[1:2] == ["serve"] else main()
