"""Writes the fixtures in pickles/. Run it with release 825f151 installed, never with this code."""

import json
import pickle  # noqa: TID251 (it only writes)
from pathlib import Path

import numpy as np
import xxhash

import paramserver as ps

FOLDER = Path(__file__).parent / "pickles"
SGD = {"optimizer": {"type": "sgd", "lr": 1}, "initializer": {"type": "constant", "value": 0}}
SCHEDULE = {"type": "exponential", "gamma": 0.5}
ERRORS = "Error InvalidInput Unauthorized NotFound Conflict TooLarge OutOfSpace Unavailable"


def objects(client, peers):
    """Creates the tables, and returns one of everything that can be pickled."""
    sparse = client.sparse_table("old.sparse", dim=2, **SGD)
    sparse.assign([7], [[1, 2]])
    tensors = client.tensor_table("old.tensors")
    step = client.global_step("old.step", schedule=SCHEDULE)
    tensors.send("x", [1, 2])
    barrier = client.barrier("old.barrier", workers=1)
    with client.batch() as batch:
        pending = batch.pull(sparse, [7])
    geo = client.communicator("geo").sparse_table("old.geo", dim=2, **SGD)
    geo.push([3], [[1, 1]])
    client.sparse_table("old.embedding", dim=2, **SGD)
    with ps.Client(peers[0], precision="float16") as direct:
        spread = direct.sparse_table("old.spread", dim=2, **SGD)
    problem = {"status": 409, "code": "a_code", "missing": [1]}
    return {
        "client": client,
        "async_client": ps.AsyncClient(client.url),
        "sparse": sparse,
        "dense": client.dense_table("old.dense", size=2, **SGD),
        "tensors": tensors,
        "step": step,
        "barrier": barrier,
        "spread": spread,
        "geo": geo,
        "batch": batch,
        "pending": pending,
        "results": [
            barrier.wait(),
            step.advance(),
            sparse.scan(),
            sparse.changes(),
            tensors.recv("x"),
        ],
        "errors": [getattr(ps, e)("why", problem) for e in [*ERRORS.split(), "BarrierTimeout"]],
        "warning": ps.EpochWarning("why"),
    }


def volatile(client, peers):
    """The strings in the pickles that differ from one server to the next."""
    with ps.Client(peers[0]) as direct:
        tables = [*sorted(client.tables(), key=lambda t: t.name), direct.table("old.spread")]
        epochs = [table.stats()["epoch"] for table in tables]
    return [client.url, *peers, xxhash.xxh64_hexdigest(",".join(peers).encode()), *epochs]


def main():
    import torch

    import paramserver.ray
    import paramserver.torch as pt

    with ps.local(worker=0) as client, ps.local(servers=3) as cluster:
        peers = cluster.info()["peers"]
        (FOLDER / "objects.pickle").write_bytes(pickle.dumps(objects(client, peers)))
        table = client.table("old.embedding")
        model = pt.EmbeddingCollection({"one": table, "bag": pt.EmbeddingBag(table, mode="sum")})
        model.prefetch({"one": torch.from_numpy(np.array([1]))})
        torch.save(model, FOLDER / "model.pt")
        (FOLDER / "volatile.json").write_text(json.dumps(volatile(client, peers)) + "\n")
    on_ray = paramserver.ray.Cluster(["http://127.0.0.1:8000"], "a token", [])
    (FOLDER / "ray.pickle").write_bytes(pickle.dumps(on_ray))


if __name__ == "__main__":
    main()
