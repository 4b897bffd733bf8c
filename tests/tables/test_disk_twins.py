"""A table on disk with a tiny memory, beside its twin in memory, through all that can be done."""

import random

import numpy as np
import pytest

import paramserver as ps

from ..helpers import Server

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
}
ACTIONS = {"push": 50, "pull": 20, "assign": 5, "delete": 5, "inspect": 5, "shrink": 1}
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


@pytest.mark.parametrize("name", CONFIGS)
def test_twins_keep_the_same_bits(tmp_path, name):
    chance, numbers = random.Random(name), np.random.default_rng(0)
    config = {"dim": 5, "initializer": {"type": "uniform", "seed": 1}} | CONFIGS[name]
    with (
        Server(data_dir=tmp_path, snapshot_after="1MiB") as server,
        ps.Client(server.url) as client,
    ):
        twins = (
            client.sparse_table("near", **config),
            client.sparse_table("far", **config, storage=TINY),
        )
        saved = None
        for step in range(400):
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
            elif action == "shrink":
                assert twins[0].shrink() == twins[1].shrink()
            elif action == "kill":
                server.restart()
            elif action == "save":
                client.save_checkpoint(f"c{step}", base=saved)
                saved = f"c{step}"
            elif action == "load" and saved:
                client.load_checkpoint(saved)
            elif action == "move":
                for storage in ({"type": "memory"}, TINY | {"memory": "64KiB"}, TINY):
                    twins[0].update(frozen=False)  # so that the versions stay level
                    twins[1].update(storage=storage)
        stats = twins[1].stats()
        assert stats["disk_bytes"] > 0
        assert same(*map(everything, twins))
        assert 0 < twins[1].stats()["hit_rate"] < 1
        server.restart()
        assert same(*map(everything, twins))
