"""Kills a server at seeded moments while four clients push, then checks every row.

The test suite runs a few kills. For more: python -m tests.faults.crash --kills 200
"""

import argparse
import json
import multiprocessing
import random
import tempfile
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import httpx
import numpy as np
from numpy.testing import assert_array_equal

import paramserver as ps

from ..helpers import SUM, ZEROS, Server, until

CLIENTS, ROWS, DIM = 4, 20_000, 32
CONFIG = {"dim": DIM, "optimizer": SUM, "initializer": ZEROS}
MOMENTS = ["random", "snapshot", "recovery", "append", "round"]


def push_until_told(url, worker, seed, stop):
    """Pushes to an async and a sync table. Gives the sum of what was acknowledged."""
    data, sums, pushes = np.random.default_rng([seed, worker]), np.zeros(ROWS), 0
    with (
        ps.Client(url, worker=worker, timeout=300, connect_timeout=300) as client,
        client.barrier("round", workers=CLIENTS) as barrier,
    ):
        direct = client.sparse_table("direct", **CONFIG)
        held = client.sparse_table("held", mode="sync", barrier="round", reduce="sum", **CONFIG)
        while not stop.exists():
            for _ in range(3):
                ids = data.integers(0, ROWS, data.choice([1, 100, 20_000], p=[0.5, 0.4, 0.1]))
                amounts = data.integers(-3, 4, len(ids))
                grads = np.repeat(amounts[:, None], DIM, axis=1)
                with client.batch() as batch:
                    batch.push(direct, ids, grads)
                    batch.push(held, ids, grads)
                np.add.at(sums, ids, amounts)
                pushes += 1
            barrier.wait()
    return sums, pushes


def status(url):
    try:
        return httpx.get(f"{url}/readyz").status_code
    except httpx.TransportError:
        return None


def log_size(folder):
    try:
        return sum(path.stat().st_size for path in folder.glob("generation-*/writes.log"))
    except FileNotFoundError:
        return 0


def wait_for(moment, server, folder, chance):
    """Return at a good time to kill. Gives the moment that it turned out to be."""
    until(lambda: status(server.url) is not None, 120)
    if moment == "recovery" and status(server.url) == 503:
        return moment
    until(lambda: status(server.url) == 200, 120)
    time.sleep(chance.uniform(0.3, 1.5))
    deadline, size = time.monotonic() + 10, log_size(folder)
    with httpx.Client(base_url=server.url, timeout=60) as http:
        while time.monotonic() < deadline:
            if moment == "snapshot":
                reached = len(list(folder.glob("generation-*"))) > 1
            elif moment == "append":  # a large record, caught as it grows
                size, before = log_size(folder), size
                reached = size > before + 100_000
            elif moment == "round":
                stats = http.get("/v1/tables/round").json().get("stats", {})
                reached = 0 < len(stats.get("awaited", [])) < CLIENTS
            else:
                break
            if reached:
                return moment
    return "random"


def run(folder, kills, seed):
    chance, report, data, stop = random.Random(seed), Counter(), folder / "data", folder / "stop"
    context = multiprocessing.get_context("spawn")
    with (
        Server(data_dir=data, snapshot_after="60MB") as server,
        ProcessPoolExecutor(CLIENTS, context) as pool,
    ):
        jobs = [pool.submit(push_until_told, server.url, n, seed, stop) for n in range(CLIENTS)]
        try:
            for kill in range(kills):
                moment = wait_for(MOMENTS[kill % len(MOMENTS)], server, data, chance)
                server.kill()
                report[f"kills: {moment}"] += 1
                server.launch()
        finally:
            stop.touch()
        results = [job.result() for job in jobs]
        server.restart()
        expected = np.repeat(sum(sums for sums, _ in results)[:, None], DIM, axis=1)
        with ps.Client(server.url) as client:
            for name in ("direct", "held"):
                assert_array_equal(client.table(name).pull(np.arange(ROWS)), expected)
            report["rounds"] = client.table("round").stats()["round"]
    report["acknowledged pushes"] = sum(pushes for _, pushes in results)
    report["snapshots"] = json.loads((data / "current.json").read_text())["generation"]
    return dict(report)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        print("every row is exact:", run(Path(scratch), options.kills, options.seed))
