"""Each write counts exactly once: under concurrency, and when replies are lost."""

import itertools
from concurrent.futures import ThreadPoolExecutor

import httpx
import numpy as np
import pytest

import paramserver as ps

from ..helpers import SGD, SUM, ZEROS, in_processes, lossy, refused


@pytest.fixture
def table(client, name):
    return client.sparse_table(name, dim=1, optimizer=SGD, initializer=ZEROS)


def push_ones(url, name, count):
    with ps.Client(url) as client:
        table = client.table(name)
        for _ in range(count):
            table.push([1], [[1]])


def test_eight_clients_end_at_exactly_minus_8000(url, table):
    in_processes(push_ones, [(url, table.name, 1000)] * 8)
    assert table.pull(1) == [-8000]


def test_readers_never_see_half_a_write(client, name):
    """Large writes run in threads, shard by shard, while small pulls span all the shards."""
    table = client.sparse_table(name, dim=16, optimizer=SUM, initializer=ZEROS, shards=8)
    ids, ones = np.arange(40_000), np.ones((40_000, 16), np.float32)
    with ThreadPoolExecutor(3) as pool:
        pushes = [pool.submit(table.push, ids, ones) for _ in range(30)]
        while not all(push.done() for push in pushes):
            assert len(np.unique(table.pull(ids[::500]))) == 1
    assert (table.pull(ids) == 30).all()


@pytest.mark.parametrize("transport", [lambda: None, httpx.HTTPTransport], ids=["own", "stock"])
def test_a_dropped_reply_is_retried_and_counted_once(url, table, transport):
    every_other = itertools.cycle([False, True]).__next__
    with lossy(url, every_other) as proxy, ps.Client(proxy.url, transport=transport()) as client:
        through = client.table(table.name)
        for _ in range(20):
            through.push([1], [[1]])
        assert table.pull(1) == [-20]
        assert through.delete([1]) == 1
        through.drop()
    assert proxy.dropped >= 22


def send(http, table, key, grad=1):
    ops = [
        {"table": table.name, "op": "push_sparse", "ids": [1], "grads": [[grad]]},
        {"table": table.name, "op": "pull_sparse", "ids": [1]},
    ]
    return http.post("/v1/batch", json={"ops": ops}, headers={"idempotency-key": key})


def test_a_repeat_gives_fresh_reads_and_says_so(http, table):
    first = send(http, table, f"{table.name}:5").json()
    table.push([1], [[10]])
    again = send(http, table, f"{table.name}:5").json()
    assert ("replayed" in first, again["replayed"]) == (False, True)
    assert [reply["results"][1]["values"] for reply in (first, again)] == [[[-1]], [[-11]]]


def test_keys_that_are_refused(http, table):
    send(http, table, f"{table.name}:5").raise_for_status()
    refused(send(http, table, f"{table.name}:4"), 409, "stale_key")
    refused(send(http, table, "no-number"), 400, "invalid_key", "<client>:<n>")
    reused = http.post(
        f"/v1/tables/{table.name}/clear", headers={"idempotency-key": f"{table.name}:5"}
    )
    refused(reused, 409, "key_reused")
    assert table.pull(1) == [-1]


def test_a_refused_request_uses_up_no_key(http, table):
    assert send(http, table, f"{table.name}:1", grad=1e20).status_code == 422
    assert send(http, table, f"{table.name}:1").json()["results"][1]["values"] == [[-1]]


def test_a_repeat_that_overtakes_its_original_counts_once(client, http, name):
    table = client.dense_table(name, size=3_000_000, optimizer=SUM)
    ops = [{"table": name, "op": "clear"}] * 5

    def clear(_):
        return http.post("/v1/batch", json={"ops": ops}, headers={"idempotency-key": f"{name}:1"})

    with ThreadPoolExecutor(4) as pool:
        replies = [reply.json() for reply in pool.map(clear, range(4))]
    assert sum("replayed" not in reply for reply in replies) == 1
    assert table.stats()["version"] == 5
    table.drop()
