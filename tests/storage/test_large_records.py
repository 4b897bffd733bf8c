"""A large push is applied while it is being logged. Nobody may be able to tell."""

import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor, wait
from functools import partial

import httpx
import numpy as np
import pytest

import paramserver as ps
from paramserver.app.storage import files
from paramserver.app.tables.optimizers import OPTIMIZERS

from ..helpers import BINARY, SUM, ZEROS, Server, contents, document, isolated, until
from . import held_log

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs fallocate and prlimit")

SIZE = 400_000
ONES = np.ones(SIZE, np.float32)


class HeldServer(Server):
    def __init__(self, folder):
        super().__init__(data_dir=folder / "data")
        self.prepare = partial(held_log.install, folder)
        self.hold, self.held = folder / "hold", folder / "held"

    def post(self, op, body, key=None):
        """The response, or None if the server ended first."""
        headers = BINARY | ({"idempotency-key": key} if key else {})
        try:
            url = f"{self.url}/v1/tables/tower/{op}"
            return httpx.post(url, content=body, headers=headers, timeout=120)
        except httpx.TransportError:
            return None

    def push(self):
        return self.post("push_dense", document({"grads": ONES}), "me:1")

    def hold_a_push(self, pool):
        self.hold.touch()
        pushing = pool.submit(self.push)
        until(self.held.exists)
        return pushing


@pytest.fixture
def held(tmp_path):
    """A server with a table of ones, a client, and threads to wait in."""
    with (
        ThreadPoolExecutor(8) as pool,
        HeldServer(tmp_path) as server,
        ps.Client(server.url) as client,
    ):
        client.dense_table("tower", size=SIZE, optimizer=SUM, initializer=ZEROS).push(ONES)
        yield server, client, pool
        server.hold.unlink(missing_ok=True)


def test_nothing_shows_a_push_until_it_is_logged(held):
    server, client, pool = held
    pushing = server.hold_a_push(pool)
    assert httpx.get(f"{server.url}/healthz", timeout=60).status_code == 200
    waiting = [
        pushing,
        pool.submit(server.push),
        pool.submit(server.post, "pull_dense", document({})),
        pool.submit(server.post, "flush", document({})),
        pool.submit(httpx.get, f"{server.url}/v1/tables/tower", timeout=120),
        pool.submit(httpx.get, f"{server.url}/v1/tables", timeout=120),
    ]
    assert not wait(waiting, timeout=1).done
    waiting.append(pool.submit(server.post, "push_dense", document({"grads": ONES[:1]}, start=0)))
    assert not wait(waiting, timeout=0.3).done
    server.hold.unlink()
    assert [each.result().status_code for each in waiting] == [200] * 7
    server.restart()
    assert client.table("tower").pull().tolist() == [3] + [2] * (SIZE - 1)


@pytest.mark.parametrize("end", ["kill", "failure"])
def test_a_push_that_is_half_logged_is_not_answered_and_counts_once(held, end):
    server, client, pool = held
    pushing = server.hold_a_push(pool)
    pulling = pool.submit(server.post, "pull_dense", document({}))
    assert not wait([pushing, pulling], timeout=0.3).done
    if end == "failure":
        server.limit_files(server.log_size())
        server.hold.unlink()
        assert server.process.wait(60) == 1
    server.kill()
    assert (pushing.result(), pulling.result()) == (None, None)
    server.hold.unlink(missing_ok=True)
    server.start()
    assert (client.table("tower").pull() == 1).all()
    assert server.push().status_code == 200
    server.restart()
    assert server.push().status_code == 200
    assert (client.table("tower").pull() == 2).all()


def test_an_optimizer_that_changes_its_gradients_does_not_change_the_log(held):
    server, client, pool = held
    client.table("tower").drop()
    client.dense_table("tower", size=SIZE, optimizer={"type": "careless"}, initializer=ZEROS)
    pushing = server.hold_a_push(pool)
    time.sleep(0.3)
    server.hold.unlink()
    assert pushing.result().status_code == 200
    server.restart()
    assert (client.table("tower").pull() == 2).all()


def test_every_optimizer_replays_large_pushes_to_the_same_bits(tmp_path):
    grads = np.random.default_rng(0).normal(size=(SIZE // 16, 16)).astype(np.float32)
    with Server(data_dir=tmp_path) as server, ps.Client(server.url) as client:
        for name, rule in OPTIMIZERS.classes.items():
            if rule.__module__.startswith("paramserver."):
                config = {"optimizer": {"type": name}}
                sparse = client.sparse_table(f"sparse-{name}", dim=16, **config)
                dense = client.dense_table(f"dense-{name}", size=SIZE, **config)
                sparse.push(np.arange(len(grads)), grads)
                dense.push(grads.reshape(-1))
        expected = contents(client)
        server.restart()
        assert contents(client) == expected


def test_a_limit_on_file_size_refuses_a_large_push(tmp_path):
    with Server(data_dir=tmp_path) as server, ps.Client(server.url) as client:
        table = client.dense_table("tower", size=SIZE, optimizer=SUM, initializer=ZEROS)
        table.push(ONES)
        size = server.log_size()
        with server.full_disk(size + ONES.nbytes), pytest.raises(ps.OutOfSpace):
            table.push(ONES)
        assert (server.log_size(), set(table.pull())) == (size, {1})
        table.push(ONES)
        server.restart()
        assert (table.pull() == 2).all()


def fill_a_disk(folder):
    ballast = folder / "ballast"
    ballast.write_bytes(bytes(4 << 20))
    with Server(data_dir=folder / "data") as server, ps.Client(server.url) as client:
        table = client.dense_table("tower", size=SIZE, optimizer=SUM, initializer=ZEROS)
        # Of the 24 MiB, 20 are free: room for 13 pushes of 1.6 MB.
        for _ in range(13):
            table.push(ONES)
        with pytest.raises(ps.OutOfSpace):
            table.push(ONES)
        assert (table.pull() == 13).all()
        ballast.unlink()
        table.push(ONES)
        server.restart()
        assert (table.pull() == 14).all()


def test_a_disk_takes_large_pushes_until_it_is_full(tmp_path):
    code = f"import pathlib, sys, {__name__} as tests; tests.fill_a_disk(pathlib.Path(sys.argv[1]))"
    script = 'unset PYTEST_VERSION; mount -t tmpfs -o size=24m none "$2" && "$0" -c "$1" "$2"'
    isolated("sh", "-c", script, sys.executable, code, tmp_path)


@pytest.mark.parametrize("most", [1, 7, 10**6])
def test_many_pieces_are_written_whole_through_short_writes(tmp_path, monkeypatch, most):
    def writev(file, pieces, real=os.writev):
        return real(file, pieces if most > 7 else [b"".join(pieces[:9])[:most]])

    monkeypatch.setattr(os, "writev", writev)
    pieces = [bytes([number % 256]) * (number % 5) for number in range(3000)]
    with (tmp_path / "file").open("wb", buffering=0) as file:
        files.write_all(file, pieces)
    assert (tmp_path / "file").read_bytes() == b"".join(pieces)
