"""Past a limit, the answer is quick, names the flag, and costs the server next to nothing."""

import json
import resource
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from http.client import HTTPResponse

import httpx
import numpy as np
import psutil
import pytest

import paramserver as ps

from ..faults.soak import soak
from ..helpers import BINARY, JSON, SUM, ZEROS, Server, document, refused, until

LIMITS = {
    "max_memory": 8 << 20,
    "max_body_size": 4 << 20,
    "max_json_size": 1 << 20,
    "max_in_flight": 5 << 20,
    "max_batch_ops": 4,
    "max_tables": 4,
    "max_dim": 1024,
    "max_requests": 6,
    "max_clients": 200,
    "max_stall": 1.5,
}
MIB = 1 << 20


@pytest.fixture(scope="module")
def limited(tmp_path_factory):
    with Server(data_dir=tmp_path_factory.mktemp("data"), **LIMITS) as server:
        yield server


@pytest.fixture
def client(limited):
    with ps.Client(limited.url, worker=0) as client:
        yield client
        for table in sorted(client.tables(), key=lambda table: table.config["kind"] == "barrier"):
            table.drop()


@pytest.fixture
def http(limited):
    with httpx.Client(base_url=limited.url, trust_env=False) as http:
        yield http


def counter(client, name="rows", dim=1, **config):
    return client.sparse_table(name, dim=dim, optimizer=SUM, initializer=ZEROS, **config)


def opened(server, head):
    connection = socket.create_connection(("127.0.0.1", server.flags["port"]), 20)
    connection.sendall(head.encode())
    return connection


def upload(server, size, sent=""):
    head = "POST /v1/tables/rows/push_sparse HTTP/1.1\r\nhost: localhost\r\n"
    head += f"content-type: application/x-safetensors\r\ncontent-length: {size}\r\n\r\n"
    return opened(server, head + sent)


def answer(connection):
    with connection, HTTPResponse(connection) as response:
        response.begin()
        assert response.getheader("content-type") == "application/problem+json"
        return json.load(response)


def test_the_limits_are_listed(client):
    assert client.info()["limits"].items() >= LIMITS.items()


def test_hostile_sizes_are_refused_at_once_under_a_memory_cap():
    """With the default limits, and so little address space that obeying any of them would fail."""
    with Server() as server, httpx.Client(base_url=server.url, trust_env=False) as http:
        ps.Client(server.url).sparse_table("rows", dim=65_536, optimizer=SUM).pull([1])
        process, path = psutil.Process(server.process.pid), "/v1/tables/rows/pull_sparse"
        process.rlimit(resource.RLIMIT_AS, [process.memory_info().vms + 240 * MIB] * 2)
        lie = {"ids": {"dtype": "U64", "shape": [2**39], "data_offsets": [0, 2**42]}}
        lie = json.dumps(lie).encode()

        def post(body, headers):
            return lambda: http.post(path, content=body, headers=headers).json()

        for attempt, code, mention in [
            (
                lambda: answer(upload(server, 257 * MIB, "x" * 50_000)),
                "body_too_large",
                "--max-body-size",
            ),
            (lambda: answer(upload(server, 5 << 40)), "body_too_large", "--max-body-size"),
            (post(len(lie).to_bytes(8, "little") + lie, BINARY), "malformed_body", "ends at byte"),
            (post(b" " * 17 * MIB, JSON), "body_too_large", "--max-json-size"),
            (post(iter([b" " * MIB] * 17), JSON), "body_too_large", "--max-json-size"),
            (post(b"[" * 16 * MIB, JSON), "limit_exceeded", "--max-nesting"),
            (
                post(document({}, ids=json.loads("[" * 40 + "]" * 40)), BINARY),
                "limit_exceeded",
                "--max-nesting",
            ),
            (post(json.dumps({"ids": [1] * 100_000}), JSON), "reply_too_large", "--max-reply-size"),
        ]:
            # Its own CPU time, which a busy machine does not stretch.
            before, problem = sum(process.cpu_times()[:2]), attempt()
            assert (problem["code"], mention in problem["detail"]) == (code, True), problem
            assert sum(process.cpu_times()[:2]) - before < 1
        assert http.post(path, json={"ids": [1]}).status_code == 200


def test_answered_and_refused_bodies_are_freed_at_once():
    with Server() as server, ps.Client(server.url) as client:
        table, grads = client.dense_table("w", size=4 * MIB, optimizer=SUM), np.ones(4 * MIB, "f4")
        spoiled, memory = grads * np.nan, psutil.Process(server.process.pid).memory_info
        before = memory().rss
        for _ in range(20):
            table.push(grads)
            table.pull()
            with pytest.raises(ps.InvalidInput):
                table.push(spoiled)
        assert memory().rss - before < 8 * grads.nbytes


def test_brackets_in_text_are_no_nesting(client, http):
    client.tensor_table("variables")
    name = '\\"' + "[{" * 50
    http.post("/v1/tables/variables/send", json={"name": name, "values": [1]}).raise_for_status()
    assert client.table("variables").stats()["variables"] == [name]


def test_counts(client, http):
    refused(
        http.post("/v1/batch", json={"ops": [{}] * 5}), 422, "limit_exceeded", "--max-batch-ops"
    )
    with pytest.raises(ps.InvalidInput, match=r"1,024.*--max-dim"):
        counter(client, dim=1025)
    for number in (0, 1, 2, 3, 3):
        counter(client, f"rows{number}")
    with pytest.raises(ps.InvalidInput, match="--max-tables"):
        counter(client)


def test_headers_and_nonsense(limited):
    endless = opened(limited, "GET /v1/info HTTP/1.1\r\nx: " + "a" * 66_000)
    assert answer(endless)["flag"] == "--max-header-size"
    assert answer(opened(limited, "GET /v1/info HTTP/1.1\r\n\0"))["code"] == "malformed_request"


def test_stalls_end_but_slow_uploads_and_idle_connections_do_not(limited, client):
    table = counter(client)
    stalled = [upload(limited, 100_000, "x" * 50_000), opened(limited, "POST /v1/ba")]
    silent = opened(limited, "")
    body = document({"ids": np.arange(5000), "grads": np.ones((5000, 1), np.float32)})
    with upload(limited, len(body)) as slow:
        for start in range(0, len(body), 6000):
            slow.sendall(body[start : start + 6000])
            time.sleep(0.35)
        assert slow.recv(100).startswith(b"HTTP/1.1 200")
    assert [answer(connection)["flag"] for connection in stalled] == ["--max-stall"] * 2
    with silent:
        assert silent.recv(100) == b""
    assert table.stats()["rows"] == 5000


def gauge(http, name):
    return float(http.get("/metrics").text.split(f"\nparamserver_{name} ")[1].split()[0])


def test_bytes_in_flight_slow_large_callers_down_and_let_small_ones_by(limited, client, http):
    table, ids = counter(client, dim=64), np.arange(8000)
    with ThreadPoolExecutor() as pool, upload(limited, 4 * MIB) as hog:
        until(lambda: gauge(http, "in_flight_bytes") == 4 * MIB)
        reply = http.post(
            "/v1/tables/rows/pull_sparse", content=document({"ids": ids}), headers=BINARY
        )
        refused(reply, 429, "overloaded", "--max-in-flight")
        assert reply.headers["retry-after"] == "1"
        table.push([1], np.ones((1, 64)))
        waiting = pool.submit(table.push, ids, np.ones((8000, 64)))
        hog.close()
        waiting.result()
    assert table.pull([0, 1])[:, 0].tolist() == [1, 2]
    until(lambda: gauge(http, "in_flight_bytes") == 0)


def test_waiting_requests_are_bounded_and_probes_still_answer(limited, client, http):
    client.barrier("round", workers=7, timeout=3)
    with ThreadPoolExecutor(6) as pool, ExitStack() as clients:
        for worker in range(6):
            own = clients.enter_context(
                httpx.Client(base_url=limited.url, trust_env=False, timeout=30)
            )
            pool.submit(own.post, "/v1/tables/round/barrier", json={"worker": worker, "round": 0})
        until(lambda: gauge(http, "requests_under_way") == 6)
        refused(http.get("/v1/tables"), 429, "overloaded", "--max-requests")
        assert http.get("/healthz").status_code == http.get("/readyz").status_code == 200
        with ps.Client(limited.url, connect_timeout=0.5) as newcomer:  # It has been answered.
            assert newcomer.table("round").stats()["awaited"] == [6]  # once those have timed out


def fill(table):
    for start in range(0, 10**6, 1000):
        try:
            table.push(np.arange(start, start + 1000), np.ones((1000, table.dim)))
        except ps.OutOfSpace as error:
            return start, error
    raise AssertionError("it never filled up")


def test_at_max_memory_new_rows_are_refused_and_the_rest_goes_on(limited, client):
    table, variables, ones = counter(client, dim=64), client.tensor_table("v"), np.ones((2000, 64))
    rows, error = fill(table)
    assert (error.status, "--max-memory" in error.detail) == (507, True)
    assert table.stats()["rows"] == rows
    assert 0.9 * LIMITS["max_memory"] < table.stats()["bytes"] < 1.02 * LIMITS["max_memory"]
    table.push(np.arange(2000), ones)
    for grow in (
        lambda: table.assign(np.arange(rows, rows + 2000), ones),
        lambda: table.push(np.arange(rows, rows + 2000), ones[:1], offsets=[0, 2000]),
        lambda: variables.send("large", np.ones(100_000)),
        lambda: client.dense_table("tower", size=200_000, optimizer=SUM),
    ):
        with pytest.raises(ps.OutOfSpace):
            grow()
    assert table.delete(np.arange(2000, 4000)) == 2000
    table.push(np.arange(rows, rows + 2000), ones)

    limited.flags["max_memory"] = MIB  # A lower limit refuses nothing that was acknowledged.
    limited.restart()
    limited.flags["max_memory"] = LIMITS["max_memory"]
    table.push([0], ones[:1])
    assert (table.stats()["rows"], table.pull(0)[0]) == (rows, 3)
    limited.restart()


def test_held_pushes_count_and_are_still_poured(client):
    barrier = client.barrier("round", workers=1)
    table = counter(client, dim=64, mode="sync", barrier="round")
    rows, _ = fill(table)
    barrier.wait()
    assert table.stats()["rows"] == rows
    assert table.stats()["bytes"] < 1.02 * LIMITS["max_memory"]


def test_a_barrier_times_out_while_every_write_is_checked_against_the_limit(limited, client):
    def keep_pushing():
        while not finished:
            table.push(np.arange(4000), np.ones((4000, 64), np.float32))

    table, finished = counter(client, dim=64), False
    fill(table)
    with ThreadPoolExecutor(4) as pool:
        [pool.submit(keep_pushing) for _ in range(3)]
        try:
            with pytest.raises(ps.BarrierTimeout):
                pool.submit(client.barrier("round", workers=2, timeout=1).wait).result(30)
        finally:
            finished = True


def test_no_recent_client_is_forgotten(client, http):
    """After the others on this server, since it leaves no room for another client."""
    table = counter(client)

    def push(key):
        body = {"ids": [1], "grads": [[1]]}
        return http.post("/v1/tables/rows/push_sparse", json=body, headers={"idempotency-key": key})

    replies = [push(f"once{number}:1") for number in range(200)]
    refused(replies[-1], 429, "overloaded", "--max-clients")
    assert push("once0:1").json()["replayed"]
    assert push("once0:2").status_code == 200
    assert table.pull(1) == 1 + sum(reply.is_success for reply in replies)


def test_a_short_soak():
    assert soak(seconds=10, clients=16)
