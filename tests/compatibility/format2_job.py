"""The job behind `fixtures/format2/features`, and what arithmetic says that it leaves.

The fixtures are frozen, so the numbers here must never change.
"""

import httpx
import numpy as np

from paramserver.protocol import wire
from paramserver.protocol.layout import Layout, Share

from ..helpers import BINARY, SUM, ZEROS, Cluster, Server

IDS = np.arange(24, dtype=np.uint64)
KEYS = ["apple", "", "größe", "梨"]
COUNTER = {"optimizer": SUM, "initializer": ZEROS}
MOMENTUM = {"optimizer": {"type": "sgd", "lr": 1, "momentum": 0.5}, "initializer": ZEROS}
GRADS = np.stack([np.ones(len(IDS)), IDS], axis=1)
# With 127 as a row's largest number, its scale is whole, and nothing is rounded.
NARROW = {"bfloat16": GRADS, "float16": GRADS, "int8": GRADS * [127, 1]}
# A resize stores its servers' URLs, so these need a network namespace of their own.
PORTS = [8001, 8002, 8003]
URLS = [f"http://127.0.0.1:{port}" for port in PORTS]


def create(client):
    for dtype in NARROW:
        client.sparse_table(dtype, dim=2, dtype=dtype, **COUNTER)
    client.sparse_table("words", dim=2, keep_keys=True, **COUNTER)
    client.sparse_table("far", dim=2, storage={"type": "disk", "memory": 1024}, **MOMENTUM)
    client.dense_table("tower", size=8, **MOMENTUM)


def step(client):
    for dtype, grads in NARROW.items():
        client.table(dtype).push(IDS, grads)
    client.table("words").push(keys=KEYS, grads=GRADS[: len(KEYS)])
    client.table("far").push(IDS, GRADS)
    client.table("tower").push(np.arange(8))


def assert_words(client, steps):
    words = client.table("words")
    np.testing.assert_array_equal(words.pull(keys=KEYS), steps * GRADS[: len(KEYS)])
    assert sorted(words.inspect(words.scan().ids)["keys"]) == sorted(KEYS)


def assert_trained(client, steps):
    """It takes one more step, whose result depends on the stored optimizer state."""
    for done in (steps, steps + 1):
        assert_words(client, done)
        for dtype, grads in NARROW.items():
            assert client.table(dtype).config["dtype"] == dtype
            np.testing.assert_allclose(client.table(dtype).pull(IDS), done * grads, rtol=1e-6)
        distance = sum(2 - 0.5**n for n in range(done))  # The velocities are 1, 1.5, 1.75, …
        np.testing.assert_array_equal(client.table("far").pull(IDS), -distance * GRADS)
        np.testing.assert_array_equal(client.table("tower").pull(), -distance * np.arange(8))
        assert client.table("far").stats()["rows"] == len(IDS)
        if done == steps:
            step(client)


def push_once(url, id):
    """Add 1 to a row of the open round, under a retry key of its own."""
    body = {"ids": [id], "grads": [[1]], "worker": 0}
    headers = {"idempotency-key": f"row{id}:1"}
    reply = httpx.post(f"{url}/v1/tables/held/push_sparse", json=body, headers=headers, timeout=60)
    return reply.raise_for_status().json()


def push_ones(only_rank=None):
    """Add 1 to all of two tables, always under the same key. Or send one rank of two its part."""
    url, ids, dense = f"{URLS[0]}/v1/batch", IDS, {"grads": np.ones(8, np.float32)}
    if only_rank is not None:
        url = URLS[only_rank] + Layout(URLS[:2]).path(only_rank, "parts")
        ids = IDS[Share(only_rank, 2).owns(IDS)]
        dense = {"grads": np.ones(4, np.float32), "start": 4 * only_rank}
    sparse = {"ids": ids, "grads": np.ones((len(ids), 1), np.float32)}
    ops = [
        {"table": "once", "op": "push_sparse", **sparse},
        {"table": "once.dense", "op": "push_dense", **dense},
    ]
    body, headers = b"".join(wire.encode({"ops": ops})), BINARY | {"idempotency-key": "half:1"}
    httpx.post(url, content=body, headers=headers, timeout=60).raise_for_status()


def two_and_a_spare(folder, **flags):
    """With the flags of their first start."""
    cluster = Cluster(0)
    places = [{"rank": rank, "peers": ",".join(URLS[:2])} for rank in (0, 1)] + [{"spare": True}]
    cluster.servers = [
        Server(port=port, data_dir=folder / f"rank{rank}", **place, **flags)
        for rank, (port, place) in enumerate(zip(PORTS, places, strict=True))
    ]
    return cluster


def resize_status():
    return httpx.get(f"{URLS[0]}/v1/resize", timeout=60).json()
