"""Train a table that is larger than this machine's memory, kill its server, and check every row."""

import argparse
import shutil
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory, gettempdir

import numpy as np
import psutil

import paramserver as ps
from tests.helpers import Server

from .disk_workload import ROW_BYTES, STEP_IDS, Table, Training, resident, size_of

_MEMORY = 1 << 30


@contextmanager
def _timed(what: str, server: Server, folder: Path) -> Iterator[None]:
    start = time.monotonic()
    yield
    now, most = resident(psutil.Process(server.process.pid))
    print(
        f"{what}: {time.monotonic() - start:.0f} s; {now / 2**30:.2f} GiB resident, and "
        f"{most / 2**30:.2f} at most; {size_of(folder, 'rows/*') / 2**30:.1f} GiB of row files",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    larger = round(1.1 * psutil.virtual_memory().total / ROW_BYTES, -6)
    parser.add_argument("--rows", type=int, default=int(larger))
    parser.add_argument("--steps", type=int, default=200, help="before the kill, and after it")
    parser.add_argument("--under", default=gettempdir(), help="a folder on a disk with room")
    options = parser.parse_args()
    rows, random = options.rows, np.random.default_rng(0)
    if (needed := 1.4 * rows * ROW_BYTES) > shutil.disk_usage(options.under).free:
        sys.exit(f"{options.under} needs {needed / 1e9:.0f} GB free; name another with --under")
    print(f"{rows:,} rows are {rows * ROW_BYTES / 2**30:.1f} GiB, and get {_MEMORY >> 30} GiB")
    with (
        TemporaryDirectory(dir=options.under) as name,
        Server(data_dir=name) as server,
        ps.Client(server.url, timeout=600) as client,
    ):
        folder, training = Path(name), Training(Table(client, "large", _MEMORY), rows)

        def train() -> None:
            with _timed(f"{options.steps} steps of uniform ids", server, folder):
                for _ in range(options.steps):
                    step = training.next_step(random.integers(rows, size=STEP_IDS))
                    training.contender.step(*step)

        with _timed("a first push to every row", server, folder):
            training.fill()
        train()
        server.kill()
        log = size_of(folder, "generation-*/*.log")
        with _timed(f"a start after SIGKILL, with {log / 2**30:.1f} GiB of log", server, folder):
            server.start()
        train()
        with _timed("every row's weights were right", server, folder):
            training.verify()


if __name__ == "__main__":
    main()
