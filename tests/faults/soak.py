"""Many clients, stalled uploads and hang-ups: python -m tests.faults.soak --minutes 10"""

import argparse
import random
import socket
import struct
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import httpx
import numpy as np
import psutil
from numpy.testing import assert_array_equal

import paramserver as ps

from ..helpers import SUM, ZEROS, Server, document, in_processes, until

ROWS, DIM, PROCESSES = 50_000, 16, 4


def train(url, seed, deadline):
    """Returns how often it pushed each row, and the tower."""
    chance, pushed, steps = np.random.default_rng(seed), np.zeros(ROWS), 0
    with ps.Client(url) as client:
        rows, tower = client.table("rows"), client.table("tower")
        while time.time() < deadline:
            ids = chance.integers(
                0, ROWS, chance.choice([1, 100, 4000, 30_000], p=[0.4, 0.4, 0.19, 0.01])
            )
            with client.batch() as batch:
                batch.push(rows, ids, np.ones((len(ids), DIM), np.float32))
                batch.push(tower, np.ones(tower.size, np.float32))
                batch.pull(rows, ids)
            pushed += np.bincount(ids, minlength=ROWS)
            steps += 1
    return pushed, steps


def train_in_threads(url, first, count, deadline):
    with ThreadPoolExecutor(count) as pool:
        return list(pool.map(lambda seed: train(url, seed, deadline), range(first, first + count)))


def misbehave(port, seed, deadline):
    """None of these requests is a whole push, so none may count. Returns how many it made."""
    chance, count = random.Random(seed), 0
    ids = np.arange(20_000)
    push = document({"ids": ids, "grads": np.ones((len(ids), DIM), np.float32)})
    while time.time() < deadline:
        habit, count = chance.choice(["stall", "hang up", "reset", "leave a reply"]), count + 1
        op, body = ("pull", document({"ids": ids})) if habit == "leave a reply" else ("push", push)
        request = (
            f"POST /v1/tables/rows/{op}_sparse HTTP/1.1\r\nhost: localhost\r\n"
            f"content-type: application/x-safetensors\r\ncontent-length: {len(body)}\r\n\r\n"
        ).encode() + body
        cut = chance.randrange(1, chance.choice([150, len(request)]))
        with socket.create_connection(("127.0.0.1", port), 60) as connection:
            if habit == "reset":
                connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            with suppress(ConnectionError):
                connection.sendall(request if op == "pull" else request[:cut])
                if habit == "stall":
                    assert connection.recv(12) in (b"HTTP/1.1 408", b"HTTP/1.1 429")
        time.sleep(0.02)
    return count


def soak(seconds, clients=64):
    """Returns the server's resident MiB over time."""
    with Server(max_stall=2, max_in_flight="16MiB") as server, ps.Client(server.url) as client:
        rows = client.sparse_table("rows", dim=DIM, optimizer=SUM, initializer=ZEROS)
        tower = client.dense_table("tower", size=1000, optimizer=SUM)
        process, deadline, resident = psutil.Process(server.process.pid), time.time() + seconds, []
        files, each = process.num_fds(), clients // PROCESSES
        jobs = [(server.url, number * each, each, deadline) for number in range(PROCESSES)]
        with ThreadPoolExecutor(9) as pool:
            training = pool.submit(in_processes, train_in_threads, jobs)
            troubles = [pool.submit(misbehave, server.flags["port"], n, deadline) for n in range(8)]
            while time.time() < deadline:
                resident.append(process.memory_info().rss >> 20)
                time.sleep(seconds / 200)
        pushed, steps = map(sum, zip(*(r for part in training.result() for r in part), strict=True))
        assert steps > clients
        assert_array_equal(rows.pull(np.arange(ROWS)), np.repeat(pushed[:, None], DIM, axis=1))
        assert_array_equal(tower.pull(), steps)
        until(lambda: process.num_fds() <= files)
        metrics = httpx.get(f"{server.url}/metrics", trust_env=False).text
        assert "\nparamserver_in_flight_bytes 0.0" in metrics
        assert "\nparamserver_requests_under_way 0.0" in metrics
        assert 'status="500"' not in metrics
    broken = sum(trouble.result() for trouble in troubles)
    print(f"{steps:,} steps by {clients} clients are exact, beside {broken:,} broken requests")
    return resident


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=10)
    tenths = [
        int(np.median(part)) for part in np.array_split(soak(60 * parser.parse_args().minutes), 10)
    ]
    print(f"resident MiB in each tenth: {tenths}")
    assert max(tenths[5:]) <= 1.05 * max(tenths[1:3]), "memory grew"
