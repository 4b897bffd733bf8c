"""Adding and removing servers, seen over plain HTTP."""

import threading
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack
from types import SimpleNamespace

import httpx
import numpy as np
import pytest

import paramserver as ps
from paramserver.protocol import wire
from paramserver.protocol.layout import Layout, Share

from ..faults.crash import status
from ..helpers import BINARY, SUM, ZEROS, Cluster, Server, contents, held_back, refused, until

COUNTER = {"optimizer": SUM, "initializer": ZEROS}
IDS = np.arange(3000, dtype=np.uint64)
LOCAL = ["version", "disk_bytes", "hit_rate"]


@pytest.fixture
def servers(tmp_path):
    """One that runs alone, and three spares."""
    with ExitStack() as stack:
        flags = {"checkpoint_dir": tmp_path / "checkpoints"}
        each = [Server(data_dir=tmp_path / f"{n}", **flags) for n in range(4)]
        for server in each[1:]:
            server.flags["spare"] = True
        yield [stack.enter_context(server) for server in each]


def ask(server, *target):
    return httpx.post(
        f"{server.url}/v1/resize", json={"peers": [s.url for s in target]}, timeout=30
    )


def resize(*target):
    ask(target[0], *target).raise_for_status()
    until(lambda: not httpx.get(f"{target[0].url}/v1/resize").json()["running"])
    last = httpx.get(f"{target[0].url}/v1/resize").json()
    assert (last["peers"], last["error"]) == ([server.url for server in target], None)


def error_once_stopped(lead):
    def has_stopped():
        now = httpx.get(f"{lead.url}/v1/resize").json()
        return now.get("running") is False and (now["error"] or not now["target"])

    until(has_stopped)
    return httpx.get(f"{lead.url}/v1/resize").json()["error"]


def test_every_kind_of_table_through_growing_reordering_and_shrinking(servers):
    a, b, c, d = servers
    with ps.Client(a.url, direct=False, worker=0) as client:
        random = np.random.default_rng(0)
        adam = {"type": "adam", "lr": 0.1}
        rows = client.sparse_table("rows", dim=4, optimizer=adam, dtype="int8", keep_keys=True)
        rows.push(keys=[f"k{n}" for n in IDS], grads=random.normal(size=(len(IDS), 4)))
        far = client.sparse_table(
            "far", dim=4, optimizer=adam, storage={"type": "disk", "memory": 4096}
        )
        far.push(IDS, random.normal(size=(len(IDS), 4)))
        counted = client.sparse_table(
            "counted", dim=1, admission={"type": "count", "threshold": 2}, **COUNTER
        )
        counted.push(IDS, np.ones((len(IDS), 1)))
        client.global_step("step", schedule={"type": "exponential", "gamma": 0.5}).advance(3)
        resize(a, b, c)
        for n in range(4):
            client.dense_table(f"dense{n}", size=11, optimizer=adam).push(random.normal(size=11))
            client.tensor_table(f"tensor{n}").send("x", np.arange(n + 1))
        expected = contents(client, ignoring=LOCAL)
        for own in expected.values():
            own.pop("age", None)
        client.save_checkpoint("three")
        for target in [(a, b, c, d), (a, d, c, b), (a, c), (a, b, d), (a,), (a, d)]:
            resize(*target)
            target[-1].restart()
            found = contents(client, ignoring=LOCAL)
            for own in found.values():
                own.pop("age", None)
            assert found == expected
            shares = [each["rows"] for each in far.stats().get("servers", [far.stats()])]
            assert max(shares) < 1.15 * len(IDS) / len(target)
        counted.push(IDS, np.ones((len(IDS), 1)))
        assert counted.stats()["rows"] == len(IDS)
        client.load_checkpoint("three")
        assert client.table("counted").stats()["pending"] == len(IDS)


def test_sums_stay_exact_under_pushes_through_any_server(servers):
    a, b, c, d = servers
    done = threading.Event()

    def train(url):
        with ps.Client(url, direct=False) as client:
            rows, dense, pushes = client.table("rows"), client.table("dense"), 0
            while not done.is_set():
                rows.push(IDS, np.ones((len(IDS), 1)))
                dense.push(np.ones(7))
                pushes += 1
            return pushes

    with ps.Client(a.url, direct=False) as client, ThreadPoolExecutor(3) as threads:
        rows = client.sparse_table("rows", dim=1, **COUNTER)
        dense = client.dense_table("dense", size=7, **COUNTER)
        resize(a, b)
        jobs = [threads.submit(train, server.url) for server in (a, a, b)]
        try:
            for target in [(a, b, c, d), (a, c), (a, d, b), (a,)]:
                resize(*target)
        finally:
            done.set()
        total = sum(job.result() for job in jobs)
        assert (rows.pull(IDS) == total).all()
        assert (dense.pull() == total).all()


@pytest.mark.parametrize("took", [0, 1])
@pytest.mark.parametrize("after", ["abcd", "ac", "a"])
def test_a_write_that_one_server_took_is_completed_after_a_resize(took, after):
    with ExitStack() as stack:
        first = stack.enter_context(Cluster(2))
        spares = {name: stack.enter_context(Server(spare=True)) for name in after if name in "cd"}
        client = stack.enter_context(ps.Client(first.urls[0], direct=False))
        rows = client.sparse_table("rows", dim=1, **COUNTER)
        dense = client.dense_table("dense", size=8, **COUNTER)

        def send(url, ids, **dense_fields):
            ops = [
                {
                    "table": "rows",
                    "op": "push_sparse",
                    "ids": ids,
                    "grads": np.ones((len(ids), 1), np.float32),
                },
                {"table": "dense", "op": "push_dense", **dense_fields},
            ]
            body = b"".join(wire.encode({"ops": ops}))
            return httpx.post(url, content=body, headers=BINARY | {"idempotency-key": "k:1"})

        part = first.urls[took] + Layout(first.urls).path(took, "parts")
        half = {"grads": np.ones(4, np.float32), "start": 4 * took}
        send(part, IDS[Share(took, 2).owns(IDS)], **half).raise_for_status()
        resize(*[({"a": first[0], "b": first[1]} | spares)[name] for name in after])
        refused(send(part, IDS[Share(took, 2).owns(IDS)], **half), 409, "resized")
        for _ in range(2):
            send(f"{first.urls[0]}/v1/batch", IDS, grads=np.ones(8, np.float32)).raise_for_status()
            assert (rows.pull(IDS) == 1).all()
            assert (dense.pull() == 1).all()


def test_what_cannot_work_is_refused_before_anything_moves(servers, tmp_path):
    a, b, c, _ = servers
    with ps.Client(a.url) as client:
        client.sparse_table("rows", dim=512, **COUNTER).push(IDS, np.ones((len(IDS), 512)))
    small = {"data_dir": tmp_path / "small", "max_memory": "1MiB", "spare": True}
    with Server() as alone, Server(**small) as full, Server(spare=True) as forgetful:
        refused(ask(a, a, b, alone), 409, "cannot_resize", alone.url, "--spare")
        refused(ask(a, a, full), 409, "cannot_resize", full.url, "--max-memory")
        # The lead must forget this pair, or it would call b in place of the other.
        no_pair = SimpleNamespace(url=f"{b.url}+{forgetful.url}")
        refused(ask(a, a, no_pair), 409, "cannot_resize", "URL+URL")
        refused(ask(a, a, forgetful), 409, "cannot_resize", "--data-dir")
    refused(ask(a, a, alone), 409, "cannot_resize", alone.url, "no answer")
    refused(ask(a, b, a), 409, "cannot_resize", "rank 0 stays")
    refused(ask(b, a, b), 409, "cannot_resize", "no cluster")
    refused(ask(a, a, c, c), 422, "invalid_input", "twice")
    refused(httpx.get(f"{b.url}/v1/tables"), 409, "wrong_server", "spare")
    assert httpx.get(f"{a.url}/v1/info").json()["placement"] is None


@pytest.mark.parametrize("rank", [0, 1])
def test_a_server_that_recovers_does_not_answer_from_its_earlier_place(servers, rank):
    a, b, *_ = servers
    resize(a, b)
    info, server = httpx.get(f"{a.url}/v1/info").json(), servers[rank]
    parts = server.url + Layout(info["peers"], info["placement"]).path(rank, "parts")
    body = b"".join(wire.encode({"ops": [{"table": "rows", "op": "pull_sparse", "ids": IDS[:0]}]}))
    server.kill()
    with held_back(max(server.flags["data_dir"].glob("generation-*/writes.log"))):
        server.launch()
        until(lambda: status(server.url))
        refused(httpx.post(parts, content=body, headers=BINARY), 503, "not_ready")
        for path in ("resize", "tables", "tables/rows"):
            refused(httpx.get(f"{server.url}/v1/{path}"), 503, "not_ready")


def test_a_lone_server_that_saves_in_its_data_directory_must_share_that(tmp_path):
    with Server(data_dir=tmp_path / "a") as a, Server(data_dir=tmp_path / "b", spare=True) as b:
        httpx.post(f"{a.url}/v1/checkpoints", json={"name": "one"}).raise_for_status()
        refused(ask(a, a, b), 409, "cannot_resize", "--checkpoint-dir")
        b.flags["checkpoint_dir"] = tmp_path / "a" / "checkpoints"
        b.restart()
        resize(a, b)
        httpx.post(f"{a.url}/v1/checkpoints", json={"name": "two"}).raise_for_status()


def test_a_resize_waits_for_a_load_that_is_under_way(servers, tmp_path):
    a, b, c, _ = servers
    resize(a, b)
    with ps.Client(a.url) as client, ThreadPoolExecutor(2) as threads:
        client.sparse_table("rows", dim=1, **COUNTER).push(IDS, np.ones((len(IDS), 1)))
        client.save_checkpoint("saved")
        files = (tmp_path / "checkpoints/saved").rglob("*.safetensors")
        with held_back(max(files, key=lambda path: path.stat().st_size)):
            loading = threads.submit(client.load_checkpoint, "saved")
            until(lambda: client.checkpointing()["running"])
            resizing = threads.submit(resize, a, b, c)
            wait([resizing], 1.5)  # which is longer than a call waits for a locked table
        loading.result()
        resizing.result()
        assert (client.table("rows").pull(IDS) == 1).all()


@pytest.mark.parametrize(("rank", "as_spare"), [(1, False), (2, False), (2, True)])
def test_a_resize_stops_at_a_server_that_has_lost_its_data(servers, tmp_path, rank, as_spare):
    a, b, c, _ = servers
    resize(a, b)
    with ps.Client(a.url) as client:
        client.sparse_table("rows", dim=64, **COUNTER).push(IDS, np.ones((len(IDS), 64)))
        client.save_checkpoint("saved")
        with c.full_disk(100_000):  # It can join, but cannot take b's rows.
            ask(a, a, c).raise_for_status()
            assert c.url in error_once_stopped(a)
        lost = servers[rank]
        member = {"peers": f"{a.url},{b.url},{c.url}", "rank": rank}
        del lost.flags["spare"]
        lost.flags |= {"data_dir": tmp_path / "empty", **({"spare": True} if as_spare else member)}
        lost.restart()
        if not as_spare:
            until(lambda: httpx.get(f"{lost.url}/v1/info").json()["placement"])
        a.restart()  # It takes the resize up again.
        assert f"({lost.url}): it has lost its data" in error_once_stopped(a)
        if not as_spare:
            client.load_checkpoint("saved")
            resize(a, c)
            assert (client.table("rows").pull(IDS) == 1).all()


def test_a_resize_that_runs_out_of_memory_names_the_server_and_can_be_undone(tmp_path):
    small, ids = {"spare": True, "max_memory": "4MiB"}, np.arange(40_000)
    with (
        Server(data_dir=tmp_path / "a") as a,
        Server(data_dir=tmp_path / "b", **small) as b,
        ps.Client(a.url) as client,
    ):
        rows = client.sparse_table("rows", dim=64, **COUNTER)
        rows.assign(IDS, np.ones((len(IDS), 64)))
        with b.full_disk(100_000):  # It joins, and the table then outgrows it.
            ask(a, a, b).raise_for_status()
            error_once_stopped(a)
        rows.assign(ids, np.ones((len(ids), 64)))
        a.restart()
        assert error_once_stopped(a).startswith(f"server 1 ({b.url}): new rows would take")
        resize(a)
        assert (rows.pull(ids) == 1).all()
