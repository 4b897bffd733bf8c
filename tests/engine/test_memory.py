"""--max-memory counts all that requests leave behind, and what it accepted can be opened again."""

import asyncio
import gc
import os
import subprocess
import sys
import tracemalloc

import httpx
import numpy as np
import psutil
import pytest

import paramserver as ps
from paramserver.app.engine import Call, Engine
from paramserver.app.engine.calls import parse_call
from paramserver.app.engine.catalog import Create
from paramserver.app.settings import Settings
from paramserver.app.tables.refusals import Refusal
from paramserver.protocol.retry_keys import RetryKey

from ..helpers import COMMAND, SUM, ZEROS, Cluster, Server

MIB = 1 << 20
SPARSE = {"kind": "sparse", "dim": 8, "optimizer": SUM}
DENSE = {"kind": "dense", "size": 50_000, "optimizer": SUM}
SYNC = {"mode": "sync", "barrier": "round"}
pytestmark = pytest.mark.filterwarnings("ignore::paramserver.EpochWarning")
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the limit")


def counter(client, name="rows", dim=8, **config):
    return client.sparse_table(name, dim=dim, optimizer=SUM, initializer=ZEROS, **config)


def add(table, ids):
    table.push(ids, np.ones((len(ids), table.dim), np.float32))


def fill(table, start=0, step=2000):
    """Returns the first id that was refused, and why."""
    for first in range(start, start + 1000 * step, step):
        try:
            add(table, np.arange(first, first + step))
        except ps.OutOfSpace as error:
            return first, error
    raise AssertionError("it never filled up")


def gauge(server, name):
    metrics = httpx.get(f"{server.url}/metrics", trust_env=False).text
    return float(metrics.split(f"\nparamserver_{name} ")[1].split()[0])


def create(name, **config):
    return Call(name, Create.parse({"config": {"name": name, **config}}))


def push(ids, **fields):
    ids = np.asarray(ids, np.uint64)
    grads = np.ones((len(ids), 8), np.float32)
    return parse_call("t", "push_sparse", {"ids": ids, "grads": grads, **fields})


def push_dense(worker, grads, **fields):
    return parse_call("t", "push_dense", {"grads": grads, "worker": worker, "round": 0, **fields})


def send(name, **fields):
    return parse_call("t", "send", {"name": name, **fields})


def churn(n):
    ids = np.arange(200 * n, 200 * n + 200, dtype=np.uint64)
    return [push(ids), parse_call("t", "delete", {"ids": ids})]


# A table, and the nth of endless requests that each leave something behind.
KEPT = {
    "held rows": (SPARSE | SYNC, lambda n: [push(range(3000), worker=n, round=0)]),
    "held repeats": (SPARSE | SYNC, lambda n: [push(np.ones(2000), worker=n, round=0)]),
    "held views of a large body": (
        DENSE | SYNC,
        lambda n: [push_dense(n, np.ones(1_000_000, np.float32)[:50_000])],
    ),
    "held parts": (DENSE | SYNC, lambda n: [push_dense(n, [1.0], start=0)]),
    "pending ids": (
        SPARSE | {"admission": {"type": "count", "threshold": 9}},
        lambda n: [push(range(500 * n, 500 * n + 500))],
    ),
    "deletions": (SPARSE | {"shards": 4}, churn),
    "empty tensors": ({"kind": "tensor"}, lambda n: [send(f"{n:256}", values=[])]),
    "lod": ({"kind": "tensor"}, lambda n: [send(str(n), values=[], lod=[[0] * 2000])]),
    "selected rows": (
        {"kind": "tensor"},
        lambda n: [send(str(n), values=np.ones(4000, bool), rows=np.arange(4000), height=4000)],
    ),
    "tables": (SPARSE, lambda n: [create(f"t{n}", **SPARSE)]),
    "barrier members": (SPARSE, lambda n: [create(f"t{n}", kind="barrier", workers=3000)]),
}


def kept_once_refused(config, request, keyed=False):
    """The bytes that Python and numpy hold by then, and those that the engine counts."""

    async def scenario(requests):
        engine = Engine(Settings(max_memory=MIB, held_reserve=MIB))
        engine.ready = True
        if "barrier" in config:
            await engine.execute([create("round", kind="barrier", workers=2000)])
        await engine.execute([create("t", **config)])
        for n in range(requests):
            try:
                await engine.execute(request(n), RetryKey(str(n), 1) if keyed else None)
            except Refusal as refusal:
                return engine, refusal.code
        return engine, None

    asyncio.run(scenario(2))  # for what is imported or cached at first use
    gc.collect()
    tracemalloc.start()
    try:
        engine, code = asyncio.run(scenario(2000))
        assert code == "out_of_memory"
        gc.collect()
        return tracemalloc.get_traced_memory()[0], engine.memory.used()
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("kind", KEPT)
def test_what_requests_leave_behind_is_counted_and_bounded(kind):
    real, counted = kept_once_refused(*KEPT[kind])
    assert real < counted + MIB // 4
    assert counted < 2.1 * MIB


def test_results_kept_for_retry_keys_are_counted_and_bounded():
    batch = [parse_call("t", "delete", {"ids": []})] * 100
    real, counted = kept_once_refused(SPARSE, lambda _: batch, keyed=True)
    assert real < counted + MIB // 4
    assert counted < 2.1 * MIB


def test_sync_training_goes_on_at_the_limit_until_the_reserve_is_spent():
    with Server(max_memory=4 * MIB, held_reserve=MIB) as server, ps.Client(server.url) as client:
        client.barrier("round", workers=5)
        table, ids = counter(client, dim=64, **SYNC), np.arange(1000)
        table.assign(ids, np.zeros((1000, 64)))
        fill(counter(client, "filler"), step=200)
        before, grads = gauge(server, "memory_bytes"), np.ones((1000, 64)).tolist()

        def post(table, op, **fields):
            url = f"{server.url}/v1/tables/{table}/{op}"
            return httpx.post(url, json=fields, trust_env=False)

        def push(worker, round):
            fields = {"ids": ids.tolist(), "grads": grads, "worker": worker, "round": round}
            return post("rows", "push_sparse", **fields)

        # Each takes 1000 * (8 + 256) bytes, so that three fit in the reserve, and five cannot.
        replies = [push(worker, 0) for worker in range(5)]
        assert [reply.status_code for reply in replies[:3]] == [200] * 3
        assert (replies[4].status_code, replies[4].json()["flag"]) == (507, "--held-reserve")
        held = gauge(server, "held_bytes")
        assert held == gauge(server, "memory_bytes") - before >= 3 * 264_000
        for worker in range(1, 5):
            post("round", "leave", worker=worker).raise_for_status()
        for round in range(6):
            post("round", "barrier", worker=0, round=round).raise_for_status()
            push(0, round + 1).raise_for_status()
        assert (table.pull(ids) == 6).all()


def test_a_batch_cannot_count_on_the_same_free_records_twice():
    async def scenario():
        engine = Engine(Settings(max_memory=MIB))
        engine.ready = True
        ids = np.arange(8000, dtype=np.uint64)
        await engine.execute([create("t", **SPARSE)])
        await engine.execute([push(ids), parse_call("t", "delete", {"ids": ids})])
        with pytest.raises(Refusal, match="--max-memory"):
            await engine.execute([push(ids[:7000] + 8000 * n) for n in range(10)])

    asyncio.run(scenario())


def test_deleting_and_rewriting_rows_never_raises_their_bytes(client, name):
    table = counter(client, name, eviction={"max_rows": 10**6})
    add(table, np.arange(30_000))
    sizes, cursor = [table.stats()["bytes"]], table.changes("latest").cursor
    for ids in [[0], [1], np.arange(2, 40), [40], np.arange(41, 29_000)]:
        table.delete(ids)
        add(table, np.arange(29_000, 30_000))
        sizes.append(table.stats()["bytes"])
    assert sizes == sorted(sizes, reverse=True)
    assert sorted(table.changes(cursor, limit=10**6).deleted) == list(range(29_000))


@pytest.mark.parametrize("servers", [1, 2])
def test_a_checkpoint_saved_at_the_limit_loads_under_it(tmp_path, servers):
    flags = {"max_memory": 4 * MIB, "checkpoint_dir": tmp_path}
    with Server(**flags) if servers == 1 else Cluster(servers, **flags) as running:
        client = ps.Client(running.url if servers == 1 else running[0].url)
        table = counter(client)
        fill(table)
        rows = table.stats()["rows"]
        client.save_checkpoint("full")
        table.delete(np.arange(1000, rows + 2000))
        client.save_checkpoint("delta", base="full")
        client.save_checkpoint("few")
        sizes = {}
        for name, expected in {"full": rows, "delta": 1000, "few": 1000}.items():
            client.load_checkpoint(name)
            assert table.stats()["rows"] == expected
            assert (table.pull(np.arange(1000)) == 1).all()
            sizes[name] = table.stats()["bytes"]
        assert sizes["delta"] == sizes["few"] < sizes["full"] / 2
        client.close()

    # A row is 48 bytes, so these fit in no less than that, however many servers saved them.
    flags["max_memory"] = 48 * rows
    with Server(**flags) as server, ps.Client(server.url) as client:
        client.load_checkpoint("delta")
        with pytest.raises(ps.OutOfSpace, match="--max-memory"):
            client.load_checkpoint("full")
        assert client.table("rows").stats()["rows"] == 1000


def test_a_chain_keeps_rows_that_were_deleted_and_came_back(tmp_path):
    with Server(checkpoint_dir=tmp_path) as server, ps.Client(server.url) as client:
        table = counter(client, dim=1)
        add(table, np.arange(10))
        client.save_checkpoint("a")
        table.delete(np.arange(6))
        table.assign([0, 1], [[5], [6]])
        client.save_checkpoint("b", base="a")
        table.delete([1, 6])
        table.assign([2], [[7]])
        client.save_checkpoint("c", base="b")
        client.load_checkpoint("c")
        assert table.pull(np.arange(10))[:, 0].tolist() == [5, 0, 7, 0, 0, 0, 0, 1, 1, 1]


def test_pending_ids_that_cannot_fit_are_refused_before_a_load(tmp_path):
    with Server(checkpoint_dir=tmp_path) as server, ps.Client(server.url) as client:
        add(counter(client, admission={"type": "count", "threshold": 2}), np.arange(100_000))
        client.save_checkpoint("counting")
    with (
        Server(checkpoint_dir=tmp_path, max_memory=MIB) as server,
        ps.Client(server.url) as client,
        pytest.raises(ps.OutOfSpace),
    ):
        client.load_checkpoint("counting")


@linux_only
def test_tiny_tables_take_no_mapping_and_no_work_needs_a_new_thread(tmp_path):
    flags = {"data_dir": tmp_path, "snapshot_after": 1024, "fsync": "always"}
    with Server(**flags) as server, ps.Client(server.url) as client:
        process = psutil.Process(server.process.pid)
        threads, size = {thread.id for thread in process.threads()}, process.memory_info().vms
        for n in range(50):
            add(counter(client, f"t{n}"), np.arange(100))
        assert process.memory_info().vms - size < 16 * MIB  # less than one full block
        add(counter(client), np.arange(100_000))
        client.save_checkpoint("saved")
        assert {thread.id for thread in process.threads()} == threads


def limited(option, size):
    return ["sh", "-c", f'ulimit -S {option} {size // 1024} && exec "$@"', "sh", *COMMAND]


@linux_only
@pytest.mark.parametrize(("option", "figure"), [("-v", "vms"), ("-d", "data")])
def test_what_was_accepted_under_a_ulimit_reopens_under_it(tmp_path, option, figure):
    server = Server(env=os.environ, data_dir=tmp_path, snapshot_after=32 * MIB)
    with server:
        idle = getattr(psutil.Process(server.process.pid).memory_info(), figure)
    server.command = limited(option, idle + 300 * MIB)
    with server, ps.Client(server.url) as client:
        table = counter(client, dim=256)
        rows, error = fill(table)
        assert (error.status, f"ulimit {option}" in error.detail) == (507, True)
        assert rows * 1024 > 30 * MIB
        with pytest.raises(ps.OutOfSpace, match="address space"):
            client.dense_table("tower", size=100 * MIB, optimizer=SUM)
        add(table, np.arange(2000))
        server.restart()
        assert table.stats()["rows"] == rows
        assert table.pull([0, rows - 1])[:, 0].tolist() == [2, 1]


@linux_only
def test_a_recovery_that_lacks_memory_says_so_and_loses_nothing(tmp_path):
    server = Server(env=os.environ, data_dir=tmp_path)
    with server, ps.Client(server.url) as client:
        idle = psutil.Process(server.process.pid).memory_info().vms
        add(counter(client), [1])
        client.tensor_table("variables").send("large", np.zeros(60 * MIB, bool))
    command = [*limited("-v", idle + 40 * MIB), *server.arguments()]
    failed = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert (failed.returncode, "Traceback" in failed.stderr) == (1, False)
    assert "out of memory" in failed.stderr
    assert "RLIMIT_AS" in failed.stderr
    server.env = None
    with server, ps.Client(server.url) as client:
        assert client.table("variables").stats()["variables"] == ["large"]


# The real server, in which one shard cannot allocate, though the check beforehand passed.
FAILING = """
from paramserver.app.cli import main
from paramserver.app.tables.rows.store import RowStore

def add(store, *arguments, real=RowStore.add, stores=[]):
    stores.append(store)
    if store is not stores[0]:  # the second shard's
        raise MemoryError
    return real(store, *arguments)

RowStore.add = add
main()
"""


@pytest.mark.parametrize("count", [100, 100_000], ids=["on the loop", "in threads"])
def test_a_half_applied_write_stops_the_server_and_a_restart_completes_it(tmp_path, capfd, count):
    server, ids = Server(data_dir=tmp_path), np.arange(count)
    server.command = [sys.executable, "-c", FAILING]
    with server, ps.Client(server.url) as client:
        counter(client, dim=1)
        body = {"ids": ids.tolist(), "grads": [[1]] * count}
        with pytest.raises(httpx.TransportError):
            httpx.post(f"{server.url}/v1/tables/rows/push_sparse", json=body, trust_env=False)
        assert server.process.wait(30) == 1
    assert "a logged write could not be applied" in capfd.readouterr().err
    server.command = COMMAND
    with server, ps.Client(server.url) as client:
        assert (client.table("rows").pull(ids) == 1).all()
