"""Writes go on while a checkpoint or a snapshot is written, and it is still of one instant."""

import json
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager
from functools import partial

import httpx
import numpy as np
import pytest

import paramserver as ps

from ..helpers import SUM, ZEROS, Cluster, Server, contents, run, until
from . import held_store

COUNTER = {"dim": 4, "optimizer": SUM, "initializer": ZEROS}
ROWS = 20_000


def with_held_store(server, folder):
    folder.mkdir(exist_ok=True)
    server.prepare = partial(held_store.install, folder)
    return server


@contextmanager
def held(folder):
    """Gives a function that waits until a part is being held back."""
    (folder / "held").unlink(missing_ok=True)
    (folder / "hold").touch()
    try:
        yield lambda: until((folder / "held").exists)
    finally:
        (folder / "hold").unlink()


def save(url, name, **fields):
    return httpx.post(f"{url}/v1/checkpoints", json={"name": name, **fields}, timeout=60)


def make_tables(client):
    adam = {"dim": 4, "optimizer": {"type": "adam"}}
    client.sparse_table("plain", **adam)
    client.sparse_table("twin", **adam)
    client.sparse_table("bounded", eviction={"max_rows": 5000}, **adam)
    client.sparse_table("counted", admission={"type": "count", "threshold": 2}, **adam)
    client.dense_table("dense", size=100_000, optimizer={"type": "adam"})
    client.tensor_table("tensors")


def train(client, random, steps):
    """Every way of changing a row: pushes alone and in groups, sets, deletes, and new ids."""
    sparse = [client.table(name) for name in ("plain", "twin", "bounded", "counted")]
    dense, tensors = client.table("dense"), client.table("tensors")
    for _ in range(steps):
        with client.batch() as batch:
            for table in sparse:
                batch.push(table, random.integers(0, ROWS, 1500), random.normal(size=(1500, 4)))
            batch.push(dense, random.normal(size=100_000))
        table = sparse[random.integers(4)]
        table.delete(random.integers(0, ROWS, 500))
        table.assign(random.integers(0, 2 * ROWS, 300), random.normal(size=(300, 4)))
        tensors.send("x", random.normal(size=3))


@pytest.mark.parametrize("servers", [1, 2])
def test_a_checkpoint_is_of_one_instant_whatever_happens_while_it_is_written(tmp_path, servers):
    flags, random = {"checkpoint_dir": tmp_path / "saved"}, np.random.default_rng(servers)
    group = Cluster(2, **flags) if servers > 1 else Server(**flags)
    members = getattr(group, "servers", [group])
    with_held_store(members[-1], tmp_path)
    with group, ps.Client(members[0].url) as client, ThreadPoolExecutor() as pool:
        make_tables(client)
        expected = {}
        for name, base in [("whole", None), ("delta", "whole"), ("later", "delta")]:
            train(client, random, 15)
            expected[name] = contents(client)
            with held(tmp_path) as reached:
                saving = pool.submit(save, client.url, name, base=base)
                reached()
                train(client, random, 4)
                client.sparse_table("new", **COUNTER).drop()
                if name == "later":
                    client.table("plain").clear()
                    client.table("dense").clear()
                    client.table("twin").drop()
                assert not saving.done()
            saving.result().raise_for_status()
        for name, tables in expected.items():
            client.load_checkpoint(name)
            assert contents(client) == tables


@pytest.mark.parametrize("store_comes_back", [True, False])
def test_writes_wait_for_a_slow_store_but_not_for_a_dead_one(tmp_path, store_comes_back):
    server = with_held_store(Server(checkpoint_dir=tmp_path / "saved"), tmp_path)
    with server, ps.Client(server.url) as client, ThreadPoolExecutor() as pool:
        table, pushed = client.sparse_table("rows", **COUNTER | {"dim": 256}), []
        batches, ones = np.arange(ROWS).reshape(20, -1), np.ones((1000, 256), np.float32)

        def push_all():
            for ids in batches:
                table.push(ids, ones)
                pushed.append(ids)

        push_all()
        pushed.clear()
        with held(tmp_path) as reached:
            saving = pool.submit(save, server.url, "slow")
            reached()
            pushing = pool.submit(push_all)
            until(lambda: len(pushed) >= 4)
            wait([pushing], 1)
            assert len(pushed) < 15  # Each copies 1 MB, and there is room for 4.
            assert httpx.get(f"{server.url}/v1/tables/rows").json()["stats"]["rows"] == ROWS
            if not store_comes_back:
                pushing.result()
        pushing.result()
        assert (table.pull(batches.ravel()) == 2).all()
        if store_comes_back:
            saving.result().raise_for_status()
            client.load_checkpoint("slow")
            assert (client.table("rows").pull(batches.ravel()) == 1).all()
        else:
            assert saving.result().json()["code"] == "storage_unavailable"
            assert not any((tmp_path / "saved").iterdir())


def test_a_worker_that_another_servers_store_holds_back_is_not_late(tmp_path):
    cluster = Cluster(2, checkpoint_dir=tmp_path / "saved")
    with_held_store(cluster[1], tmp_path)
    with (
        cluster,
        ps.Client(cluster.urls[0], worker=0) as quick,
        ps.Client(cluster.urls[0], worker=1) as slow,
        ThreadPoolExecutor() as pool,
    ):
        table = slow.sparse_table("rows", **COUNTER | {"dim": 256})
        ids, ones = np.arange(ROWS), np.ones((ROWS, 256), np.float32)
        table.push(ids, ones)
        barriers = [client.barrier("round", workers=2, timeout=1.5) for client in (quick, slow)]
        with held(tmp_path) as reached:
            pool.submit(save, quick.url, "slow")
            reached()
            table.push(ids, ones)  # which fills the backlog
            rounds = [pool.submit(barrier.wait) for barrier in barriers[:1]]
            assert not wait(rounds, 3).done
        barriers[1].wait()
        assert rounds[0].result().workers == [0, 1]


def test_when_the_lead_dies_in_a_save_the_others_go_on_and_its_files_go(tmp_path):
    cluster = Cluster(2, tmp_path, checkpoint_dir=(store := tmp_path / "saved"))
    with_held_store(cluster[1], tmp_path)
    with cluster, ps.Client(cluster.urls[0]) as client, ThreadPoolExecutor() as pool:
        table, ids = client.sparse_table("rows", **COUNTER), np.arange(100)
        table.push(ids, np.ones((100, 4)))
        with held(tmp_path) as reached:
            pool.submit(save, client.url, "lost")
            reached()
            until((store / "lost/server-0/manifest.json").exists)
            cluster[0].restart()
            table.push(ids, np.ones((100, 4)))
        until(lambda: not any(store.iterdir()))
        assert (table.pull(ids) == 2).all()


class TestSnapshots:
    @pytest.fixture
    def server(self, tmp_path):
        server = Server(data_dir=tmp_path / "data", snapshot_after="4MB")
        with with_held_store(server, tmp_path):
            yield server

    @pytest.fixture
    def client(self, server):
        with ps.Client(server.url) as client:
            make_tables(client)
            yield client

    def train_until_held(self, client, tmp_path):
        random = np.random.default_rng(0)
        while not (tmp_path / "held").exists():
            train(client, random, 1)
        train(client, random, 2)
        return contents(client)

    def pointer(self, tmp_path):
        return json.loads((tmp_path / "data/current.json").read_text())

    def logs(self, tmp_path):
        return sorted(tmp_path.glob("data/*/writes.log"))

    def test_kills_at_each_stage_lose_and_double_nothing(self, server, client, tmp_path):
        with held(tmp_path):
            for _ in range(3):  # The later tries start in the middle of the next log.
                expected = self.train_until_held(client, tmp_path)
                assert len(self.logs(tmp_path)) == 2
                server.kill()
                (tmp_path / "held").unlink()
                server.start()
                assert contents(client) == expected
            expected = self.train_until_held(client, tmp_path)
        until(lambda: self.pointer(tmp_path)["generation"] > 0)
        server.restart()
        assert contents(client) == expected

    def test_one_that_fails_leaves_only_the_logs(self, server, client, tmp_path):
        with held(tmp_path):
            self.train_until_held(client, tmp_path)
            (tmp_path / "fail").touch()
        until(lambda: [p.name for p in self.logs(tmp_path)[1].parent.iterdir()] == ["writes.log"])
        train(client, np.random.default_rng(1), 1)
        expected = contents(client)
        assert self.pointer(tmp_path)["generation"] == 0
        assert server.stop() == 0
        (tmp_path / "fail").unlink()
        server.start()
        assert contents(client) == expected

    def test_a_load_takes_the_place_of_one_under_way(self, server, client, tmp_path):
        client.save_checkpoint("empty")
        expected = contents(client)
        with ThreadPoolExecutor() as pool:
            with held(tmp_path):
                self.train_until_held(client, tmp_path)
                loading = pool.submit(client.load_checkpoint, "empty")
                wait([loading], 0.3)
            loading.result()
        server.restart()
        assert (contents(client), len(self.logs(tmp_path))) == (expected, 1)

    @pytest.mark.parametrize("was_synced", [False, True])
    def test_the_next_log_is_never_replayed_over_a_gap(self, server, client, tmp_path, was_synced):
        counter = client.sparse_table("counter", **COUNTER)
        with held(tmp_path):
            self.train_until_held(client, tmp_path)
            counter.push([1], np.ones((1, 4)))
            if was_synced:
                server.restart()
            server.kill()
        first = self.logs(tmp_path)[0]
        content = first.read_bytes()
        first.write_bytes(content[:-1] + bytes([content[-1] ^ 1]))  # as a power cut may leave it
        if was_synced:
            done = run(*server.arguments())
            assert (done.returncode, "has lost its end" in done.stderr) == (1, True)
        else:
            server.start()
            assert counter.stats()["rows"] == 0
