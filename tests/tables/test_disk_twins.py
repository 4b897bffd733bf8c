"""A table on disk with a tiny memory, beside its twin in memory, through all that can be done."""

import random

import numpy as np
import pytest

import paramserver as ps

from ..helpers import Server, until
from ..storage.row_files import filled, ones

pytestmark = pytest.mark.filterwarnings("ignore::paramserver.EpochWarning")

TINY = {"type": "disk", "memory": "8KiB"}
ADAGRAD = {"type": "adagrad", "lr": 0.1}
CONFIGS = {
    "plain": {"optimizer": ADAGRAD},
    "narrow": {"optimizer": {"type": "adam", "lr": 0.1}, "dtype": "int8", "keep_keys": True},
    "bounded": {
        "optimizer": {"type": "rowwise_adagrad", "lr": 0.1},
        "dtype": "bfloat16",
        "admission": {"type": "count", "threshold": 2},
        "eviction": {"max_rows": 700, "max_unseen": 2},
    },
    "held": {"optimizer": ADAGRAD, "mode": "sync", "accessor": "ctr", "padding_id": 3},
    "geo": {"workers": 2},
}
ACTIONS = {"push": 50, "pull": 20, "assign": 5, "delete": 5, "inspect": 5, "shrink": 1}
ACTIONS |= {"bags": 5, "group": 10, "changes": 3, "copy": 1, "clear": 0.3}
ACTIONS |= {"kill": 1, "save": 2, "load": 0.7, "move": 0.7}


def same(first, second):
    if isinstance(first, dict):
        return first.keys() == second.keys() and all(same(first[k], second[k]) for k in first)
    if isinstance(first, np.ndarray) and first.dtype.kind in "fiu":
        return first.shape == second.shape and first.tobytes() == second.tobytes()
    return np.array_equal(first, second)


def everything(table):
    ids, cursor = [], None
    while True:
        page = table.scan(cursor=cursor, limit=400)
        assert same(page.values, table.pull(page.ids))
        ids.append(page.ids)
        if (cursor := page.cursor) is None:
            return table.inspect(np.sort(np.concatenate(ids)))


def changes(table, cursor):
    rows, deleted = {}, set()
    while True:
        try:
            page = table.changes(cursor, limit=400)
        except ps.Conflict:  # More were deleted than it remembers.
            return None, None
        rows |= {id_: row.tobytes() for id_, row in zip(page.ids, page.values, strict=True)}
        deleted, cursor = deleted | set(page.deleted), page.cursor
        if not page.more:
            return (rows, deleted), cursor


@pytest.mark.parametrize("name", CONFIGS)
def test_twins_keep_the_same_bits(tmp_path, name):
    chance, numbers = random.Random(name), np.random.default_rng(0)
    config = {"dim": 5, "initializer": {"type": "uniform", "seed": 1}} | CONFIGS[name]
    with (
        Server(data_dir=tmp_path, snapshot_after="1MiB") as server,
        ps.Client(server.url) as client,
    ):
        create = client.geo_table if name == "geo" else client.sparse_table
        twins = create("near", **config), create("far", **config, storage=TINY)
        saved, cursors = None, [None, None]
        for step in range(200):
            ids = numbers.zipf(1.1, chance.choice([1, 30, 600])).astype(np.uint64) % 2000
            rows = {"keys": [f"key{id}" for id in ids]} if config.get("keep_keys") else {"ids": ids}
            values = numbers.normal(size=(len(ids), 5)).astype(np.float32)
            (action,) = chance.choices(list(ACTIONS), list(ACTIONS.values()))
            if action in ("push", "assign"):
                for table in twins:
                    getattr(table, action)(
                        **rows, **{"grads" if action == "push" else "values": values}
                    )
                    if name == "held" and step % 3 == 0:
                        table.pour()
            elif action in ("pull", "delete", "inspect"):
                assert same(*(getattr(table, action)(**rows) for table in twins))
            elif action == "bags":
                bags = rows | {"offsets": [0, len(ids) // 3, len(ids)], "combiner": "mean"}
                for table in twins:
                    table.push(**bags, grads=values[[0, -1]])
                assert same(*(table.pull(**bags) for table in twins))
            elif action == "group":
                with client.batch() as batch:
                    for table in twins:
                        batch.push(table, **rows, grads=values)
                    pulled = [batch.pull(table, **rows) for table in twins]
                assert same(*(each.result() for each in pulled))
            elif action == "changes":
                (near, cursors[0]), (far, cursors[1]) = map(changes, twins, cursors)
                assert near == far
            elif action == "copy":
                copies = [table.copy(f"{table.name}-copy", dim=6) for table in twins]
                assert same(*map(everything, copies))
                for table in copies:
                    table.drop()
            elif action == "clear":
                cursors = [None, None]
                for table in twins:
                    table.clear()
            elif action == "shrink":
                assert twins[0].shrink() == twins[1].shrink()
            elif action == "kill":
                server.restart()
            elif action == "save":
                client.save_checkpoint(f"c{step}", base=saved)
                saved = f"c{step}"
            elif action == "load" and saved:
                client.load_checkpoint(saved)
                cursors = [None, None]
            elif action == "move":
                cursors = [None, None]
                for storage in ({"type": "memory"}, TINY | {"memory": "64KiB"}, TINY):
                    twins[0].update(frozen=False)  # so that the versions stay level
                    twins[1].update(storage=storage)
        stats = twins[1].stats()
        assert stats["disk_bytes"] > 0
        assert same(*map(everything, twins))
        assert 0 < twins[1].stats()["hit_rate"] < 1
        server.restart()
        assert same(*map(everything, twins))


def test_rows_on_disk_expire(tmp_path):
    with ps.local(data_dir=tmp_path) as client:
        table = filled(client, "items", 2000, eviction={"ttl_seconds": 1000})
        table.update(eviction={"ttl_seconds": 0.2})
        until(lambda: table.stats()["rows"] == 0)
        table.update(eviction={"ttl_seconds": 1000})
        table.push(ids := np.arange(2000), ones(ids))
        assert same(table.pull(ids), ones(ids))
