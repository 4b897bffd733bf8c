"""Servers that die, start late, or cannot be reached."""

import json
import re
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import httpx
import numpy as np
import pytest

import paramserver as ps

from .. import sync_job
from ..helpers import (
    SUM,
    ZEROS,
    Cluster,
    forked_local,
    isolated,
    needs_program,
    refused,
    run,
    until,
)

ONES = {"ids": [*range(30)], "grads": [[1]] * 30}


@pytest.fixture(scope="module")
def undisturbed(url):
    return sync_job.run(url, "undisturbed")


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cluster")
    with Cluster(3, folder, checkpoint_dir=folder / "shared", snapshot_after="1MB") as cluster:
        yield cluster


def post(url, path, body, **headers):
    return httpx.post(f"{url}/v1/{path}", json=body, headers=headers, timeout=30, trust_env=False)


def counter(client, name, **config):
    return client.sparse_table(name, dim=1, optimizer=SUM, initializer=ZEROS, **config)


def test_one_two_and_three_servers_give_the_same_bits(undisturbed, peers, name):
    with forked_local(servers=2) as two:
        assert sync_job.run(two.url, name) == undisturbed
    assert sync_job.run(peers[2], name) == undisturbed


def test_killing_each_server_in_turn_changes_no_bit(undisturbed, cluster, name):
    @contextmanager
    def killed(server):
        server.kill()
        yield
        server.start()

    kills = [killed(cluster[rank]) for rank in (0, 1, 2, 0)]
    assert sync_job.run(cluster.urls[1], name, kills) == undisturbed


def test_network_cuts_that_heal_change_no_bit(undisturbed):
    needs_program("nft")
    trained = isolated(sys.executable, "-m", "tests.faults.network_cut", timeout=150)
    assert json.loads(trained) == undisturbed


def test_a_decision_outlives_the_lead_and_reaches_a_server_that_was_down(cluster, name):
    with ps.Client(cluster.urls[0], worker=0) as client:
        client.barrier(name, workers=1)
        table = counter(client, f"{name}.rows", mode="sync", barrier=name)
        table.push(**ONES)
        cluster[2].kill()
        arrival = post(cluster.urls[1], f"tables/{name}/barrier", {"worker": 0, "round": 0})
        refused(arrival, 503, "server_unavailable", cluster.urls[2])
        cluster[0].kill()
        cluster[2].launch()
        cluster[0].start()
        cluster[2].ready()
        until(lambda: table.pull(ONES["ids"]).tolist() == ONES["grads"])  # with no one asking


def test_decisions_that_a_restarted_lead_sends_again_count_once(cluster, name):
    with ps.Client(cluster.urls[0], worker=0) as client:
        barrier = client.barrier(name, workers=1)
        for _ in range(3):
            barrier.wait()
        assert barrier.stats()["version"] == 4  # a join, and three arrivals
        cluster[0].restart()
        barrier.wait()  # It returns once the others have heard every decision, old and new.
        assert barrier.stats()["version"] == 5


def test_while_a_server_is_down(cluster, name):
    """One outage, since each costs a restart."""
    up, _, down = cluster.urls
    late = {"name": f"{name}.late", "kind": "dense", "size": 3, "optimizer": SUM}
    with ps.Client(up) as patient, ps.Client(up, worker=0) as worker, ThreadPoolExecutor() as pool:
        table = counter(patient, name)
        barrier = worker.barrier(f"{name}.b", workers=2, timeout=3, on_timeout="continue")
        hasty = [ps.Client(up, timeout=2.5, direct=d).table(name) for d in (True, False)]
        arrival = pool.submit(barrier.wait)
        cluster[2].kill()
        try:
            waiting = pool.submit(table.push, **ONES)
            path, key = f"tables/{name}/push_sparse", {"idempotency-key": f"{name}:1"}
            problem = refused(post(up, path, ONES, **key), 503, "partial_write", down, "same key")
            assert problem["servers"] == [2]
            refused(post(up, "tables", late), 503, "server_unavailable", down)
            refused(post(up, "checkpoints", {"name": name}), 503, "server_unavailable", down)
            for failing in [pool.submit(each.pull, ONES["ids"]) for each in hasty]:
                with pytest.raises(ps.Unavailable, match=down):
                    failing.result()
            assert not waiting.done()
        finally:
            cluster[2].start()
        # The barrier's 3 s are long over, but no worker is to blame for that.
        second = post(up, f"tables/{name}.b/barrier", {"worker": 1, "round": 0})
        assert second.json()["workers"] == arrival.result().workers == [0, 1]
        waiting.result()
        assert "replayed" not in post(cluster.urls[1], path, ONES, **key).raise_for_status().json()
        assert table.pull(ONES["ids"]).tolist() == [[2]] * 30
        assert post(up, "tables", late).status_code == 201
        assert patient.checkpoints() == []


def test_a_server_that_lost_a_table_is_named_and_a_create_completes_it(tmp_path):
    cluster = Cluster(2, tmp_path)
    try:
        cluster[1].start()  # in any order
        cluster[0].start()
        with ps.Client(cluster.urls[0], worker=0) as client, ps.Client(cluster.urls[1]) as other:
            barrier = client.barrier("round", workers=1)
            table = counter(client, "rows", mode="sync", barrier="round")
            table.push(**ONES)
            barrier.wait()
            cluster[1].kill()
            shutil.rmtree(tmp_path / "rank1")
            cluster[1].start()
            with pytest.raises(ps.NotFound, match=f"{cluster.urls[1]}.*repeat the create"):
                table.stats()
            assert other.tables()[0].name == "round"
            other.barrier("round", workers=1)
            counter(other, "rows", mode="sync", barrier="round")
            assert barrier.join() == 1
            with pytest.warns(ps.EpochWarning):
                table.push(**ONES)
            with pytest.warns(ps.EpochWarning):
                barrier.wait()
            assert set(table.pull(ONES["ids"])[:, 0]) == {1, 2}
    finally:
        cluster.__exit__()
    for flags in (["--rank=1", f"--peers={','.join(cluster.urls)}"], ["--port=0"]):
        done = run("serve", "--data-dir", tmp_path / "rank0", *flags)
        assert done.returncode == 1
        assert "belongs to rank 0 of 2" in done.stderr
        assert "--restore" in done.stderr


def test_a_local_cluster_stops_if_a_server_cannot_start(url):
    done = run("cluster", "--servers=2", f"--port={httpx.URL(url).port}")
    assert done.returncode == 1
    assert "cannot listen" in done.stderr
    # The next port may happen to be taken too, and its server may exit first.
    assert re.search(r"server [01] \(.*\) has exited", done.stderr)


def test_a_checkpoint_under_training_holds_whole_rounds(cluster, name):
    def train(client):
        barrier = client.barrier(name, workers=1)
        table = counter(client, f"{name}.rows", mode="sync", barrier=name)
        while not stopped:
            table.push(**ONES)
            barrier.wait()

    stopped = False
    with ps.Client(cluster.urls[2], worker=0) as client, ThreadPoolExecutor() as pool:
        training = pool.submit(train, client)
        until(lambda: {name, f"{name}.rows"} <= {table.name for table in client.tables()})
        for number in range(6):
            client.save_checkpoint(f"{name}.{number}")
        stopped = True
        training.result()
        rounds = []
        for number in range(6):
            client.load_checkpoint(f"{name}.{number}")
            rounds.append(client.table(name).stats()["round"])
            assert np.all(client.table(f"{name}.rows").pull(ONES["ids"]) == rounds[-1])
            client.delete_checkpoint(f"{name}.{number}")
    assert rounds[-1] > rounds[0]
