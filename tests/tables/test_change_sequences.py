"""Random training, changes, copies, deltas and kills, beside a model in plain Python."""

import itertools
import random
from copy import deepcopy

import httpx
import numpy as np
import pytest
import xxhash

import paramserver as ps

from ..helpers import SUM, Cluster, Server, contents

pytestmark = pytest.mark.filterwarnings("ignore::paramserver.EpochWarning")

UNIFORM = {"type": "uniform", "low": -1, "high": 1}
IDS, WIDEST, SIZES = range(40), 5, {"a": 3, "b": 1, "c": 7, "d": 4}
OPTIMIZERS = [
    {"type": "sgd", "lr": 0.5, "momentum": 0.0},
    {"type": "sgd", "lr": 0.5, "momentum": 0.5},
    {"type": "adagrad", "lr": 0.5, "initial_accumulator_value": 1.0},
    {"type": "adagrad", "lr": 0.25, "initial_accumulator_value": 2.0},
    {"type": "rowwise_adagrad", "lr": 0.5, "initial_accumulator_value": 1.0},
    {"type": "adam", "lr": 0.25},
]


def fresh_state(optimizer):
    """What is kept for each weight, and what for each row."""
    start = optimizer.get("initial_accumulator_value")
    return {
        "sgd": ({"buffer": 0} if optimizer.get("momentum") else {}, {}),
        "adagrad": ({"sum": start}, {}),
        "rowwise_adagrad": ({}, {"sum": start}),
        "adam": ({"m": 0, "v": 0}, {"t": 0}),
    }[optimizer["type"]]


class Row:
    """A sparse row by column, or a dense table by entry and position."""

    def __init__(self, weights, optimizer):
        self.cells, self.shared = {}, {}
        self.change(weights, optimizer, optimizer)

    def change(self, first_values, old, new):
        each, shared = fresh_state(new)

        def kept(state, fresh):
            return fresh | {k: state[k] for k in fresh if k in state and old["type"] == new["type"]}

        cells = {key: self.cells.get(key, {"w": first}) for key, first in first_values.items()}
        self.cells = {key: {"w": cell["w"], **kept(cell, each)} for key, cell in cells.items()}
        self.shared = kept(self.shared, shared)

    def step(self, grads, optimizer):
        kind, shared = optimizer["type"], self.shared
        if kind == "rowwise_adagrad":
            shared["sum"] += sum(g * g for g in grads) / len(grads)
        if kind == "adam":
            shared["t"] += 1
        for cell, g in zip(self.cells.values(), grads, strict=True):
            if "buffer" in cell:
                g = cell["buffer"] = optimizer["momentum"] * cell["buffer"] + g
            elif kind == "adagrad":
                cell["sum"] += g * g
                g /= cell["sum"] ** 0.5
            elif kind == "rowwise_adagrad":
                g /= shared["sum"] ** 0.5
            elif kind == "adam":
                cell["m"], cell["v"] = 0.9 * cell["m"] + 0.1 * g, 0.999 * cell["v"] + 0.001 * g * g
                root = (cell["v"] / (1 - 0.999 ** shared["t"])) ** 0.5
                g = cell["m"] / (1 - 0.9 ** shared["t"]) / (root + 1e-8)
            cell["w"] -= optimizer["lr"] * g

    def weights(self):
        return [cell["w"] for cell in self.cells.values()]


def gradient(rng, size):
    return [rng.choice([-2, -1, 1, 2, 3]) for _ in range(size)]


class SparseModel:
    def __init__(self, client, name):
        self.name, self.rows = name, {}
        self.config = {"dim": 3, "optimizer": OPTIMIZERS[0], "padding_id": None}
        client.sparse_table(name, initializer=UNIFORM, **self.config)
        seeded = UNIFORM | {"seed": xxhash.xxh64_intdigest(name.encode())}
        twin = client.sparse_table("twin", dim=WIDEST, optimizer=SUM, initializer=seeded)
        self.first = twin.pull(list(IDS)).tolist()
        twin.drop()

    def first_values(self, id):
        return dict(enumerate(self.first[id][: self.config["dim"]]))

    def row(self, id):
        return self.rows.get(id) or Row(self.first_values(id), self.config["optimizer"])

    def train(self, rng, table):
        ids, gone = rng.sample(IDS, 8), rng.choice(IDS)
        grads = [gradient(rng, self.config["dim"]) for _ in ids]
        table.push(ids, grads)
        table.delete([gone])
        for id, own in zip(ids, grads, strict=True):
            self.rows[id] = self.row(id)
            self.rows[id].step(own, self.config["optimizer"])
        self.rows.pop(gone, None)
        self.rows.pop(self.config["padding_id"], None)

    def choices(self, rng, is_copy):
        return {
            "padding_id": rng.choice([None, rng.choice(IDS)]),
            "eviction": {"max_unseen": rng.choice([None, 9])},
            "admission": rng.choice([None, {"type": "count", "threshold": 1}]),
            "accessor": rng.choice(["default", "ctr"]),
        } | ({"dim": rng.randint(1, WIDEST)} if is_copy else {})

    def change(self, changes):
        old, self.config = self.config, self.config | changes
        self.rows.pop(self.config["padding_id"], None)
        for id, row in self.rows.items():
            row.change(self.first_values(id), old["optimizer"], self.config["optimizer"])

    def clear(self):
        self.rows = {}

    def check(self, table):
        wanted = np.array([self.row(id).weights() for id in IDS])
        wanted[[id == self.config["padding_id"] for id in IDS]] = 0
        np.testing.assert_allclose(table.pull(list(IDS)), wanted, atol=1e-4)
        assert sorted(table.scan().ids) == sorted(self.rows)


class DenseModel:
    def __init__(self, client, name):
        self.name = name
        self.config = {"shapes": self.shapes("ac"), "optimizer": OPTIMIZERS[0]}
        client.dense_table(name, initializer=UNIFORM, **self.config)
        seeded = UNIFORM | {"seed": xxhash.xxh64_intdigest(name.encode())}
        twin = client.dense_table("twin", size=20, optimizer=SUM, initializer=seeded)
        self.first = twin.pull().tolist()
        twin.drop()
        self.clear()

    def shapes(self, names):
        return [{"name": name, "shape": [SIZES[name]]} for name in names]

    def first_values(self):
        names = [entry["name"] for entry in self.config["shapes"]]
        keys = [(name, n) for name in names for n in range(SIZES[name])]
        return dict(zip(keys, self.first, strict=False))

    def train(self, rng, table):
        table.push(grads := gradient(rng, len(self.row.cells)))
        self.row.step(grads, self.config["optimizer"])

    def choices(self, rng, is_copy):
        return {"shapes": self.shapes(rng.sample(sorted(SIZES), rng.randint(1, 4)))}

    def change(self, changes):
        old, self.config = self.config, self.config | changes
        self.row.change(self.first_values(), old["optimizer"], self.config["optimizer"])

    def clear(self):
        self.row = Row(self.first_values(), self.config["optimizer"])

    def check(self, table):
        np.testing.assert_allclose(table.pull(), self.row.weights(), atol=1e-4)


@pytest.fixture(scope="module", params=[1, 3], ids=["alone", "cluster"])
def servers(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("sequences")
    flags = {"checkpoint_dir": folder / "checkpoints", "snapshot_after": "1MiB"}
    if request.param == 1:
        with Server(data_dir=folder / "data", **flags) as server:
            yield [server]
    else:
        with Cluster(3, folder, **flags) as cluster:
            yield cluster.servers


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("kind", [SparseModel, DenseModel])
def test_a_table_follows_the_model(servers, kind, seed):
    rng, saved, url = random.Random(seed), {}, servers[-1].url
    names = (f"{kind.__name__}.{seed}.{n}" for n in itertools.count())
    with ps.Client(url) as client:
        model = kind(client, next(names))
        actions = ["patch"] * 14 + ["copy"] * 5 + ["save"] * 5 + ["load"] * 3 + ["clear", "kill"]
        for action in ["save", *rng.sample(actions, len(actions)), "kill"]:
            model.train(rng, table := client.table(model.name))
            options = model.choices(rng, action == "copy")
            options |= {"optimizer": rng.choice(OPTIMIZERS), "shards": rng.randint(1, 4)}
            changes = {field: value for field, value in options.items() if rng.random() < 0.5}
            if action == "patch":
                table.update(**changes)
                model.change(changes)
            elif action == "copy":
                body = {"name": next(names), **changes}
                path = f"{url}/v1/tables/{model.name}/copy"
                httpx.post(path, json=body, trust_env=False).raise_for_status()
                model.check(table)
                model.name = body["name"]
                model.change(changes)
            elif action == "save":
                client.save_checkpoint(name := next(names), base=next(reversed(saved), None))
                saved[name] = deepcopy(model)
            elif action == "load":
                client.load_checkpoint(name := rng.choice(list(saved)[-2:]))
                model = deepcopy(saved[name])
            elif action == "clear":
                table.clear()
                model.clear()
            else:
                before = contents(client)
                rng.choice(servers).restart()
                assert contents(client) == before
            model.check(client.table(model.name))
        for table in client.tables():
            table.drop()
