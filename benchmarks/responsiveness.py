"""How quickly /healthz answers while the server is busy."""

import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor
from tempfile import TemporaryDirectory
from typing import Any

import httpx
import numpy as np

import paramserver as ps

from .memory import CONFIG, push_range
from .workloads import DENSE_SIZE, DIM, WORKLOADS, spread_ids

_ROWS, _SECONDS = 5_000_000, 8


def _keep_busy(url: str, work: str) -> None:
    client, deadline = ps.Client(url), time.monotonic() + _SECONDS
    table, ids = client.table("dense" if work == "D" else "table"), np.arange(WORKLOADS["L"].ids)
    grads = np.ones(DENSE_SIZE if work == "D" else (len(ids), DIM), np.float32)
    while time.monotonic() < deadline:
        if work == "a checkpoint":
            client.save_checkpoint(f"at-{time.monotonic_ns()}")
            continue
        which = (
            []
            if work == "D"
            else [spread_ids(np.random.default_rng().integers(0, _ROWS, len(ids)))]
        )
        with client.batch() as batch:
            arguments: list[Any] = [*which, grads]
            batch.push(table, *arguments)
            batch.pull(table, *which)


def main() -> None:
    with (
        TemporaryDirectory() as folder,
        ps.local(data_dir=folder, keep_checkpoints=1) as client,
        httpx.Client(base_url=client.url, trust_env=False) as http,
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool,
    ):
        push_range(client.sparse_table("table", **CONFIG), 0, _ROWS)
        client.dense_table("dense", size=DENSE_SIZE, optimizer={"type": "sgd"})
        for work in ("L", "D", "a checkpoint"):
            job, times = pool.submit(_keep_busy, client.url, work), []
            while not job.done():
                times.append(http.get("/healthz").raise_for_status().elapsed.total_seconds() * 1e3)
                time.sleep(0.005)
            job.result()
            worst = np.percentile(times, [99, 100]).round()
            print(f"during {work}: {len(times)} calls; 99th percentile and most: {worst} ms")


if __name__ == "__main__":
    main()
