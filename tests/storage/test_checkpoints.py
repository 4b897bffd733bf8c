import itertools
import json
import os
import shutil
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx
import numpy as np
import pytest
import safetensors.numpy
from numpy.testing import assert_array_equal

import paramserver as ps
from paramserver.app.storage import FORMAT
from paramserver.transport.processes import free_port

from .. import scenario
from ..helpers import SUM, ZEROS, Server, contents, lossy, refused, run, until
from ..rules import ALL_RULES

COUNTER = {"dim": 1, "optimizer": SUM, "initializer": ZEROS}


@pytest.fixture(scope="module")
def saving(tmp_path_factory):
    folder = tmp_path_factory.mktemp("checkpoints")
    with ps.local(checkpoint_dir=folder) as client:
        yield client.url, folder


@pytest.fixture
def folder(saving):
    return saving[1]


@pytest.fixture
def client(saving):
    """Of a server with no tables and no checkpoints."""
    with ps.Client(saving[0], worker=0) as client:
        while tables := client.tables():
            for table in tables:
                httpx.delete(f"{client.url}/v1/tables/{table.name}")
        for checkpoint in saving[1].iterdir():
            shutil.rmtree(checkpoint)
        yield client


def test_every_optimizer_goes_on_with_the_same_bits_after_a_restart(tmp_path):
    def steps(client, prefix, numbers):
        for n, rule in enumerate(ALL_RULES):
            config = {"optimizer": rule, "initializer": {"type": "normal", "seed": 1}}
            sparse = client.sparse_table(f"{prefix}{n}.sparse", dim=3, **config)
            dense = client.dense_table(f"{prefix}{n}.dense", size=140_000, **config)
            for step in numbers:
                random = np.random.default_rng(step)
                sparse.push(random.integers(0, 12, 8), random.normal(size=(8, 3)))
                dense.push(random.random(140_000, np.float32) - 0.5)

    with ps.local(checkpoint_dir=tmp_path) as client:
        steps(client, "a", range(10))
        client.save_checkpoint("halfway")
    with ps.local(checkpoint_dir=tmp_path, restore="halfway") as client:
        steps(client, "a", range(10, 20))
        steps(client, "b", range(20))
        tables = contents(client)
    for name in [name for name in tables if name.startswith("a")]:
        assert tables[name] | {"config": None} == tables[f"b{name[1:]}"] | {"config": None}


def test_full_plus_deltas_equals_the_live_tables_and_goes_on_alike(client):
    scenario.create(client)
    saved, base = {}, None
    for number in range(4):
        scenario.train(client, range(3 * number, 3 * number + 3))
        base = client.save_checkpoint(f"c{number}", base=base, meta={"n": number})["name"]
        saved[number] = contents(client)
    assert saved[3]["clicks"]["evicted"] > 0
    for number in (3, 0, 2):
        assert client.load_checkpoint(f"c{number}") == {"n": number}
        assert contents(client) == saved[number]
    scenario.train(client, range(9, 12))
    for name in saved[3].keys() - {"round"}:  # whose version counts our joining again
        assert contents(client)[name] == saved[3][name]


def test_a_checkpoint_holds_the_last_closed_round_and_no_held_pushes(client):
    scenario.create(client)
    scenario.train(client, range(2))
    weights = client.table("tower").pull()
    scenario.begin_step(client, 2)
    client.save_checkpoint("mid-round")
    client.table("round").wait()
    client.load_checkpoint("mid-round")
    assert client.table("round").wait().round == 2
    assert_array_equal(client.table("tower").pull(), weights)


def test_a_delta_is_small_also_after_a_load_and_whole_after_a_clear(client):
    table = client.sparse_table("rows", **COUNTER)
    client.dense_table("unchanged", size=100_000, optimizer=SUM)
    table.push(range(50_000), np.ones((50_000, 1)))
    client.save_checkpoint("full")
    client.load_checkpoint("full")
    with pytest.warns(ps.EpochWarning):
        table.push([1], [[1]])
    assert client.save_checkpoint("delta", base="full")["bytes"] < 2000
    table.clear()
    table.push([7], [[7]])
    client.save_checkpoint("cleared", base="delta")
    for name, rows, values in [("delta", 50_000, [2, 1]), ("cleared", 1, [0, 7])]:
        client.load_checkpoint(name)
        table = client.table("rows")
        assert (table.stats()["rows"], table.pull([1, 7])[:, 0].tolist()) == (rows, values)


def test_a_delta_on_a_base_from_another_history_is_whole(client):
    table = client.sparse_table("rows", **COUNTER)
    client.save_checkpoint("root")
    table.push([1], [[1]])
    client.save_checkpoint("abandoned", base="root")
    client.load_checkpoint("root")
    client.table("rows").push([2], [[2]])
    client.save_checkpoint("other", base="abandoned")
    client.load_checkpoint("other")
    assert client.table("rows").scan().ids.tolist() == [2]


def test_under_load_weights_and_state_come_from_the_same_update(client, folder):
    """With gradients of 1, Adagrad's sum counts a row's updates, as does the twin's weight."""
    ids, stop = np.arange(60_000), threading.Event()
    rows = client.sparse_table(
        "rows", dim=8, optimizer={"type": "adagrad", "lr": 1}, initializer=ZEROS
    )
    twin = client.sparse_table("twin", **COUNTER)

    def push(seed):
        random = np.random.default_rng(seed)
        while not stop.is_set():
            some = random.choice(ids, 20_000, replace=False)
            with client.batch() as batch:
                batch.push(rows, some, np.ones((len(some), 8), np.float32))
                batch.push(twin, some, np.ones((len(some), 1)))

    with ThreadPoolExecutor() as pool:
        pushers = [pool.submit(push, seed) for seed in range(3)]
        for number in range(3):
            until(lambda n=number: twin.stats()["version"] > 10 * (n + 1))
            client.save_checkpoint(f"c{number}")
        stop.set()
        assert [pusher.result() for pusher in pushers] == [None] * 3
    for number in range(3):
        client.load_checkpoint(f"c{number}")
        saved = client.table("rows").inspect(ids)
        updates = saved["state_sum"].astype(int)
        moved = np.cumsum([0, *(1 / np.sqrt(np.arange(1, updates.max() + 1)))])
        np.testing.assert_allclose(saved["values"], -moved[updates], rtol=1e-5)
        assert_array_equal(client.table("twin").pull(saved["ids"])[:, 0], updates[:, 0])
    files = [safetensors.numpy.load_file(file) for file in (folder / "c2").glob("*.safetensors")]
    assert sum(len(file["ids"]) for file in files) == 2 * len(saved["ids"])


def edit_text(old, new):
    return lambda path: path.write_text(path.read_text().replace(old, new))


@pytest.mark.parametrize(
    ("file", "damage", "mention"),
    [
        ("full/000000.safetensors", lambda path: path.unlink(), "missing"),
        ("full/000000.safetensors", lambda path: os.truncate(path, 100), "should have"),
        (
            "delta/000001.safetensors",
            lambda p: p.write_bytes(p.read_bytes()[:-1] + b"\1"),
            "checksum",
        ),
        ("full/manifest.json", lambda path: shutil.rmtree(path.parent), "missing"),
        ("delta/manifest.json", lambda path: os.truncate(path, 100), "cut short"),
        ("delta/manifest.json", edit_text('"version": 2', '"version": 3'), "checksum"),
        ("delta/manifest.json", edit_text(f'"format": {FORMAT}', '"format": 99'), "upgrade"),
    ],
)
def test_damage_is_named_and_changes_nothing(client, folder, file, damage, mention):
    table = client.sparse_table("rows", shards=1, **COUNTER)
    for name, base in [("full", None), ("delta", "full"), (None, None)]:
        table.push([1], [[1]])
        if name:
            client.save_checkpoint(name, base=base)
    damage(folder / file)
    for action in ("load", "verify"):
        reply = httpx.post(f"{client.url}/v1/checkpoints/delta/{action}")
        refused(reply, 422, "damaged_checkpoint", file, mention)
    assert table.pull(1) == [3]
    assert len(client.checkpoints()) >= 1


def test_a_large_table_is_verified_before_it_is_replaced(client, folder):
    table = client.dense_table("large", size=40_000_000, optimizer=SUM)
    client.save_checkpoint("a")
    table.push(np.ones(40_000_000, np.float32))
    last = max((folder / "a").glob("*.safetensors"))
    last.rename(folder / "aside")
    with pytest.raises(ps.InvalidInput, match=last.name):
        client.load_checkpoint("a")
    assert table.pull().all()
    (folder / "aside").rename(last)
    client.load_checkpoint("a")
    assert not client.table("large").pull().any()


def test_refusals(client, url):
    client.save_checkpoint("a")
    client.save_checkpoint("b", base="a")
    with httpx.Client(base_url=f"{client.url}/v1") as http:
        refused(http.post("/checkpoints", json={"name": "a"}), 409, "checkpoint_exists")
        refused(http.delete("/checkpoints/a"), 409, "checkpoint_in_use", "delete b")
        refused(http.post("/checkpoints/c/load"), 404, "checkpoint_not_found")
        refused(
            http.post("/checkpoints", json={"name": "c", "base": "x"}), 404, "checkpoint_not_found"
        )
        for bad in [{"name": "../c"}, {"name": "c", "base": "/etc"}, {"name": "c", "meta": 10**30}]:
            refused(http.post("/checkpoints", json=bad), 422, "invalid_input")
        refused(http.delete("/checkpoints/%2E%2E"), 422, "invalid_input")
    refused(httpx.post(f"{url}/v1/checkpoints", json={"name": "a"}), 409, "no_checkpoint_dir")


def test_lost_replies_save_load_and_delete_once(client):
    table = client.sparse_table("rows", **COUNTER)
    pattern = itertools.cycle([False, True])

    def drops():
        lost = next(pattern)
        if lost:
            client.table("rows").push([1], [[1]])
        return lost

    with lossy(client.url, drops) as proxy, ps.Client(proxy.url) as through:
        through.save_checkpoint("a")
        through.load_checkpoint("a")
        through.delete_checkpoint("a")
    assert proxy.dropped == 3
    # A second load would have undone the push that came after the first.
    assert client.table(table.name).pull(1) == [2]


def test_retention_the_command_line_and_restore(tmp_path):
    flags = {"checkpoint_dir": tmp_path / "saved", "keep_checkpoints": 2}
    with Server(**flags) as server, ps.Client(server.url) as client:

        def command(*arguments):
            return run("checkpoint", *arguments, "--url", server.url)

        table = client.sparse_table("rows", **COUNTER)
        kept = []
        for name, base in [("a", None), ("b", "a"), ("c", "b"), ("d", None), ("e", "d")]:
            table.push([1], [[1]])
            client.save_checkpoint(name, base=base)
            kept.append("".join(entry["name"] for entry in client.checkpoints()))
        assert kept == ["a", "ab", "abc", "abcd", "de"]
        assert command("save", "f", "--base", "e", "--meta", '{"epoch": 3}').returncode == 0
        assert "delta on e" in command("list").stdout
        assert '{"epoch":3}' in command("load", "f").stdout
        assert command("verify", "f").returncode == 0
        assert "no checkpoint 'a'" in command("verify", "a").stderr

    with (
        Server(data_dir=tmp_path / "data", restore="f", **flags) as server,
        ps.Client(server.url) as client,
    ):
        client.table("rows").push([1], [[1]])
        shutil.rmtree(tmp_path / "saved")
        server.restart()  # The flag is still there, and must not undo the push.
        assert client.table("rows").pull(1) == [6]


@pytest.fixture
def bucket(weed, tmp_path):
    """The environment in which a server reaches s3://models, on a real S3 server on loopback."""
    identity = {"name": "test", "actions": ["Admin", "Read", "Write", "List"]}
    identity["credentials"] = [{"accessKey": "key", "secretKey": "secret"}]
    (tmp_path / "s3.json").write_text(json.dumps({"identities": [identity]}))
    services = ["master", "volume", "filer", "s3"]
    ports = {f"{name}.port{kind}": free_port() for name in services for kind in ("", ".grpc")}
    flags = {"ip": "127.0.0.1", "ip.bind": "127.0.0.1", "dir": tmp_path, **ports}
    flags |= {"s3": "true", "s3.config": tmp_path / "s3.json", "s3.port.iceberg": 0}
    flags |= {"master.telemetry": "false", "master.volumeSizeLimitMB": 64, "master.peers": "none"}
    endpoint = f"http://127.0.0.1:{ports['s3.port']}"
    command = [weed, "server", *(f"-{name}={value}" for name, value in flags.items())]
    with subprocess.Popen(command, cwd=tmp_path, stderr=subprocess.DEVNULL) as process:
        try:
            signed = ["--aws-sigv4", "aws:amz:us-east-1:s3", "--user", "key:secret"]
            create = ["curl", "-sf", "--noproxy", "*", "-X", "PUT", *signed, f"{endpoint}/models"]
            until(lambda: subprocess.run(create).returncode == 0, 90)
            yield os.environ | {
                "AWS_ENDPOINT_URL": endpoint,
                "AWS_ACCESS_KEY_ID": "key",
                "AWS_SECRET_ACCESS_KEY": "secret",
                "AWS_DEFAULT_REGION": "us-east-1",
                "AWS_EC2_METADATA_DISABLED": "true",
            }
        finally:
            process.kill()


def test_checkpoints_in_s3(bucket):
    with (
        Server(bucket, checkpoint_dir="s3://models/job") as server,
        ps.Client(server.url, worker=0) as client,
    ):
        scenario.create(client)
        client.dense_table("large", size=5_000_000, optimizer=SUM, initializer={"type": "uniform"})
        for name, base in [("old", None), ("full", None), ("delta", "full")]:
            scenario.train(client, range(2))
            client.save_checkpoint(name, base=base)
        client.delete_checkpoint("old")
        expected = contents(client)
        server.flags["restore"] = "delta"
        server.restart()
        assert contents(client) == expected
        assert [entry["name"] for entry in client.checkpoints()] == ["full", "delta"]


def test_a_delete_that_is_retried_after_a_kill_is_a_repeat(tmp_path):
    with Server(data_dir=tmp_path) as server, ps.Client(server.url) as client:

        def delete(key):
            url, headers = f"{server.url}/v1/checkpoints/old", {"idempotency-key": key}
            return httpx.delete(url, headers=headers)

        client.save_checkpoint("old")
        assert delete("me:1").json() == {"deleted": "old"}
        server.restart()
        assert delete("me:1").json() == {"deleted": "old", "replayed": True}
        for _ in range(2):
            refused(delete("me:2"), 404, "checkpoint_not_found")
