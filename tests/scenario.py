"""A job that uses every kind of table and everything that a table remembers."""

import numpy as np

from .helpers import SUM, ZEROS

ADAM = {"type": "adam", "lr": 0.1}


def create(client, bounded=True):
    """Bounds apply to each server's share, so only without them do layouts give equal bits."""
    client.barrier("round", workers=1)
    halving = {"type": "exponential", "gamma": 0.5, "decay_steps": 2}
    client.global_step("step", schedule=halving, barrier="round")
    sync = {"mode": "sync", "barrier": "round", "global_step": "step", "optimizer": ADAM}
    client.sparse_table("rows", dim=3, reduce="mean_per_id", padding_id=0, **sync)
    client.dense_table("tower", shapes=[{"name": "w", "shape": [4, 2]}], **sync)
    client.sparse_table(
        "clicks",
        dim=2,
        optimizer={"type": "ftrl"},
        accessor={"type": "ctr", "decay": 0.9, "delete_threshold": 0.1},
        admission={"type": "probability", "p": 0.5, "max_pending": 8 if bounded else 1000},
        eviction={"max_rows": 12 if bounded else None, "max_unseen": 3},
    )
    client.sparse_table("plain", dim=1, optimizer=SUM, initializer=ZEROS, shards=3)
    client.geo_table("geo", dim=1, workers=2)
    client.tensor_table("variables")


def begin_step(client, step):
    """All of a step but its barrier, so that pushes are left held."""
    random, table = np.random.default_rng(step), client.table
    ids = random.integers(-20, 20, 16)
    table("rows").push(ids, random.normal(size=(16, 3)))
    table("tower").push(random.normal(size=(2, 2)), name="w", rows=ids[:2] % 4)
    table("clicks").push(ids, random.normal(size=(16, 2)), clicks=ids % 3 // 2)
    table("plain").push(ids, np.ones((16, 1)))
    table("plain").delete(ids[:3] + 1)
    table("geo").push(ids[:2], [[1], [2]])
    table("variables").send(f"v{step % 2}", ids[:3], lod=[[0, 1, 3]])
    if step % 2:
        table("clicks").shrink()
        table("rows").update(optimizer={"lr": 1 / step})


def train(client, steps):
    for step in steps:
        begin_step(client, step)
        client.table("round").wait()
