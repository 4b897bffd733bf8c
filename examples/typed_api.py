"""The types that a checker sees in the client's calls. It starts a server of its own."""

import asyncio
import tempfile
from typing import assert_type

import numpy as np
from numpy.typing import NDArray

import paramserver as ps

Floats = NDArray[np.float32]
SGD = {"type": "sgd", "lr": 1.0}
ZEROS = {"type": "constant", "value": 0}


def blocking(client: ps.Client) -> None:
    items = client.sparse_table("items", dim=2, optimizer=SGD, initializer=ZEROS)
    tower = client.dense_table("tower", shapes=[{"name": "w", "shape": [2]}], optimizer=SGD)
    with client.batch() as batch:
        assert_type(batch.assign(tower, [5, 5], name="w"), ps.Pending[bool])
        assert_type(batch.push(tower, grads=[1, 2], lr=0.5), ps.Pending[None])
        batch.push(items, [7], [[1, 1]], lr=2.0)
        weights, rows = batch.pull(tower, "w"), batch.pull(items, ids=[7], training=False)
    print(assert_type(weights.result(), Floats), assert_type(rows.result(), Floats))

    assert_type(items.config["dim"], int)
    assert_type(tower.config["shapes"], list[ps.Shape] | None)
    assert_type(items.stats(), ps.SparseStats)
    assert_type(items.activity()["hot_ids"], list[ps.HotId])
    assert_type(items.scan(), ps.Page)
    assert_type(client.info()["limits"]["max_dim"], int)
    assert_type(client.describe()[0]["stats"]["rows"], int)
    assert_type(client.save_checkpoint("first")["tables"], list[str])
    assert_type(client.table("tower", "dense").stats(), ps.DenseStats)
    for table in client.tables():
        if isinstance(table, ps.SparseTable):
            assert_type(table.pull([7]), Floats)

    with client.communicator("half-async") as communicator:
        parameters = communicator.sparse_table("items", dim=2, optimizer=SGD, initializer=ZEROS)
        parameters.push([7], [[1, 1]])
        communicator.step()
        print(assert_type(parameters.pull([7]), Floats))


async def awaited(client: ps.AsyncClient) -> None:
    items = await client.table("items", "sparse")
    async with client.batch() as batch:
        batch.push(items, [7], [[1, 1]])
        rows = batch.pull(items, [7])
    print(assert_type(rows.result(), Floats))

    assert_type(await items.stats(), ps.SparseStats)
    assert_type(await client.info(), ps.ServerInfo)
    assert_type(await client.verify_checkpoint("first"), ps.CheckpointInfo)

    async with client.communicator("half-async") as communicator:
        parameters = await communicator.dense_table("bias", size=2, optimizer=SGD)
        await parameters.push([1, 2])
        await parameters.prefetch()
        await communicator.step()
        print(assert_type(await parameters.pull(), Floats))


async def main() -> None:
    with tempfile.TemporaryDirectory() as folder, ps.local(checkpoint_dir=folder) as client:
        blocking(client)
        async with ps.AsyncClient(client.url) as async_client:
            await awaited(async_client)


if __name__ == "__main__":
    asyncio.run(main())
