"""What a resize costs a job that goes on training: its longest step, and the rows that move.

The model is M with larger tables: 26 of them, with Adagrad, and a dense tower.
"""

import argparse
import os
import subprocess
import sys
import threading
import time
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import psutil

import paramserver as ps
from paramserver.protocol.layout import Layout
from paramserver.transport.processes import free_port

from . import report
from .memory import CONFIG, push_range
from .workloads import DIM, WORKLOADS, Rows, spread_ids

_COMMAND = [sys.executable, "-m", "paramserver.app"]
_TOWER, _USUAL_SECONDS, _SAMPLE = 500_000, 10, 1_000_000


class Trainer(threading.Thread):
    """Steps as fast as it can, and notes how long each takes."""

    def __init__(self, url: str, sizes: Rows) -> None:
        super().__init__(daemon=True)
        self._url, self._sizes, self.is_done = url, sizes, False
        self._seconds: list[float] = []

    def run(self) -> None:
        random, count = np.random.default_rng(0), WORKLOADS["M"].ids
        grads, dense = np.ones((count, DIM), np.float32), np.ones(_TOWER, np.float32)
        with ps.Client(self._url) as client:
            tables = [client.table(f"table{n}", "sparse") for n in range(len(self._sizes))]
            tower = client.table("tower", "dense")
            while not self.is_done:
                ids = [spread_ids(random.integers(0, size, count)) for size in self._sizes]
                start = time.perf_counter()
                with client.batch() as batch:
                    for table, own in zip(tables, ids, strict=True):
                        batch.push(table, own, grads)
                    batch.push(tower, dense)
                    for table, own in zip(tables, ids, strict=True):
                        batch.pull(table, own)
                    batch.pull(tower)
                self._seconds.append(time.perf_counter() - start)

    def steps(self) -> list[float]:
        """Since the last call, with the one that is under way."""
        count = len(self._seconds)
        while len(self._seconds) == count:
            if not self.is_alive():
                raise AssertionError("the trainer failed")
            time.sleep(0.01)
        taken = self._seconds[:]
        del self._seconds[: len(taken)]
        return taken


def _serve(stack: ExitStack, url: str, *flags: str) -> psutil.Process:
    command = [*_COMMAND, "serve", f"--port={url.rpartition(':')[2]}", "--log-level=error", *flags]
    process = stack.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE))
    stack.callback(process.kill)
    assert process.stdout is not None
    process.stdout.readline()
    return psutil.Process(process.pid)


def _owners(client: ps.Client) -> Any:
    """The server of each of many ids."""
    info: Any = client.info()
    layout = Layout(info["peers"], info["placement"])
    ids = spread_ids(np.arange(_SAMPLE)).astype(np.uint64)
    return np.array(layout.entries)[layout.share.owners(ids)]


def _rows(tables: Sequence[ps.SparseTable[Any]]) -> Rows:
    each = [[own["rows"] for own in table.stats()["servers"]] for table in tables]
    return np.array(each).sum(axis=0)  # type: ignore[no-any-return]


def _resize(
    client: ps.Client, tables: Sequence[ps.SparseTable[Any]], trainer: Trainer, target: list[str]
) -> list[str]:
    before, rows = _owners(client), _rows(tables)
    trainer.steps()
    time.sleep(_USUAL_SECONDS)
    usual, start = trainer.steps(), time.perf_counter()
    command = [*_COMMAND, "resize", ",".join(target), "--url", target[0]]
    subprocess.run(command, check=True, capture_output=True)
    seconds, during, after = time.perf_counter() - start, trainer.steps(), _rows(tables)
    if after.sum() != rows.sum():
        raise AssertionError("rows were lost")
    return [
        f"{len(rows)} to {len(after)}",
        f"{1e3 * max(during):.0f}",
        f"{1e3 * max(usual):.0f}",
        f"{np.mean(usual) / np.mean(during):.0%}",
        f"{(before != _owners(client)).mean():.1%}",
        f"{np.abs(after / after.mean() - 1).max():.1%}",
        f"{seconds:.0f}",
    ]


def _refill(
    tables: Sequence[ps.SparseTable[Any]], sizes: Rows, sources: Sequence[psutil.Process]
) -> str:
    """With half as many rows again, each of three servers has as many as each of two had."""
    resident, rows = [each.memory_info().rss for each in sources], _rows(tables)[:2].sum()
    for table, size in zip(tables, sizes, strict=True):
        push_range(table, size, size + size // 2)
    grown = sum(each.memory_info().rss for each in sources) - sum(resident)
    new = _rows(tables)[:2].sum() - rows
    for table, size in zip(tables, sizes, strict=True):
        for start in range(size, size + size // 2, _SAMPLE):
            table.delete(spread_ids(np.arange(start, min(start + _SAMPLE, size + size // 2))))
    return (
        f"With 3 servers, the first two took {new:,} new rows. "
        f"They grew by {grown / 2**20:.0f} MiB, from {sum(resident) / 2**20:.0f}."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_500_000, help="The most that a table has.")
    parser.add_argument("--logged", action="store_true", help="Give the servers a --data-dir.")
    options = parser.parse_args()
    sizes = WORKLOADS["M"]._replace(rows=options.rows).sizes
    urls = [f"http://127.0.0.1:{free_port()}" for _ in range(3)]
    with TemporaryDirectory() as folder, ExitStack() as stack:
        flags = [[f"--peers={','.join(urls[:2])}", f"--rank={n}"] for n in (0, 1)] + [["--spare"]]
        for n, own in enumerate(flags if options.logged else ()):
            own += [f"--data-dir={Path(folder, str(n))}", f"--checkpoint-dir={folder}/saved"]
        servers = [_serve(stack, url, *own) for url, own in zip(urls, flags, strict=True)]
        client = stack.enter_context(ps.Client(urls[0]))
        tables = [client.sparse_table(f"table{n}", **CONFIG) for n in range(len(sizes))]
        client.dense_table("tower", size=_TOWER, optimizer={"type": "adam"})
        for table, size in zip(tables, sizes, strict=True):
            push_range(table, 0, size)
        nbytes = sum(table.stats()["bytes"] for table in tables)
        (trainer := Trainer(urls[0], sizes)).start()
        lines = [_resize(client, tables, trainer, urls)]
        refilled = _refill(tables, sizes, servers[:2])
        lines.append(_resize(client, tables, trainer, urls[:2]))
        trainer.is_done = True
        trainer.join()
    headings = ["Servers", "Longest step, ms", "With no resize", "Throughput kept", "Rows moved"]
    headings += ["Furthest from even", "Time, s"]
    print(f"{sizes.sum():,} rows, {nbytes / 1e9:.2f} GB, on {report.machine()}.")
    print(f"The load average was {os.getloadavg()[1]:.1f}.\n")
    print(f"{report.table(headings, lines)}\n\n{refilled}")


if __name__ == "__main__":
    main()
