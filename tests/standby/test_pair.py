"""The two copies of a rank, seen over plain HTTP."""

import os
import shutil
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import httpx
import numpy as np
import pytest

import paramserver as ps

from ..helpers import SUM, ZEROS, Server, contents, refused, run, until
from .pairs import Pairs, info, reason, role, wipe

COUNTS = {"name": "counts", "kind": "dense", "size": 2, "optimizer": SUM, "initializer": ZEROS}


@pytest.fixture
def pairs(tmp_path):
    with Pairs(tmp_path) as pairs:
        post(pairs[0], "tables", **COUNTS).raise_for_status()
        yield pairs


def post(server, path, key=None, **fields):
    headers = {"idempotency-key": key} if key else {}
    return httpx.post(f"{server.url}/v1/{path}", json=fields, headers=headers, timeout=30)


def add(server, key=None):
    return post(server, "tables/counts/push_dense", key, grads=[1, 1])


def count(server):
    return post(server, "tables/counts/pull_dense").raise_for_status().json()["values"][0]


@contextmanager
def pushing(server):
    """Gives the statuses of pushes that have no key, and are not sent again."""
    statuses, done = [], threading.Event()

    def push():
        with httpx.Client(timeout=30) as http:
            while not done.is_set():
                url = f"{server.url}/v1/tables/counts/push_dense"
                statuses.append(http.post(url, json={"grads": [1, 1]}).status_code)

    with ThreadPoolExecutor(1) as threads:
        work = threads.submit(push)
        try:
            until(lambda: len(statuses) > 3)
            yield statuses
            seen = len(statuses)
            until(lambda: len(statuses) > seen + 3)
        finally:
            done.set()
        work.result()


def test_a_killed_primary_loses_nothing_and_returns_empty_as_standby(pairs):
    first, second = pairs.servers
    assert (role(first), role(second)) == ("primary", "standby")
    assert add(second, "early:1").headers["paramserver-forwarded"] == "1"
    with pushing(second) as statuses:
        first.kill()
        until(lambda: role(second) == "primary")
        wipe(first)
        first.start()
    assert set(statuses) == {200}
    assert add(second, "early:1").json()["replayed"]
    assert pairs.are_equal()
    assert info(first)["pair"]["last_failover"] | {"time": 0} == {
        "time": 0,
        "to": 1,
        "planned": False,
    }
    second.kill()
    assert count(first) == 1 + len(statuses)


def test_a_frozen_primary_wakes_up_and_shows_nothing_stale(pairs):
    first, second = pairs.servers
    with ThreadPoolExecutor(2) as threads:
        with first.frozen():
            assert add(second).status_code == 200
            read = threads.submit(post, first, "tables/counts/pull_dense")
            write = threads.submit(add, first, "late:1")
            assert add(second).status_code == 200
        assert read.result().status_code == 503 or read.result().json()["values"][0] >= 2
        assert write.result().status_code in (200, 503)
    add(second, "late:1").raise_for_status()
    assert pairs.are_equal()
    assert (role(first), count(first)) == ("standby", 3)


def test_a_standby_that_missed_a_write_is_never_promoted(pairs):
    first, second = pairs.servers
    with second.frozen():
        assert add(first).status_code == 200
        first.kill()
    until(lambda: "not in step" in reason(second))
    refused(httpx.get(f"{second.url}/readyz"), 503, "not_ready", "not in step")
    first.start()
    pairs.in_step()
    assert (role(first), count(second)) == ("primary", 1)


def test_without_the_coordinator_a_pair_goes_on_and_a_lone_copy_refuses(pairs):
    first, second = pairs.servers
    with pairs.coordinator_down():
        with second.frozen():
            refused(add(first, "k:1"), 503, "unconfirmed", "cannot reach the coordinator")
            refused(add(first, "k:1"), 503, "no_primary", "cannot reach the coordinator")
        until(lambda: add(first, "k:1").status_code == 200)
        refused(post(first, "switchover", to=1), 409, "no_standby", "the directory")
        first.kill()
        until(lambda: "coordinator" in reason(second))
        refused(add(second), 503, "no_primary", "cannot reach the coordinator")
    until(lambda: role(second) == "primary")
    assert count(second) == 1


def test_switchover_and_sigterm_hand_over(pairs):
    first, second = pairs.servers
    with pushing(second) as statuses:
        assert post(second, "switchover", to=1).json() == {"primary": 1}
        assert post(first, "switchover", to=1).json() == {"primary": 1}
    pairs.in_step()
    with pushing(first) as later:
        assert second.stop() == 0
    assert set(statuses + later) == {200}
    assert count(first) == len(statuses + later)
    assert info(first)["pair"]["last_failover"]["planned"]
    refused(post(first, "switchover", to=1), 409, "no_standby")
    refused(post(first, "switchover", to=2), 422, "invalid_input")


@pytest.mark.filterwarnings("ignore::paramserver.EpochWarning")
def test_loads_rewrites_and_purges_reach_the_standby(pairs):
    first, second = pairs.servers
    with ps.Client(first.url) as client:
        rows = client.sparse_table("rows", dim=64, optimizer={"type": "adagrad", "lr": 0.1})
        ids = np.arange(20_000)
        rows.push(ids, np.ones((len(ids), 64), np.float32))
        client.save_checkpoint("one")
        rows.push(ids, np.ones((len(ids), 64), np.float32))
        client.load_checkpoint("one")
        rows.update(dtype="float16")
        rows.push(ids[:100], np.ones((100, 64), np.float32))
        secret = np.random.default_rng(0).random((1, 64), np.float32)
        rows.push([7], secret)

        def holds_secret():
            files = [f for f in second.flags["data_dir"].rglob("*") if f.is_file()]
            return any(secret.tobytes() in file.read_bytes() for file in files)

        assert holds_secret()
        rows.delete([7], purge=True)
        assert not holds_secret()
        expected = contents(client)
    assert pairs.are_equal()
    first.kill()
    with ps.Client(second.url) as client:
        assert contents(client) == expected
        client.save_checkpoint("two", base="one")
        client.verify_checkpoint("two")


def test_both_copies_restart_and_a_lost_record_is_made_again(pairs):
    first, second = pairs.servers
    first.kill()
    add(second).raise_for_status()
    second.kill()
    shutil.rmtree(pairs.records / "rank-0")
    with pairs:
        assert (role(second), count(first)) == ("primary", 1)
        shutil.rmtree(pairs.records / "rank-0")
        until((pairs.records / "rank-0").exists)
        second.kill()
        assert count(first) == 1


def test_empty_copies_do_not_serve_in_place_of_lost_data(pairs):
    for server in pairs.servers:
        os.kill(server.process.pid, signal.SIGSTOP)
    for server in pairs.servers:
        server.kill()
        wipe(server)
        server.launch()
    until(lambda: all("rm -r" in reason(server) for server in pairs.servers))
    assert {role(server) for server in pairs.servers} == {"standby"}
    shutil.rmtree(pairs.records / "rank-0")
    pairs.in_step()


def test_copies_with_different_coordinators_do_not_both_become_primary(pairs, tmp_path):
    first, second = pairs.servers
    add(first).raise_for_status()
    with pairs.coordinator_down():  # so that the record goes on listing both
        first.kill()
        second.kill()
    first.flags["coordinator"] = tmp_path / "mistyped"
    first.launch()
    second.launch()
    until(lambda: role(second) == "primary")
    assert role(first) == "standby"
    until(lambda: "the same --coordinator" in reason(first))
    first.kill()
    first.flags["coordinator"] = pairs.coordinator
    with first:
        assert count(first) == 1


@pytest.mark.parametrize(
    ("flags", "mention"), [({"copy": 0}, "its own --copy"), ({"token": "other"}, "same --token")]
)
def test_a_copy_with_a_wrong_flag_names_it(tmp_path, flags, mention):
    first, second = Pairs(tmp_path, token="secret").servers
    second.flags |= flags
    with first:
        second.launch()
        try:
            until(lambda: "waits for" in reason(second) or "record" in reason(second))
            assert mention in reason(second)
            assert "rm -r" not in reason(second)  # That could depose the one copy that has data.
        finally:
            second.kill()


def test_a_single_server_gains_a_standby_and_other_data_is_never_overwritten(tmp_path):
    pairs = Pairs(tmp_path)
    first, second = pairs.servers
    for server in pairs.servers:
        with Server(data_dir=server.flags["data_dir"]) as alone:
            post(alone, "tables", **COUNTS)
            add(alone)
    with first:
        done = run(*second.arguments())
        assert done.returncode == 1
        assert "not this pair's" in done.stderr
        with Server(data_dir=second.flags["data_dir"]) as alone:
            assert count(alone) == 1
        wipe(second)
        with second:
            first.kill()
            assert count(second) == 1


def test_a_full_disk_on_the_standby_does_not_stop_the_primary(pairs):
    first, second = pairs.servers
    with second.full_disk():
        assert add(first).status_code == 200
        assert not info(first)["pair"]["in_sync"]
    assert pairs.are_equal()


def test_an_open_round_survives_the_lead(tmp_path):
    with Pairs(tmp_path, ranks=2, fsync="always") as pairs:
        lead, standby = pairs.copies[0]
        post(standby, "tables", name="b", kind="barrier", workers=2).raise_for_status()
        post(standby, "tables", **COUNTS, mode="sync", barrier="b").raise_for_status()
        for worker in (0, 1):
            push = {"grads": [2 + 2 * worker] * 2, "worker": worker, "round": 0}
            post(pairs[3], "tables/counts/push_dense", **push).raise_for_status()
        with ThreadPoolExecutor(1) as threads:
            waiting = threads.submit(post, standby, "tables/b/barrier", worker=0, round=0)
            stats = f"{standby.url}/v1/tables/b"
            until(lambda: httpx.get(stats).json()["stats"]["awaited"] == [1])
            lead.kill()
            post(standby, "tables/b/barrier", worker=1, round=0).raise_for_status()
            assert waiting.result().json()["workers"] == [0, 1]
        assert post(standby, "tables/counts/pull_dense").json()["values"] == [3, 3]
        lead.start()
        assert pairs.are_equal()


def test_a_worker_is_not_dropped_while_another_rank_fails_over(tmp_path):
    with Pairs(tmp_path, ranks=2) as pairs, ThreadPoolExecutor(1) as threads:
        lead = pairs[0]
        barrier = {"kind": "barrier", "workers": 2, "timeout": 1.8, "on_timeout": "continue"}
        post(lead, "tables", name="b", **barrier).raise_for_status()
        post(lead, "tables", **COUNTS, mode="sync", barrier="b").raise_for_status()
        with pairs.copies[1][0].frozen():  # Its standby takes over after 2 s.
            threads.submit(post, lead, "tables/b/barrier", worker=0, round=0)
            post(lead, "tables/counts/push_dense", grads=[1, 1], worker=1, round=0)
            for worker in (1, 0):  # The first may have been told to call again.
                arrival = post(lead, "tables/b/barrier", worker=worker, round=0)
                assert arrival.raise_for_status().json()["workers"] == [0, 1]


def test_a_worker_is_not_dropped_because_the_lead_stood_still():
    with Server() as lead, ThreadPoolExecutor(1) as threads:
        post(lead, "tables", name="b", kind="barrier", workers=2, timeout=2, on_timeout="continue")
        waiting = threads.submit(post, lead, "tables/b/barrier", worker=0, round=0)
        until(lambda: httpx.get(f"{lead.url}/v1/tables/b").json()["stats"]["awaited"] == [1])
        with lead.frozen():
            time.sleep(2.1)
        post(lead, "tables/b/barrier", worker=1, round=0)
        assert waiting.result().json()["workers"] == [0, 1]


@pytest.mark.parametrize(
    ("flags", "mention"),
    [
        ("--coordinator=c --data-dir=d", "--copy 0 or --copy 1"),
        ("--copy=0 --data-dir=d", "needs --coordinator"),
        ("--copy=0 --coordinator=c", "needs a --data-dir"),
        ("--copy=2", "--copy: "),
        ("--copy=0 --coordinator=c --data-dir=d --checkpoint-every=1h", "all servers share"),
    ],
)
def test_flags_that_cannot_make_a_pair_are_refused(flags, mention):
    done = run("serve", "--peers=http://127.0.0.1:1+http://127.0.0.1:2", *flags.split())
    assert done.returncode == 1
    assert mention in done.stderr
