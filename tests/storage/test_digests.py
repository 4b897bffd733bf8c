"""Digests agree between a table and its snapshot plus the log, and show any other difference."""

import asyncio
from contextlib import closing
from copy import deepcopy

import numpy as np
import pytest

import paramserver as ps
from paramserver.app.engine import Call, Engine
from paramserver.app.engine.calls import from_record, parse_call
from paramserver.app.engine.catalog import Create
from paramserver.app.settings import Settings
from paramserver.app.storage import snapshots
from paramserver.app.storage.cuts import Cut
from paramserver.app.storage.data_dir import DataDir
from paramserver.app.storage.digests import digests
from paramserver.app.storage.folder import Folder
from paramserver.app.tables.rows import view
from paramserver.app.tables.views import Abandoned
from paramserver.protocol.layout import Share

from .. import scenario
from ..helpers import SUM, ZEROS, Server

ADAM = {"type": "adam", "lr": 0.1}


def run_job(client):
    scenario.create(client)
    sync = {"mode": "sync", "barrier": "round", "optimizer": ADAM}
    words = client.sparse_table("words", dim=3, dtype="bfloat16", keep_keys=True, **sync)
    small = {"eviction": {"max_rows": 10}, "admission": {"type": "count", "threshold": 2}}
    halves = client.sparse_table("halves", dim=5, dtype="float16", optimizer=ADAM, **small)
    brief = client.sparse_table("brief", dim=1, optimizer=SUM, eviction={"ttl_seconds": 0.2})
    for step in range(8):
        scenario.begin_step(client, step)
        random = np.random.default_rng(step)
        for _ in range(20 if step == 2 else 2):  # So many that the shard adds them up early.
            keys = [f"wörd {n}" * n for n in random.integers(1, 12, 8)]
            words.push(keys=keys, grads=random.normal(size=(8, 3)))
        words.push([step], [[1, 2, 3]])
        words.delete(keys=keys[:2])
        halves.push(random.integers(0, 30, 16), random.normal(size=(16, 5)))
        brief.push([step], [[1]])
        client.table("variables").send("scalar", np.float32(step))
        if step == 4:
            client.table("tower").update(optimizer={"type": "adagrad"})
            client.table("rows").update(shards=3)
            halves.update(eviction={"max_rows": 5})
            client.table("clicks").copy("copied")
            client.table("geo").clear()
        client.table("round").wait()


@pytest.fixture(scope="module")
def log(tmp_path_factory):
    """The records that a real server logs for that job."""
    path = tmp_path_factory.mktemp("data")
    with Server(data_dir=path) as server, ps.Client(server.url, worker=0) as client:
        run_job(client)
    with closing(DataDir(path, Share())) as directory:
        snapshot, log, next_log = directory.open()
        with closing(log):
            return [record["ops"] for _, record in directory.records(snapshot, log, next_log)]


def new_engine():
    engine = Engine(Settings())
    engine.catalog.is_replaying = True
    engine.scheduler.start()
    engine.rewrites.start()
    return engine


async def apply(engine, calls):
    await (await engine.commit_directly(calls)).done


def cut_of(engine):
    return Cut(engine.catalog.tables, None, with_open_round=True)


def from_snapshot(engine, path):
    path.mkdir()
    folder, copy = Folder.at(str(path)), new_engine()
    snapshot = snapshots.Snapshot(folder, cut_of(engine).write(folder))
    copy.catalog.tables.update(snapshots.load_snapshot(snapshot, copy.catalog.context))
    return copy


def test_a_snapshot_and_the_log_give_the_digests_of_the_original(log, tmp_path):
    async def follow():
        original, copy, seen = new_engine(), new_engine(), set()
        for number, record in enumerate(log):
            if number % 23 == 0:  # A copy of a copy, so that a difference is never forgotten.
                copy = from_snapshot(copy, tmp_path / str(number))
            for engine in original, copy:
                await apply(engine, from_record(deepcopy(record)))
            expected = digests(cut_of(original))
            assert digests(cut_of(copy)) == expected, (number, record)
            seen |= expected.items()
        assert len(expected) == 12
        assert len(seen) > 100

    asyncio.run(follow())


def test_writes_after_the_cut_and_the_size_of_parts_do_not_matter(log, monkeypatch):
    async def follow():
        engine, half = new_engine(), len(log) // 2
        for record in log[:half]:
            await apply(engine, from_record(deepcopy(record)))
        expected = digests(cut_of(engine))
        monkeypatch.setattr(view, "PART_BYTES", 200)
        cut = cut_of(engine)
        for record in log[half:]:
            await apply(engine, from_record(deepcopy(record)))
        assert cut.backlog > 0
        assert digests(cut) == expected != digests(cut_of(engine))
        assert cut.bytes_written > 0

    asyncio.run(follow())


async def digest_after(config, op, fields):
    """Of a table with a fixed epoch, after one write."""
    engine = new_engine()
    for each in {"name": "round", "kind": "barrier", "workers": 2}, {"name": "t", **config}:
        await apply(engine, [Call(each["name"], Create.parse({"config": each}))])
    engine.catalog["t"].epoch = "fixed"
    await apply(engine, [parse_call("t", op, fields)])
    return digests(cut_of(engine))["t"]


SPARSE = {"kind": "sparse", "dim": 1, "optimizer": SUM, "initializer": ZEROS}
DENSE = {"kind": "dense", "size": 2, "optimizer": SUM, "initializer": ZEROS}
SYNC = {"mode": "sync", "barrier": "round"}
STILL = {"optimizer": ADAM | {"lr": 0}}  # Only its state moves.
ROWS, ELEMENTS = {"ids": [1, 2], "grads": [[1], [2]]}, {"grads": [1, 2]}
SWAPPED, ROUND = {"grads": [[2], [1]]}, {"worker": 0, "round": 0}
COUNTED = {"admission": {"type": "count", "threshold": 9}}
VARIABLE = {"name": "v", "values": [1, 2]}
STEPS = {"kind": "global_step", "schedule": {"type": "exponential", "gamma": 0.5}}
DIFFERENCES = {
    "weights": (SPARSE, "push_sparse", ROWS, SWAPPED),
    "ids": (SPARSE, "push_sparse", ROWS, {"ids": [1, 3]}),
    "narrow": (SPARSE | {"dtype": "bfloat16"}, "push_sparse", ROWS, SWAPPED),
    "int8": (SPARSE | {"dtype": "int8"}, "push_sparse", ROWS, SWAPPED),
    "geo": (SPARSE | {"kind": "geo", "workers": 2}, "push_sparse", ROWS, SWAPPED),
    "state": (SPARSE | STILL, "push_sparse", ROWS, SWAPPED),
    "counts": (
        SPARSE | COUNTED,
        "push_sparse",
        {"ids": [1, 1, 2], "grads": [[0]] * 3},
        {"ids": [1, 2, 2]},
    ),
    "held": (SPARSE | SYNC, "push_sparse", ROWS | ROUND, SWAPPED),
    "holder": (SPARSE | SYNC, "push_sparse", ROWS | ROUND, {"worker": 1}),
    "held lr": (SPARSE | SYNC, "push_sparse", ROWS | ROUND, {"lr": 0.5}),
    "elements": (DENSE, "push_dense", ELEMENTS, {"grads": [2, 1]}),
    "dense state": (DENSE | STILL, "push_dense", ELEMENTS, {"grads": [2, 1]}),
    "dense held": (DENSE | SYNC, "push_dense", ELEMENTS | ROUND, {"grads": [2, 1]}),
    "values": ({"kind": "tensor"}, "send", VARIABLE, {"values": [2, 1]}),
    "shape": ({"kind": "tensor"}, "send", VARIABLE, {"values": [[1, 2]]}),
    "lod": ({"kind": "tensor"}, "send", VARIABLE, {"lod": [[0, 2]]}),
    "step": (STEPS, "push_global_step", {"steps": 1}, {"steps": 2}),
    "arrival": ({"kind": "barrier", "workers": 2}, "barrier", ROUND, {"worker": 1}),
}


@pytest.mark.parametrize("what", DIFFERENCES)
def test_one_difference_changes_the_digest(what):
    config, op, fields, change = DIFFERENCES[what]
    first, same, other = (
        asyncio.run(digest_after(config, op, each)) for each in (fields, fields, fields | change)
    )
    assert first == same != other


def test_a_kept_key_and_a_config_change_the_digest():
    kept, grads = SPARSE | {"keep_keys": True}, {"grads": [[1]]}
    by_id = grads | {"ids": ps.hash_ids(["word"]).tolist()}
    cases = [(kept, grads | {"keys": ["word"]}), (kept, by_id), (kept | {"shards": 3}, by_id)]
    assert len({asyncio.run(digest_after(c, "push_sparse", fields)) for c, fields in cases}) == 3


def test_a_closed_cut_has_no_digests():
    cut = Cut({}, None, with_open_round=True)
    cut.close()
    with pytest.raises(Abandoned):
        digests(cut)
