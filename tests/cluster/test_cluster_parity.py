"""On random requests, a cluster must answer as one server does."""

import random

import numpy as np
import pytest

import paramserver as ps

from ..helpers import contents

ADAM = {"type": "adam", "lr": 0.1}
NORMAL = {"type": "normal"}
SHAPES = [
    {"name": "w", "shape": [5, 3]},
    {"name": "x.batch_square_sum", "shape": [4]},
    {"name": "b", "shape": [1]},
]
CONFIGS = {
    "step": {"kind": "global_step", "schedule": {"type": "inverse_time", "gamma": 0.5}},
    "rows": {"kind": "sparse", "dim": 2, "optimizer": ADAM, "padding_id": 3, "global_step": "step"},
    "held": {"kind": "sparse", "dim": 2, "optimizer": ADAM, "mode": "sync"},
    "clicks": {
        "kind": "sparse",
        "dim": 2,
        "optimizer": {"type": "adagrad"},
        "accessor": {"type": "ctr", "delete_threshold": 0.2},
        "admission": {"type": "probability", "p": 0.4},
    },
    "tower": {"kind": "dense", "shapes": SHAPES, "optimizer": ADAM, "initializer": NORMAL},
    "poured": {"kind": "dense", "shapes": SHAPES, "optimizer": ADAM, "mode": "sync"},
    "undivided": {"kind": "dense", "shapes": SHAPES, "optimizer": {"type": "rowwise_adagrad"}},
    "tiny": {"kind": "dense", "size": 2, "optimizer": ADAM},
    "variables": {"kind": "tensor"},
}  # fmt: skip


def numbers(chance, *shape):
    return np.array([chance.uniform(-1, 1) for _ in range(np.prod(shape))]).reshape(shape).tolist()


def sparse_op(chance, table):
    ids = [chance.randrange(-6, 12) for _ in range(chance.randrange(14))]
    bags, count = {}, len(ids)
    if chance.random() < 0.5:
        count = chance.randrange(1, 4)
        cuts = sorted(chance.randint(0, len(ids)) for _ in range(count - 1))
        pooling = [{}, {"combiner": "mean"}, {"combiner": "sqrtn"}]
        pooling.append({"weights": numbers(chance, len(ids))})
        bags = {"offsets": [0, *cuts, len(ids)], **chance.choice(pooling)}
    push = {"op": "push_sparse", "ids": ids, "grads": numbers(chance, count, 2), **bags}
    if table == "clicks":
        push["clicks"] = [chance.randrange(2) for _ in range(count)]
    assign = {"op": "push_sparse_param", "ids": ids, "values": numbers(chance, len(ids), 2)}
    choices = [
        *[push] * 6,
        *[{"op": "pull_sparse", "ids": ids, **bags}] * 3,
        {"op": "pull_sparse", "ids": ids, "training": False},
        push | {"grads": numbers(chance, count, 3)},
        assign | {"if_unset": chance.random() < 0.5},
        {"op": "inspect", "ids": ids},
        {"op": "delete", "ids": ids[:2]},
        {"op": "shrink"},
    ]
    return chance.choice(choices)


def dense_op(chance, table):
    size = 2 if table == "tiny" else 20
    entry = chance.choice(SHAPES)
    start = chance.randrange(size)
    count = chance.randint(0, size - start)
    rows = [chance.randrange(5) for _ in range(chance.randrange(4))]
    scaled = {"batch_size": 4, "scale_data_norm": 0.5}
    choices = [
        {"op": "pull_dense"},
        {"op": "pull_dense", "name": entry["name"]},
        {"op": "pull_dense", "start": start, "count": count},
        {"op": "pull_dense", "start": start},
        {"op": "push_dense", "grads": numbers(chance, size)},
        {"op": "push_dense", "grads": numbers(chance, size), **scaled},
        {"op": "push_dense", "grads": numbers(chance, size + 1)},
        {"op": "push_dense", "grads": numbers(chance, count), "start": start},
        {"op": "push_dense", "name": entry["name"], "grads": numbers(chance, *entry["shape"])},
        {"op": "push_dense", "name": "w", "rows": rows, "grads": numbers(chance, len(rows), 3)},
        {"op": "push_dense_param", "values": numbers(chance, size), "if_unset": True},
        {"op": "push_dense_param", "values": numbers(chance, count), "start": start},
    ]
    return chance.choice(choices)


def random_op(chance, prefix):
    table = chance.choice(list(CONFIGS))
    kind, variable = CONFIGS[table]["kind"], {"name": chance.choice("abcdefgh")}
    if kind == "global_step":
        op = {"op": "push_global_step", "steps": chance.randrange(9)}
    elif kind == "tensor":
        op = variable | chance.choice([{"op": "recv"}, {"op": "send", "values": [chance.random()]}])
    elif chance.random() < 0.2:
        op = {"op": chance.choice(["pour"] * 5 + ["flush", "clear"])}
    else:
        op = (sparse_op if kind == "sparse" else dense_op)(chance, table)
    return {"table": prefix + table, **op}


def create_all(http, prefix):
    for table, config in CONFIGS.items():
        named = {"global_step": prefix + "step"} if "global_step" in config else {}
        http.post("/v1/tables", json=config | named | {"name": prefix + table}).raise_for_status()


def answer(response):
    body = response.json()
    if response.is_error:
        return body["code"]
    return [{k: v for k, v in result.items() if k != "epoch"} for result in body["results"]]


def own_tables(client, prefix):
    everything = contents(client, ignoring=["version"], only=prefix)
    assert everything
    return everything


@pytest.mark.parametrize("seed", range(2))
def test_any_server_answers_any_batch_as_a_single_one_does(
    http, client, peer_http, cluster_client, name, seed
):
    chance, prefix, codes = random.Random(seed), f"{name}.", set()
    create_all(http, prefix)
    create_all(peer_http[2], prefix)
    for _ in range(300):
        batch = {"ops": [random_op(chance, prefix) for _ in range(chance.randrange(4))]}
        expected = answer(http.post("/v1/batch", json=batch))
        found = answer(chance.choice(peer_http).post("/v1/batch", json=batch))
        # Of several faults in a batch, either may be named first.
        assert found == expected or (len(batch["ops"]) > 1 and type(found) is type(expected) is str)
        codes.add(expected if isinstance(expected, str) else "ok")
    assert codes >= {"ok", "invalid_input", "variable_not_found", "unsupported_operation"}
    assert own_tables(cluster_client, prefix) == own_tables(client, prefix)


CALLS = {
    "pull_sparse": "pull", "push_sparse": "push", "push_sparse_param": "assign", "delete": "delete",
    "pull_dense": "pull", "push_dense": "push", "push_dense_param": "assign",
    "push_global_step": "advance",
}  # fmt: skip


def through_python(client, ops):
    try:
        with client.batch() as batch:
            pending = []
            for op in ops:
                fields = {k: v for k, v in op.items() if k not in ("table", "op")}
                pending.append(getattr(batch, CALLS[op["op"]])(client.table(op["table"]), **fields))
    except ps.Error as error:
        return type(error)
    return [np.asarray(each.result()).tolist() for each in pending]


@pytest.mark.parametrize("direct", [True, False])
def test_the_python_client_gets_the_same_results(http, client, peer_http, peers, name, direct):
    chance, prefix = random.Random(7), f"{name}."
    create_all(http, prefix)
    create_all(peer_http[0], prefix)
    with ps.Client(peers[2], direct=direct) as cluster:
        for _ in range(150):
            ops = [random_op(chance, prefix) for _ in range(3)]
            ops = [op for op in ops if op["op"] in CALLS and "start" not in op]
            assert through_python(cluster, ops) == through_python(client, ops), ops
        assert own_tables(cluster, prefix) == own_tables(client, prefix)
