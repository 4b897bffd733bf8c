"""Timing writes before and during a save. It needs only numpy and psutil, as peers run it too."""

import json
import multiprocessing
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
import psutil
from numpy.typing import NDArray

Write = Callable[[NDArray[np.int64]], object]

_WRITERS, _IDS = 2, 4096
_SECONDS_WITHOUT = 4.0


def measure(
    connect: Callable[[], Write], save: Callable[[], object], server: psutil.Process, rows: int
) -> None:
    """Print one save's figures as JSON. Each writer calls `connect`, and then never rests."""
    with _writing(connect, rows) as writes, ThreadPoolExecutor(1) as pool:
        time.sleep(1)
        warm = time.monotonic()
        time.sleep(_SECONDS_WITHOUT)
        before = peak = _memory(server)
        start, saving = time.monotonic(), pool.submit(save)
        while not saving.done():
            time.sleep(0.1)
            peak = max(peak, _memory(server))
        end = time.monotonic()
        saving.result()
    began, ended = np.array(writes).T
    without, during = (began > warm) & (ended < start), (ended >= start) & (began < end)
    figures = {
        "longest": 1e3 * (ended - began)[during].max(),
        "usual": 1e3 * (ended - began)[without].max(),
        "share": during.sum() / (end - start) / (without.sum() / (start - warm)),
        "growth": peak / before - 1,
        "seconds": end - start,
    }
    print(json.dumps(figures))


@contextmanager
def _writing(connect: Callable[[], Write], rows: int) -> Iterator[list[tuple[float, float]]]:
    """Afterwards, the list has the start and the end of every write."""
    context = multiprocessing.get_context("spawn")
    ready, stop, results = context.Barrier(_WRITERS + 1), context.Event(), context.Queue()
    for _ in range(_WRITERS):
        arguments = connect, rows, ready, stop, results
        context.Process(target=_write, args=arguments, daemon=True).start()
    writes: list[tuple[float, float]] = []
    try:
        ready.wait(60)
        yield writes
    finally:
        stop.set()
    for _ in range(_WRITERS):
        writes += results.get(timeout=60)


def _write(connect: Callable[[], Write], rows: int, ready: Any, stop: Any, results: Any) -> None:
    write, random, writes = connect(), np.random.default_rng(), []
    ready.wait(60)
    while not stop.is_set():
        numbers, start = random.integers(0, rows, _IDS), time.monotonic()
        write(numbers)
        writes.append((start, time.monotonic()))
    results.put(writes)


def _memory(server: psutil.Process) -> int:
    """Resident bytes, and those that a forked child no longer shares with it."""
    total: int = server.memory_info().rss
    for child in server.children():
        with suppress(psutil.Error):
            total += child.memory_full_info().uss
    return total
