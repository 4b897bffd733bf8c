"""What a replica answers, and what it refuses."""

import httpx
import numpy as np
import pytest
import safetensors.numpy
from pydantic import ValidationError

import paramserver as ps
from paramserver.app.settings import Settings

from ..helpers import SGD, Server, refused, run, until

ROWS = np.random.default_rng(0).standard_normal((100, 16), "f4")
IDS = np.arange(1, 101)


@pytest.fixture(scope="module")
def source():
    with ps.local(token="full", read_token="read") as client:
        adam = {"type": "adam", "weight_bounds": [-0.01, 0.01]}
        client.sparse_table("items", dim=16, optimizer=adam, padding_id=0).assign(IDS, ROWS)
        client.sparse_table("items8", dim=16, optimizer=SGD, dtype="int8").assign(IDS, ROWS)
        client.sparse_table("private", dim=2, optimizer=SGD)
        client.geo_table("geo", dim=2, workers=2).push([1], [[1, 2]])
        client.barrier("tower_rounds", workers=2)
        sync = {"mode": "sync", "barrier": "tower_rounds"}
        shapes = [{"name": "w", "shape": [2, 3]}]
        client.dense_table("tower", shapes=shapes, optimizer=SGD, **sync).assign(ROWS[0, :6])
        yield client


@pytest.fixture(scope="module")
def replica(source):
    with ps.local(
        follow=source.url, follow_token="read", follow_tables="items*,tow*,geo"
    ) as client:
        yield client


@pytest.fixture(scope="module")
def narrow(source):
    with ps.local(follow=source.url, follow_token="read", follow_dtype="float16") as client:
        yield client


def test_it_has_the_weights_that_match_and_no_state(replica):
    assert [table.name for table in replica.tables()] == ["geo", "items", "items8", "tower"]
    assert replica.table("items").inspect([1]).keys() == {"ids", "values", "age"}
    assert replica.table("tower").pull("w").tolist() == ROWS[0, :6].reshape(2, 3).tolist()
    with pytest.raises(ps.NotFound, match="--follow-tables"):
        replica.table("private")


@pytest.mark.parametrize("table", ["items", "items8", "geo"])
@pytest.mark.parametrize("training", [True, False])
def test_a_pull_gives_what_the_source_gives(source, replica, table, training):
    ids = np.arange(200)
    ours, theirs = (client.table(table) for client in (replica, source))
    assert (
        ours.pull(ids, training=training).tobytes() == theirs.pull(ids, training=training).tobytes()
    )
    assert ours.stats()["rows"] == theirs.stats()["rows"]


def test_rows_are_narrowed_but_never_widened(narrow):
    assert narrow.table("items").pull(IDS).tolist() == ROWS.astype("f2").tolist()
    assert narrow.table("items8").config["dtype"] == "int8"
    assert narrow.table("tower").pull().tolist() == ROWS[0, :6].tolist()


def test_replicas_share_an_epoch_but_not_cursors(source, replica, narrow):
    assert len({each.table("items").stats()["epoch"] for each in (source, replica, narrow)}) == 1
    cursor = replica.table("items").changes().cursor
    assert len(replica.table("items").changes(cursor).ids) == 0
    answer = httpx.post(f"{narrow.url}/v1/tables/items/changes", json={"cursor": cursor})
    refused(answer, 409, "stale_cursor", "another replica")


@pytest.mark.parametrize(
    ("method", "path", "body"),
    [
        ("POST", "tables/items/delete", {"ids": [1]}),
        ("POST", "tables/tower/push_dense_param", {"values": [0] * 6}),
        ("POST", "batch", {"ops": [{"table": "items", "op": "clear"}]}),
        ("POST", "tables", {"name": "new", "kind": "tensor"}),
        ("POST", "tables/items/copy", {"name": "new"}),
        ("PATCH", "tables/items", {"frozen": True}),
        ("DELETE", "tables/items", None),
        ("POST", "checkpoints", {"name": "new"}),
    ],
)
def test_writes_are_refused(source, replica, method, path, body):
    answer = httpx.request(method, f"{replica.url}/v1/{path}", json=body)
    refused(answer, 403, "read_only", "replica", source.url)
    assert replica.table("items").pull(IDS).tolist() == ROWS.tolist()


def test_info_and_metrics_show_role_and_lag(source, replica):
    names = "role", "follows", "follow_error"
    assert [source.info()[name] for name in (*names, "lag_seconds")] == ["primary", None, None, 0]
    assert [replica.info()[name] for name in names] == ["replica", source.url, None]
    lines = httpx.get(f"{replica.url}/metrics").text.splitlines()
    metrics = dict(line.rsplit(" ", 1) for line in lines if not line.startswith("#"))
    assert metrics['paramserver_role{role="replica"}'] == "1.0"
    assert float(metrics["paramserver_lag_seconds"]) > 0


def test_it_says_why_it_cannot_follow(source, replica):
    for url, reason in (source.url, "--follow-token"), (replica.url, "is a replica itself"):
        process = Server(follow=url, token="full")  # Its own token is not for the source.
        process.launch()
        with process.process, ps.Client(process.url, token="full") as client:
            try:
                until(lambda: client.info()["follow_error"])
                assert reason in client.info()["follow_error"]
            finally:
                assert process.stop() == 0


@pytest.mark.parametrize(
    ("flags", "reason"),
    [
        ({"data_dir": "data"}, "--data-dir does not go with --follow"),
        ({"checkpoint_every": "1m"}, "--checkpoint-every does not go with --follow"),
        ({"peers": "http://127.0.0.1:1", "rank": 0}, "--(peers|rank) does not go with --follow"),
        ({"follow": None, "follow_dtype": "int8"}, "--follow-dtype needs --follow"),
        ({"follow": "127.0.0.1:1"}, "not a server's URL"),
        ({"follow": "http://me:secret@127.0.0.1:1"}, "give --follow-token"),
    ],
)
def test_flags_that_make_no_sense_are_refused(flags, reason):
    with pytest.raises(ValidationError, match=reason):
        Settings(**{"follow": "http://127.0.0.1:1"} | flags)


def test_a_replica_can_be_exported(replica, tmp_path):
    path = tmp_path / "items.safetensors"
    done = run("export", path, "--table", "items", "--url", replica.url)
    assert done.returncode == 0, done.stderr
    saved = safetensors.numpy.load_file(path)
    assert saved["values"][saved["ids"].argsort()].tolist() == ROWS.tolist()
