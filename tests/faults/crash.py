"""Kills a server at seeded moments, then checks every row and every checkpoint.

Meanwhile four clients push, and a fifth saves checkpoints and has the tables rewritten. With
--disk, all tables but one are on disk, with a small memory.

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
ON_DISK = {"type": "disk", "memory": "256KiB"}
MOMENTS = ["random", "snapshot", "recovery", "append", "round", "checkpoint", "rewrite"]
STILL = np.arange(200_000)  # a table that nobody trains, so that saves and rewrites take a while


def push_until_told(url, worker, seed, stop):
    """Pushes to an async and a sync table. Gives the sum of what was acknowledged."""
    data, sums, pushes = np.random.default_rng([seed, worker]), np.zeros(ROWS), 0
    with (
        ps.Client(url, worker=worker, timeout=300, connect_timeout=300) as client,
        client.barrier("round", workers=CLIENTS) as barrier,
    ):
        direct, twin, held = map(client.table, ("direct", "twin", "held"))
        while not stop.exists():
            for _ in range(3):
                ids = data.integers(0, ROWS, data.choice([1, 100, 20_000], p=[0.5, 0.4, 0.1]))
                amounts = data.integers(-3, 4, len(ids))
                grads = np.repeat(amounts[:, None], DIM, axis=1)
                with client.batch() as batch:
                    batch.push(direct, ids, grads)
                    batch.push(twin, ids, grads)
                    batch.push(held, ids, grads)
                np.add.at(sums, ids, amounts)
                pushes += 1
            barrier.wait()
    return sums, pushes


def operate_until_told(url, folder, stop):
    """Saves and rewrites in turn. Gives how many of each were acknowledged."""
    with ps.Client(url, timeout=300, connect_timeout=300) as client:
        direct, still, count = client.table("direct"), client.table("still"), 0
        while not stop.exists():
            client.save_checkpoint(f"c{count}", base=f"c{count - 1}" if count % 3 else None)
            saved = ps.read_checkpoint(folder / "data/checkpoints" / f"c{count}")
            # Every batch pushes the same to both, so they differ unless it is of one instant.
            assert_array_equal(by_id(saved["direct"]), by_id(saved["twin"]))
            assert_array_equal(by_id(saved["still"], len(STILL))[:, 0], STILL)
            for old in range(count - 1, count - 4, -1) if count and count % 3 == 0 else ():
                client.delete_checkpoint(f"c{old}")
            count += 1
            if count % 2:  # Otherwise no delta would be smaller than its base.
                continue
            (folder / "rewriting").touch()
            is_on = count % 4 == 2
            still.update(optimizer={"type": "adam" if is_on else "adagrad"})
            direct.update(eviction={"ttl_seconds": 1e6 if is_on else None}, shards=2 + is_on)
            (folder / "rewriting").unlink()
            assert still.config["optimizer"]["type"] == ("adam" if is_on else "adagrad")
    return count, count // 2 * 2


def by_id(table, size=ROWS):
    values = np.zeros((size, table.values.shape[1]))
    values[table.ids] = table.values
    return values


def unfinished_checkpoints(folder):
    return [path for path in folder.glob("checkpoints/*") if not (path / "manifest.json").exists()]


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
                if reached:  # at any stage of it
                    time.sleep(chance.uniform(0, 0.1))
                    reached = len(list(folder.glob("generation-*"))) > 1
            elif moment == "append":  # a large record, caught as it grows
                size, before = log_size(folder), size
                reached = size > before + 100_000
            elif moment == "round":
                stats = http.get("/v1/tables/round").json().get("stats", {})
                reached = 0 < len(stats.get("awaited", [])) < CLIENTS
            elif moment == "checkpoint":
                reached = bool(unfinished_checkpoints(folder))
            elif moment == "rewrite":
                time.sleep(chance.uniform(0, 0.03))
                reached = (folder.parent / "rewriting").exists()
            else:
                break
            if reached:
                return moment
    return "random"


def run(folder, kills, seed, disk=False):
    chance, report, data, stop = random.Random(seed), Counter(), folder / "data", folder / "stop"
    context = multiprocessing.get_context("spawn")
    server = Server(data_dir=data, snapshot_after="60MB")
    server.forks = True  # Otherwise most of the time would go to imports.
    with (
        server,
        ProcessPoolExecutor(CLIENTS + 1, context) as pool,
    ):
        with ps.Client(server.url) as client:
            storage = ON_DISK if disk else {"type": "memory"}
            sync = {"mode": "sync", "barrier": "round", "reduce": "sum"}
            client.barrier("round", workers=CLIENTS)
            client.sparse_table("direct", storage=storage, **CONFIG)
            client.sparse_table("twin", **CONFIG)
            client.sparse_table("held", storage=storage, **sync, **CONFIG)
            still = client.sparse_table(
                "still", dim=8, optimizer={"type": "adagrad"}, storage=storage
            )
            still.assign(STILL, np.repeat(STILL[:, None], 8, axis=1))
        operator = pool.submit(operate_until_told, server.url, folder, stop)
        jobs = [pool.submit(push_until_told, server.url, n, seed, stop) for n in range(CLIENTS)]
        try:
            for kill in range(kills):
                moment = wait_for(MOMENTS[kill % len(MOMENTS)], server, data, chance)
                server.kill()
                report[f"kills: {moment}"] += 1
                server.launch()
                for job in (job for job in (operator, *jobs) if job.done()):
                    job.result()  # which raises, since none ends before it is told to
        finally:
            stop.touch()
        results = [job.result() for job in jobs]
        report["checkpoints"], report["rewrites"] = operator.result()
        server.restart()
        expected = np.repeat(sum(sums for sums, _ in results)[:, None], DIM, axis=1)
        with ps.Client(server.url) as client:
            for name in ("direct", "twin", "held"):
                assert_array_equal(client.table(name).pull(np.arange(ROWS)), expected)
            assert_array_equal(client.table("still").pull(STILL)[:, 7], STILL)
            until(lambda: not unfinished_checkpoints(data))
            report["rounds"] = client.table("round").stats()["round"]
    report["acknowledged pushes"] = sum(pushes for _, pushes in results)
    report["snapshots"] = json.loads((data / "current.json").read_text())["generation"]
    return dict(report)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--disk", action="store_true")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        print("every row is exact:", run(Path(scratch), **vars(options)))
