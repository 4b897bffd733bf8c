import asyncio
import os
import random
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx
import numpy as np
import pytest
from numpy.testing import assert_allclose

import paramserver as ps

from ..helpers import SGD, SUM, ZEROS, Server, in_processes, lossy, until

MODES = ["async", "half-async", "sync", "geo"]
ROWS = {"dim": 1, "optimizer": SGD, "initializer": ZEROS}


class Gate(httpx.HTTPTransport):
    """Records the paths of operations, and holds batches back while it is shut."""

    def __init__(self):
        super().__init__()
        self.paths, self.open = [], threading.Event()
        self.open.set()

    def handle_request(self, request):
        if request.method == "POST" and request.url.path != "/v1/tables":
            self.paths.append(request.url.path.rsplit("/")[-1])
        if request.url.path == "/v1/batch":
            assert self.open.wait(30)
        return super().handle_request(request)


@pytest.fixture
def gate():
    return Gate()


@pytest.fixture
def gated(url, gate):
    with ps.Client(url, worker=0, transport=gate) as client:
        yield client


@pytest.mark.parametrize("mode", MODES)
def test_one_loop_in_every_mode(gated, name, mode):
    bags = {"offsets": [0, 3, 3], "combiner": "mean"}
    with gated.communicator(mode, barrier={"name": f"{name}.round"}) as server:
        rows = server.sparse_table(name, padding_id=0, **ROWS)
        dense = server.dense_table(f"{name}.dense", size=2, optimizer=SGD)
        buffer = np.empty((2, 1), np.float32)
        for step in range(25):
            assert rows.pull([[1, 2]]).shape == (1, 2, 1)
            rows.prefetch([[1, 2]])
            buffer[:] = step
            rows.push([1, 1], buffer)
            rows.push([2, 3, 0], [[2], [9]], **bags)
            dense.push([1, 2])
            server.step()
        server.flush()
        assert rows.pull([1, 2, 0], **bags).tolist() == [[-312.5], [0]]
        assert dense.pull().tolist() == [-25, -50]
        dense.push([1, 2])  # Closing sends this.
    assert rows.table.pull([0, 1, 2, 3])[:, 0].tolist() == [0, -600, -25, -25]
    assert dense.table.pull().tolist() == [-26, -52]
    with pytest.raises(ps.Error, match="closed"):
        dense.push([1, 2])


@pytest.mark.parametrize("mode", MODES)
def test_every_mode_under_asyncio(url, name, mode):
    async def train():
        async with ps.AsyncClient(url, worker=0) as client:
            async with client.communicator(mode, barrier={"name": f"{name}.round"}) as server:
                rows = await server.sparse_table(name, **ROWS)
                for _ in range(25):
                    await rows.pull([1])
                    await rows.prefetch([1])
                    await rows.push([1], [[1]])
                    await server.step()
            return await rows.table.pull(1)

    assert asyncio.run(train()) == [-25]


@pytest.mark.parametrize("mode", MODES)
def test_empty_pushes_are_not_sent_and_bad_ones_fail_at_once(gated, gate, name, mode):
    with gated.communicator(mode, barrier={"name": f"{name}.round"}) as server:
        rows = server.sparse_table(name, **ROWS)
        rows.push([], [])
        with pytest.raises(ps.InvalidInput, match="nan"):
            rows.push([1], [[np.nan]])
        server.step()
    assert set(gate.paths) <= {"join", "barrier", "leave", "changes"}


def test_async_merges_what_queues_up_and_blocks_when_full(gated, gate, name):
    steps = []
    with gated.communicator("async", queue_size=4) as server, ThreadPoolExecutor() as pool:
        rows = server.sparse_table(name, **ROWS)

        def train(count):
            for _ in range(count):
                rows.push([1], [[1]])
                server.step()
                steps.append(None)

        gate.open.clear()
        train(1)
        until(lambda: gate.paths == ["batch"])
        training = pool.submit(train, 4)
        until(lambda: len(steps) == 4)
        with pytest.raises(TimeoutError):
            training.result(timeout=0.3)
        gate.open.set()
    assert rows.table.pull(1) == [-5]
    assert rows.table.stats()["version"] <= 3


def test_async_raises_its_errors_to_the_caller(client, name):
    server = client.communicator("async")
    rows = server.sparse_table(name, **ROWS)
    rows.table.drop()
    rows.push([1], [[1]])
    server.step()
    with pytest.raises(ps.NotFound):
        server.close()


@pytest.mark.parametrize("mode", ["half-async", "sync"])
def test_a_prefetch_sees_its_steps_pushes_and_needs_no_request(gated, gate, name, mode):
    with gated.communicator(mode, barrier={"name": f"{name}.round"}) as server:
        rows = server.sparse_table(name, **ROWS)
        rows.prefetch([1])
        rows.push([1], [[3]])
        server.step()
        gate.paths.clear()
        assert rows.pull([1]) == [[-3]]
        assert gate.paths == []


def test_half_async_threads_step_together(url, name):
    with (
        ps.Client(url, timeout=2) as client,
        client.communicator("half-async", threads=3) as server,
    ):
        rows = server.sparse_table(name, **ROWS)

        def train(_):
            seen = []
            for _ in range(5):
                rows.push([1], [[1]])
                server.step()
                seen.append(rows.pull(1)[0])
            return seen

        with ThreadPoolExecutor(3) as pool:
            assert list(pool.map(train, range(3))) == [[-3, -6, -9, -12, -15]] * 3
        assert rows.table.stats()["version"] == 5
        with pytest.raises(ps.Error, match="only 1 of 3 threads"):
            server.step()


def move_by(url, name, worker, distance):
    with (
        ps.Client(url, worker=worker, connect_timeout=30) as client,
        client.communicator("geo", workers=2, exchange_every=2) as server,
    ):
        barrier = client.barrier(f"{name}.pace", workers=2)
        rows = server.sparse_table(name, dim=1, optimizer=SUM, initializer=ZEROS)
        dense = server.dense_table(f"{name}.dense", size=1, optimizer=SUM)
        for _ in range(2):
            rows.push([7], [[distance / 2]])
            dense.push([distance / 2])
            server.step()
        barrier.wait()
        for _ in range(6):
            server.step()
        return [*rows.pull(7), *dense.pull()]


def test_two_geo_workers_meet_in_the_middle_despite_lost_replies(client, url, name):
    chance = random.Random(0)
    with lossy(url, lambda: chance.random() < 0.3) as proxy:
        ends = in_processes(move_by, [(proxy.url, name, 0, 2), (proxy.url, name, 1, 4)])
    assert ends == [[3, 3], [3, 3]]
    assert client.table(name).pull(7) == [3]
    assert proxy.dropped > 5


def test_geo_trains_locally_by_the_servers_rule(gated, gate, name):
    adagrad = {"type": "adagrad", "lr": 0.3, "initial_accumulator_value": 0.5}
    config = {"dim": 3, "optimizer": adagrad, "initializer": {"type": "normal", "seed": 1}}
    reference, data = gated.sparse_table(f"{name}.reference", **config), np.random.default_rng(0)
    with gated.communicator("geo", exchange_every=5) as server:
        rows = server.sparse_table(name, **config)
        for _ in range(10):
            ids, grads = data.integers(0, 40, 8), data.normal(size=(8, 3))
            for table in (rows, reference):
                table.push(ids, grads)
            server.step()
        assert_allclose(rows.pull(range(40)), reference.pull(range(40)), atol=1e-5)
        assert rows.table.stats()["version"] == 2
        with pytest.raises(ps.InvalidInput, match="adagrad"):
            server.sparse_table(f"{name}.adam", dim=1, optimizer={"type": "adam"})


def test_geo_follows_deletions_and_a_cleared_table(client, name):
    with client.communicator("geo") as server:
        rows = server.sparse_table(name, **ROWS)
        rows.push([1, 2], [[1], [1]])
        server.flush()
        rows.table.delete([1])
        server.flush()
        assert rows.pull([1, 2]).tolist() == [[0], [-1]]
        rows.table.clear()
        server.flush()
        assert rows.pull([1, 2]).tolist() == [[0], [0]]


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_child_forked_during_a_send_neither_waits_for_it_nor_repeats_it():
    with Server() as server, ps.Client(server.url) as client, client.communicator() as sender:
        table = sender.sparse_table("rows", dim=1, optimizer=SUM, initializer=ZEROS)
        with server.frozen():
            for _ in range(2):  # One is under way, and one is queued.
                table.push([1], [[1]])
                sender.step()
            table.push([1], [[1]])
            if (child := os.fork()) == 0:
                try:
                    table.prefetch([99])
                    table.pull([99])
                    table.push([1], [[10]])
                    sender.flush()
                finally:
                    os._exit(0)
        os.waitpid(child, 0)
        sender.flush()
        assert table.pull([1]).tolist() == [[13]]


@pytest.mark.parametrize(("merge", "most_steps"), [(True, 2), (False, 6)])
def test_without_merging_every_async_step_is_an_optimizer_step(merge, most_steps):
    with Server() as server, ps.Client(server.url) as client:
        sender = client.communicator(merge=merge)
        table = sender.sparse_table("rows", dim=1, optimizer={"type": "adam"})
        with server.frozen():
            for _ in range(6):
                table.push([1], [[1]])
                table.push([1], [[1]])
                sender.step()
        sender.close()
        steps = table.table.inspect([1])["state_step"].item()
    assert steps <= most_steps if merge else steps == most_steps


def test_a_prefetch_is_not_served_after_the_next_step_or_a_flush(client, name):
    with client.communicator() as sender:
        table = sender.sparse_table(name, dim=1, optimizer=SUM, initializer=ZEROS)
        table.prefetch([1])
        table.pull([1, 2])
        sender.flush()
        table.table.push([1], [[1]])
        assert table.pull([1]) == 1
        table.prefetch([1])
        until(lambda: table.table.activity()["pulls"] == 4)
        table.table.push([1], [[1]])
        sender.step()
        sender.step()
        assert table.pull([1]) == 2
