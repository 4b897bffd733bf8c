"""Saving, loading and recovering a large table, beside plain reads and writes of as many bytes."""

import argparse
import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import psutil

import paramserver as ps

from .memory import CONFIG, push_range, resident
from .workloads import DIM, WORKLOADS, spread_ids

_RECORD_SIZE = 144
_CHUNK = 16 << 20


def timed(work: Callable[..., object], *arguments: Any) -> float:
    start = time.perf_counter()
    work(*arguments)
    return time.perf_counter() - start


@contextmanager
def sampling(measure: Callable[[], float]) -> Iterator[list[float]]:
    samples: list[float] = []
    done = threading.Event()

    def sample() -> None:
        while not done.wait(0.02):
            samples.append(measure())

    thread = threading.Thread(target=sample)
    thread.start()
    try:
        yield samples
    finally:
        done.set()
        thread.join()


def plain_write(path: Path, size: int) -> None:
    chunk = memoryview(np.random.default_rng(0).bytes(_CHUNK))
    with path.open("wb", buffering=0) as file:
        for start in range(0, size, _CHUNK):
            file.write(chunk[: size - start])
        os.fsync(file.fileno())


def plain_read(path: Path) -> None:
    chunk = bytearray(_CHUNK)
    with path.open("rb", buffering=0) as file:
        while file.readinto(chunk):
            pass


def evict_from_cache(folder: Path) -> None:
    for path in filter(Path.is_file, folder.rglob("*")):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def checkpoints(folder: Path, rows: int) -> None:
    with ps.local(checkpoint_dir=folder) as client:
        table = client.sparse_table("table", **CONFIG)
        push_range(table, 0, rows)
        size, before = table.stats()["bytes"], resident()
        print(f"a table of {rows:,} rows, {size / 1e9:.2f} GB")

        for name in "abc":
            (folder / "plain").unlink(missing_ok=True)
            plain = timed(plain_write, folder / "plain", rows * _RECORD_SIZE)
            with sampling(resident) as memory:
                seconds = timed(client.save_checkpoint, name)
            print(
                f"save {seconds:.1f} s, {seconds / plain:.2f} times a plain write; extra memory "
                f"{(max(memory) - before) / size:.1%}"
            )
            if name != "c":
                client.delete_checkpoint(name)

        probe = spread_ids(np.arange(1, rows, 997))
        expected = table.pull(probe)
        evict_from_cache(folder)
        plain = timed(plain_read, folder / "plain")
        with sampling(resident) as memory:
            seconds = timed(client.load_checkpoint, "c")
        np.testing.assert_array_equal(client.table("table").pull(probe), expected)
        print(
            f"load over the live table {seconds:.1f} s, {seconds / plain:.1f} times a plain read; "
            f"extra memory {(max(memory) - before) / size:.1%}"
        )
        client.table("table").drop()
        evict_from_cache(folder)
        seconds = timed(client.load_checkpoint, "c")
        print(
            f"load into an empty server {seconds:.1f} s, {seconds / plain:.1f} times a plain read"
        )


def recovery(folder: Path, rows: int) -> None:
    flags: dict[str, Any] = {"data_dir": folder / "data", "checkpoint_dir": folder, "restore": "c"}
    start = time.perf_counter()
    with ps.local():
        empty = time.perf_counter() - start
    with ps.local(**flags) as client:
        table = client.table("table")
        # Nearly the longest log that there can be before the next snapshot.
        for _ in range(int(0.95 * rows * _RECORD_SIZE / (WORKLOADS["L"].ids * (8 + 4 * DIM)))):
            ids = spread_ids(np.random.default_rng().integers(0, rows, WORKLOADS["L"].ids))
            table.push(ids, np.ones((len(ids), DIM), np.float32))
        expected = table.pull(ids)
        psutil.Process().children()[0].kill()
    log = sum(path.stat().st_size for path in folder.glob("data/*/writes.log"))
    start = time.perf_counter()
    with ps.local(**flags) as client:
        seconds = time.perf_counter() - start
        np.testing.assert_array_equal(client.table("table").pull(ids), expected)
    print(
        f"recovery from the snapshot and {log / 1e9:.2f} GB of log: ready in {seconds:.1f} s "
        f"(an empty server: {empty:.1f} s)"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=14_000_000)
    rows = parser.parse_args().rows
    with TemporaryDirectory() as folder:
        checkpoints(Path(folder), rows)
        recovery(Path(folder), rows)


if __name__ == "__main__":
    main()
