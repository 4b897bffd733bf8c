"""A table on disk, with a tenth of its rows in memory: beside one in memory, and beside RocksDB."""

import argparse
import multiprocessing
import os
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from pathlib import Path
from tempfile import TemporaryDirectory, gettempdir

import httpx
import numpy as np
import psutil

import paramserver as ps
from tests.helpers import Server

from . import report
from .disk_rocksdb import RocksTable
from .disk_workload import ROW_BYTES, STEP_IDS, Table, Training, resident, size_of
from .workloads import Rows

Draw = Callable[[], Rows]

_SHARE_IN_MEMORY, _EXPONENT = 0.1, 1.1
_STEPS_A_TURN = 25
_WARM, _DROPPED = "warm", "dropped"


@dataclass
class Side:
    """A contender, its files, and the process that does its work."""

    training: Training
    folder: Path
    process: psutil.Process
    files: str = "rows/*"  # that hold its rows
    peak_size: int = 0
    times: list[float] = field(default_factory=list)
    cpu: float = 0.0
    bytes_read: int = 0  # from the disk itself, which shows how warm the pages were

    def run(self, draw: Draw, steps: int, pages: str = _WARM) -> None:
        before, between = sum(self.process.cpu_times()[:2]), 0.0
        self.bytes_read -= self.process.io_counters().read_bytes
        for _ in range(steps):
            start = time.thread_time()
            step = self.training.next_step(draw())
            self.peak_size = max(self.peak_size, size_of(self.folder, self.files))
            if pages == _DROPPED:
                self._drop_pages()
            between += time.thread_time() - start
            start = time.perf_counter()
            self.training.contender.step(*step)
            self.times.append(time.perf_counter() - start)
        self.bytes_read += self.process.io_counters().read_bytes
        is_here = self.process.pid == os.getpid()
        self.cpu += sum(self.process.cpu_times()[:2]) - before - between * is_here

    def take_figures(self) -> list[float]:
        """Of the steps since the last call, in ms: the median, the mean, and the CPU time."""
        figures = np.median(self.times), np.mean(self.times), self.cpu / len(self.times)
        self.times, self.cpu, self.bytes_read = [], 0.0, 0
        return [1e3 * float(each) for each in figures]

    def warm_pages(self) -> None:
        for path in self.folder.glob(self.files):
            with suppress(FileNotFoundError), path.open("rb") as file:
                while file.read(1 << 20):
                    pass

    def _drop_pages(self) -> None:
        """Dirty pages start for the disk, and go with a later call."""
        for path in self.folder.glob(self.files):
            with suppress(FileNotFoundError), path.open("rb") as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _draws(rows: int) -> dict[str, Draw]:
    random = np.random.default_rng(0)
    by_rank, shares = random.permutation(rows), np.cumsum(np.arange(1, rows + 1) ** -_EXPONENT)
    return {
        "Zipf": lambda: by_rank[shares.searchsorted(shares[-1] * random.random(STEP_IDS))],
        # As in the other benchmarks: ranks beyond the table wrap around, and land anywhere.
        "Zipf, wrapped": lambda: by_rank[(random.zipf(_EXPONENT, STEP_IDS) - 1) % rows],
        "Uniform": lambda: random.integers(rows, size=STEP_IDS),
    }


def _probe_health(url: str, parent: Connection) -> None:
    times = []
    with httpx.Client(base_url=url, trust_env=False) as http:
        parent.send("ready")
        while not parent.poll(0.02):
            times.append(http.get("/healthz").raise_for_status().elapsed.total_seconds())
    parent.send(times)


@contextmanager
def _health_probed(url: str, figures: dict[str, float], pages: str) -> Iterator[None]:
    context = multiprocessing.get_context("spawn")
    own, other = context.Pipe()
    (prober := context.Process(target=_probe_health, args=(url, other), daemon=True)).start()
    other.close()
    own.recv()
    yield
    own.send("stop")
    worst = 1e3 * float(np.percentile(own.recv(), 99))
    figures[f"`/healthz` under uniform steps, pages {pages}: 99th percentile in ms"] = worst
    prober.join()


def _served(stack: ExitStack, folder: Path, rows: int, memory: int | None) -> tuple[Server, Side]:
    """Each table has a server of its own, so that it pays only for its own snapshots."""
    server = stack.enter_context(Server(data_dir=folder))
    table = Table(stack.enter_context(ps.Client(server.url, timeout=300)), "table", memory)
    return server, Side(Training(table, rows), folder, psutil.Process(server.process.pid))


def _resident_when_warm(url: str, process: psutil.Process) -> int:
    """After a small table has come and gone. Any server keeps the buffers of its requests."""
    with ps.Client(url) as client:
        table = Table(client, "warm-up", memory=1 << 20)
        Training(table, 16 * STEP_IDS).fill()
        table.handle.drop()
    return resident(process)[0]


def _line(*cells: str, ours: Side, other: Side, is_faster: bool) -> list[str]:
    read = " / ".join(f"{side.bytes_read / len(side.times) / 1e6:.1f}" for side in (ours, other))
    pairs = list(zip(ours.take_figures(), other.take_figures(), strict=True))
    line = [*cells, *(f"{a:.3g} / {b:.3g} ({b / a if is_faster else a / b:.2f})" for a, b in pairs)]
    line.append(read)
    print(*line, sep=" | ", flush=True)
    return line


def _beside_memory(ours: Side, near: Side, draws: dict[str, Draw], steps: int) -> list[list[str]]:
    lines = []
    for pages in (_WARM, _DROPPED):
        for name in ("Zipf", "Zipf, wrapped"):
            ours.warm_pages()
            ours.run(draws[name], steps)  # until the cache holds the hot rows
            ours.take_figures()
            for _ in range(max(1, steps // _STEPS_A_TURN // (1 if pages == _WARM else 4))):
                ours.run(draws[name], _STEPS_A_TURN, pages)
                near.run(draws[name], _STEPS_A_TURN)
            lines.append(_line(name, pages, ours=ours, other=near, is_faster=False))
    return lines


def _beside_rocksdb(
    ours: Side, rocks: Side, url: str, draw: Draw, steps: int, figures: dict[str, float]
) -> list[list[str]]:
    """In one turn each, since both go on writing in the background."""
    lines = []
    for pages, count in (_WARM, steps), (_DROPPED, steps // 4):
        ours.warm_pages()
        with _health_probed(url, figures, pages):
            ours.run(draw, count, pages)
        rocks.warm_pages()
        rocks.run(draw, count, pages)
        lines.append(_line("Uniform", pages, ours=ours, other=rocks, is_faster=True))
    return lines


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=2_000_000)
    parser.add_argument("--steps", type=int, default=300, help="for each figure with warm pages")
    parser.add_argument("--under", default=gettempdir(), help="a folder on the disk to measure")
    options = parser.parse_args()
    rows, steps, size = options.rows, options.steps, options.rows * ROW_BYTES
    memory, draws = int(_SHARE_IN_MEMORY * size), _draws(rows)
    figures: dict[str, float] = {}
    with ExitStack() as stack:
        folder = Path(stack.enter_context(TemporaryDirectory(dir=options.under)))
        server, ours = _served(stack, folder / "disk", rows, memory)
        empty = _resident_when_warm(server.url, ours.process)
        ours.training.fill()
        # Twice as many writes as rows, so that the files have reached their lasting size.
        ours.run(draws["Uniform"], 2 * rows // STEP_IDS)
        now, most = ((each - empty - memory) / rows for each in resident(ours.process))
        figures["Resident MiB before the table"] = empty / 2**20
        figures["Resident bytes a row, beyond that and the memory given"] = now
        figures["The same at its peak"] = most

        with ExitStack() as own:
            near = _served(own, folder / "memory", rows, None)[1]
            near.training.fill()
            zipf = _beside_memory(ours, near, draws, steps)
            near.training.verify(every=16)

        table = RocksTable(folder / "rocksdb", memory)
        rocks = Side(Training(table, rows), folder / "rocksdb", psutil.Process(), "*.sst")
        rocks.training.fill()
        table.database.compact_range(None, None)  # It starts with no work left over.
        uniform = _beside_rocksdb(ours, rocks, server.url, draws["Uniform"], steps, figures)
        rocks.training.verify(every=16)
        table.database.close()

        server.kill()
        figures["Row files at their largest, over the rows' bytes"] = ours.peak_size / size
        snapshot = min(ours.folder.glob("generation-*"))
        figures["The snapshot, over the rows' bytes"] = size_of(snapshot, "**/*.safetensors") / size
        figures["Log to replay, in MB"] = size_of(ours.folder, "generation-*/*.log") / 1e6
        start = time.monotonic()
        server.start()
        figures["A start after SIGKILL, in s"] = time.monotonic() - start
        ours.training.verify()

    headings = ["Ids", "Pages", "Median", "Mean", "CPU time", "MB read from disk"]
    print(f"\n{rows:,} rows, on {report.machine()}")
    print(
        "\nms a step on disk / in memory (times as long)\n", report.table(headings, zipf), sep="\n"
    )
    print(
        "\nms a step on disk / in RocksDB (times as fast)\n",
        report.table(headings, uniform),
        sep="\n",
    )
    print("", report.figures(figures), sep="\n")


if __name__ == "__main__":
    main()
