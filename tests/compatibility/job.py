"""Programs written for the first release, which run with any version. Never adapt them.

job.py everything URL     every kind of table and call; stops in the middle of a round
job.py sums URL WORKER    sync training, until stdin closes
"""

import asyncio
import json
import select
import sys

import numpy as np

import paramserver as ps

SUM = {"optimizer": {"type": "sum"}, "initializer": {"type": "constant", "value": 0}}
ADAM = {"optimizer": {"type": "adam", "lr": 0.1}, "initializer": {"type": "normal", "seed": 1}}
BAGS = {"offsets": [0, 3, 3, 16], "combiner": "sum", "weights": np.arange(1, 17)}
IDS = np.arange(-20, 20)


def plain(value):
    """As JSON, with every bit of every array."""
    if isinstance(value, np.ndarray):
        return f"{value.dtype} {value.shape} {value.tobytes().hex()}"
    if isinstance(value, dict):
        return {name: plain(each) for name, each in value.items()}
    return [plain(each) for each in value] if isinstance(value, list | tuple) else value


def state(client):
    """All that the tables hold, apart from what depends on time or on the layout."""
    tables = {}
    for table in client.tables():
        stats = table.stats()
        for volatile in ("epoch", "bytes", "waited_seconds", "servers", "version"):
            stats.pop(volatile, None)
        tables[table.name] = found = {"config": table.config, "stats": stats}
        if isinstance(table, ps.SparseTable):
            found |= table.inspect(np.sort(table.scan(limit=10_000).ids))
        elif isinstance(table, ps.DenseTable):
            found["values"] = table.pull()
        elif isinstance(table, ps.TensorTable):
            found |= {name: table.recv(name) for name in stats["variables"]}
    return plain(tables)


def create(client):
    client.barrier("round", workers=1)
    halving = {"type": "exponential", "gamma": 0.5, "decay_steps": 2}
    client.global_step("step", schedule=halving, barrier="round")
    client.global_step("count", schedule=halving)
    sync = {"mode": "sync", "barrier": "round", "global_step": "step", **ADAM}
    client.sparse_table("rows", dim=3, reduce="mean_per_id", padding_id=0, **sync)
    client.dense_table("tower", shapes=[{"name": "w", "shape": [4, 2]}], **sync)
    client.sparse_table(
        "clicks",
        dim=2,
        optimizer={"type": "ftrl"},
        accessor={"type": "ctr", "decay": 0.9, "delete_threshold": 0.1},
        admission={"type": "probability", "p": 0.5},
        eviction={"max_unseen": 3},
    )
    client.sparse_table("plain", dim=1, shards=3, **SUM)
    client.dense_table("held", size=5, mode="sync", **ADAM)
    client.geo_table("geo", dim=1, workers=2)
    client.tensor_table("variables")


def begin_step(client, step):
    """All of a step but its barrier. Yields each result."""
    random, table = np.random.default_rng(step), {each.name: each for each in client.tables()}
    ids = random.choice(IDS, 16)
    yield table["rows"].pull(ids, **BAGS), table["rows"].pull(ids, training=False)
    table["rows"].push(ids, random.normal(size=(3, 3)), **BAGS)
    table["tower"].push(random.normal(size=(2, 2)), name="w", rows=ids[:2] % 4)
    table["clicks"].push(ids, random.normal(size=(16, 2)), clicks=ids % 3 // 2)
    yield table["held"].pour()
    table["held"].push(random.normal(size=5))
    with client.batch() as batch:
        pending = [
            batch.push(table["plain"], ids, np.ones((16, 1)), lr=2),
            batch.assign(table["plain"], ids=[step], values=[[7]]),
            batch.delete(table["plain"], ids[:3] + 1),
            batch.pull(table["plain"], ids, **BAGS),
            batch.pull(table["tower"], "w"),
            batch.advance(table["count"], 2),
        ]
    yield [each.result() for each in pending]
    yield table["geo"].assign([1], [[2]], if_unset=True), table["count"].advance()
    table["geo"].push(ids[:2], [[1], [2]])
    changes = table["geo"].changes()
    yield np.sort(changes.ids), changes.values[np.argsort(changes.ids)], changes.more
    table["variables"].send(f"v{step % 2}", ids[:3], lod=[[0, 1, 3]])
    table["variables"].send("some", random.normal(size=(2, 2)), rows=[1, 5], height=9)
    if step % 2:
        yield table["clicks"].shrink(), table["plain"].delete(ids[:2])
        table["rows"].update(optimizer={"lr": 1 / step})


def train(client, steps):
    for step in steps:
        yield from begin_step(client, step)
        yield client.table("round").wait()


def communicate(client):
    for mode in ("async", "half-async", "sync", "geo"):
        config = ADAM | ({"optimizer": {"type": "sgd", "lr": 0.5}} if mode == "geo" else {})
        with client.communicator(mode, exchange_every=2) as server:
            rows = server.sparse_table(f"{mode}.rows", dim=2, **config)
            tower = server.dense_table(f"{mode}.tower", size=4, **config)
            for step in range(4):
                rows.push(IDS[step::3], rows.pull(IDS[step::3]) + 1)
                tower.push(grads=tower.pull() - 1)
                server.step()
                server.flush()
        yield rows.table.pull(IDS), tower.table.pull()


def other_ways(url):
    async def awaited():
        async with ps.AsyncClient(url) as client:
            table = await client.sparse_table("awaited", dim=2, **ADAM)
            await table.push(ps.hash_ids(["a", "é"], "k"), np.ones((2, 2)))
            return await table.pull(ps.hash_ids(["é", "b"], "k"))

    yield asyncio.run(awaited())
    for options in ({"direct": False}, {"precision": "float16"}, {"precision": "bfloat16"}):
        with ps.Client(url, **options) as client:
            table = client.sparse_table("brief", dim=2, **ADAM)
            table.push(IDS, table.pull(IDS) / 3)
            yield table.pull(IDS)
            table.clear()
            yield table.stats()["rows"], table.flush()
            table.drop()


def refusals(client):
    for mistake in (
        lambda: client.table("absent"),
        lambda: client.dense_table("tower", size=1, **SUM),
        lambda: client.table("plain").push([1], [[np.nan]]),
        lambda: client.load_checkpoint("absent"),
    ):
        try:
            yield mistake()
        except ps.Error as error:
            yield type(error).__name__, error.code, error.status


def everything(url):
    with ps.Client(url, worker=0) as client:
        create(client)
        seen = {"results": [*communicate(client), *other_ways(url), *refusals(client)]}
        for name, base, steps in [("full", None, range(3)), ("delta", "full", range(3, 5))]:
            seen["results"] += train(client, steps)
            client.table("held").pour()  # A checkpoint leaves out held pushes.
            client.save_checkpoint(name, base=base, meta={"name": name})
            seen[name] = state(client)
        client.table("held").push(np.ones(5))
        client.save_checkpoint("spare")
        seen["results"] += [client.load_checkpoint("spare"), client.table("held").pour()]
        client.delete_checkpoint("spare")
        client.verify_checkpoint("delta")
        seen["results"] += [*train(client, [5]), client.load_checkpoint("delta")]
        seen["results"] += [[each["name"] for each in client.checkpoints()]]
        seen["results"] += [*train(client, [5]), *begin_step(client, 6)]
        return plain(seen | {"last": state(client)})


def sums(url, worker):
    """Worker 0 adds 1 to everything in each round, and worker 1 adds 2."""
    worker, rounds = int(worker), 0
    with ps.Client(url, worker=worker, timeout=150) as client:
        sync = {"mode": "sync", "barrier": "round", "reduce": "sum", **SUM}
        with client.barrier("round", workers=2, timeout=150) as barrier:
            rows = client.sparse_table("rows", dim=1, **sync)
            tower = client.dense_table("tower", size=8, **sync)
            while not select.select([sys.stdin], [], [], 0)[0]:
                rows.push(IDS, np.full((len(IDS), 1), worker + 1))
                tower.push(np.full(8, worker + 1))
                both = barrier.wait().workers == [0, 1]
                rounds += 1
                found = {*rows.pull(IDS).flat, *tower.pull()}
                assert not both or found == {3 * rounds}, (rounds, found)
    return {"rounds": rounds}


if __name__ == "__main__":
    program = {"everything": everything, "sums": sums}[sys.argv[1]]
    print(json.dumps({"package": ps.__file__, **program(*sys.argv[2:])}))
