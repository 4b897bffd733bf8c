"""What a barrier tells people of workers that are missing, or were dropped."""

import time

import pytest

import paramserver as ps

from ..helpers import Cluster, Server, run


def listed(url, name):
    lines = run("tables", "--url", url).stdout.splitlines()
    return next(line for line in lines if line.startswith(f"{name} "))


@pytest.mark.parametrize("servers", ["url", "peers"])
def test_the_wait_runs_on_through_timeouts_and_retries(request, servers, name):
    url = request.getfixturevalue(servers)
    with ps.Client(url if servers == "url" else url[1], worker=0) as client:
        barrier = client.barrier(name, workers=3, timeout=0.2)
        assert barrier.stats()["waited_seconds"] == 0
        for _ in range(2):
            with pytest.raises(ps.BarrierTimeout):
                barrier.wait()
        stats = barrier.stats()
        assert (stats["awaited"], stats["timeouts"]) == ([1, 2], 2)
        assert stats["waited_seconds"] >= 0.4
        assert "for workers [1, 2], timed out 2 times" in listed(client.url, name)

        barrier.leave(1)
        assert barrier.stats()["waited_seconds"] >= stats["waited_seconds"]
        barrier.leave(2)
        assert (barrier.stats()["waited_seconds"], "timeouts" in barrier.stats()) == (0, False)


def test_a_dropped_worker_is_named_through_restarts_until_it_joins(tmp_path):
    with Server(data_dir=tmp_path) as server, ps.Client(server.url, worker=0) as client:
        barrier = client.barrier("round", workers=3, timeout=0.1, on_timeout="continue")
        before = time.time()
        assert barrier.wait().workers == [0]
        after = time.time()
        assert "dropped workers [1, 2] in round 0" in listed(server.url, "round")

        for end in (server.kill, server.stop):  # from the log, then from a snapshot
            end()
            server.start()
            asked, dropped = time.time(), barrier.stats()["dropped"]
            assert [(each["worker"], each["round"]) for each in dropped] == [(1, 0), (2, 0)]
            assert asked - after - 0.001 <= dropped[0]["seconds_ago"] <= time.time() - before

        with ps.Client(server.url, worker=2) as other:
            other.barrier("round", workers=3, timeout=0.1, on_timeout="continue")
            assert [each["worker"] for each in barrier.stats()["dropped"]] == [1]


def test_a_round_that_is_held_up_still_says_so_after_a_restart(tmp_path):
    with Server(data_dir=tmp_path) as server, ps.Client(server.url, worker=0) as client:
        with pytest.raises(ps.BarrierTimeout):
            client.barrier("round", workers=2, timeout=0.1).wait()
        server.stop()
        server.start()
        assert "for workers [1]" in listed(server.url, "round")


def test_the_command_names_a_server_that_came_back_empty():
    with Cluster(2) as cluster, ps.Client(cluster.urls[0]) as client:
        client.sparse_table("rows", dim=1, optimizer={"type": "sum"})
        assert "lost" not in listed(client.url, "rows")
        cluster[1].restart()
        assert f"lost on server 1 ({cluster.urls[1]})" in listed(client.url, "rows")
