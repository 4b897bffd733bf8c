"""Pushes and arrivals belong to one join, and many workers cost in proportion."""

import asyncio

import httpx
import numpy as np
import pytest

import paramserver as ps

from ..helpers import SUM, ZEROS, Cluster, Server, refused

IDS, ONES = np.arange(30), np.ones((30, 1))
COUNTER = {"dim": 1, "optimizer": SUM, "initializer": ZEROS}


@pytest.fixture(params=["one server", "direct", "forwarded"])
def connect(request, url, peers):
    address = url if request.param == "one server" else peers[2]
    return lambda: ps.Client(address, worker=0, direct=request.param == "direct")


def test_what_a_replaced_worker_still_sends_is_refused(connect, name):
    with connect() as old, connect() as new:
        old_barrier = old.barrier(name, workers=1)
        old_rows = old.sparse_table(f"{name}.rows", mode="sync", barrier=name, **COUNTER)
        barrier, rows = new.barrier(name, workers=1), new.table(old_rows.name)
        for late in (lambda: old_rows.push(IDS, ONES), old_barrier.wait):
            with pytest.raises(ps.Conflict, match="joined") as raised:
                late()
            assert raised.value.code == "stale_join"
        rows.push(IDS, ONES)
        old_barrier.leave()
        assert barrier.wait() == (0, [0])
        assert rows.pull(IDS).tolist() == ONES.tolist()


def test_joins_outlast_a_restart_but_not_a_load(tmp_path):
    with Server(data_dir=tmp_path) as server, ps.Client(server.url, worker=0) as client:
        barrier = client.barrier("round", workers=1)
        path = f"{server.url}/v1/tables/round"
        client.save_checkpoint("before")
        latest = httpx.post(f"{path}/join", json={"worker": 0}).json()["join"]
        server.restart()
        with pytest.raises(ps.Conflict, match="joined"):
            barrier.wait()
        client.load_checkpoint("before")
        arrival = {"worker": 0, "round": 0, "join": latest, "brief": True}
        reply = httpx.post(f"{path}/barrier", json=arrival).json()
        assert (reply["round"], reply["workers"]) == (0, None)
        refused(httpx.post(f"{path}/barrier", json=arrival | {"join": -1}), 422, "invalid_input")


def test_a_backlog_of_decisions_passes_a_peers_tightest_limits():
    limits = {"max_body_size": "1KiB", "max_batch_ops": 1, "max_in_flight": "1KiB"}

    async def join_all(url):
        async with httpx.AsyncClient(base_url=url, timeout=60, trust_env=False) as http:
            joins = [http.post("/v1/tables/round/join", json={"worker": n}) for n in range(300)]
            return {reply.status_code for reply in await asyncio.gather(*joins)}

    with Cluster(2, **limits) as cluster, ps.Client(cluster.urls[0], worker=0) as client:
        barrier = client.barrier("round", workers=4096, timeout=0.1, on_timeout="continue")
        assert asyncio.run(join_all(cluster.urls[0])) == {200}
        barrier.join()
        assert barrier.wait() == (0, [0])  # after one decision that drops 4,095 workers


def test_decisions_reach_a_server_that_is_full_of_waiting_workers():
    async def arrive_all(cluster):
        async with httpx.AsyncClient(timeout=60, trust_env=False) as http:
            arrivals = [
                http.post(f"{url}/v1/tables/round/barrier", json={"worker": n, "round": 0})
                for n, url in enumerate([cluster.urls[1]] * 2 + [cluster.urls[0]])
            ]
            return [reply.json()["workers"] for reply in await asyncio.gather(*arrivals)]

    cluster = Cluster(2)
    cluster[1].flags["max_requests"] = 2
    with cluster, ps.Client(cluster.urls[0]) as client:
        client.barrier("round", workers=3)
        assert asyncio.run(arrive_all(cluster)) == [[0, 1, 2]] * 3
