"""`on_change`, `update` and `copy` from Python, and handles whose table someone else changes."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import paramserver as ps

from ..helpers import Server, run

SGD = {"type": "sgd", "lr": 1.0}
ZEROS = {"type": "constant", "value": 0}
A, B, C = ({"name": name, "shape": [3]} for name in "abc")


@pytest.fixture(params=["client", "cluster_client"])
def any_client(request):
    return request.getfixturevalue(request.param)


def test_the_default_is_a_conflict_that_names_the_remedies(any_client, name):
    any_client.sparse_table(name, dim=1, optimizer=SGD)
    with pytest.raises(ps.Conflict) as caught:
        any_client.sparse_table(name, dim=1, optimizer={"type": "adam"})
    for remedy in ("on_change", "PATCH", "update()", "copy", "drop"):
        assert remedy in caught.value.detail
    with pytest.raises(ps.InvalidInput, match="on_change"):
        any_client.sparse_table(name, dim=1, optimizer=SGD, on_change="replace")
    with pytest.raises(ps.InvalidInput, match="copy"):
        any_client.sparse_table(name, dim=2, optimizer=SGD, on_change="update")


def test_only_what_the_declaration_changes_is_patched(any_client, name):
    def declare(**config):
        return any_client.sparse_table(name, dim=1, initializer=ZEROS, on_change="update", **config)

    table = declare(optimizer=SGD, padding_id=99, eviction={"max_rows": 10**6})
    table.push([1, 2], [[1], [2]])
    table.update(optimizer={"lr": 0.25}, eviction={"ttl_seconds": 500})  # the operator
    second = {"optimizer": SGD | {"momentum": 0.5}, "admission": {"type": "count", "threshold": 2}}
    config = declare(**second).config
    assert (config["optimizer"]["lr"], config["optimizer"]["momentum"]) == (0.25, 0.5)
    assert (config["eviction"]["ttl_seconds"], config["eviction"]["max_rows"]) == (500, None)
    assert (config["padding_id"], config["admission"]["threshold"]) == (None, 2)
    assert table.pull([1, 2]).tolist() == [[-1], [-2]]
    # That is now the declaration, so it patches nothing again, and needs no `on_change`.
    table.update(optimizer={"momentum": 0.9})
    assert declare(**second).config["optimizer"]["momentum"] == 0.9
    any_client.sparse_table(name, dim=1, initializer=ZEROS, **second)


def test_code_that_catches_up_with_a_patch_becomes_the_declaration(any_client, name):
    def declare(lr):
        return any_client.dense_table(name, size=1, optimizer=SGD | {"lr": lr}, on_change="update")

    declare(1.0).update(optimizer={"lr": 0.5})
    version = declare(0.5).stats()["version"]
    assert declare(0.5).stats()["version"] == version
    assert declare(1.0).config["optimizer"]["lr"] == 1.0


def test_many_workers_change_the_optimizer_once(any_client, name):
    any_client.sparse_table(name, dim=1, initializer=ZEROS, optimizer=SGD)

    def work(_):
        with ps.Client(any_client.url) as own:
            config = {"dim": 1, "initializer": ZEROS, "optimizer": {"type": "adagrad"}}
            own.sparse_table(name, on_change="update", **config).push([7], [[1]])

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(work, range(6)))
    found = any_client.table(name).inspect([7])
    (squares,) = (values for field, values in found.items() if field.startswith("state_"))
    assert squares.tolist() == [[6]]  # A second rewrite would have reset it.


@pytest.mark.parametrize("mode", ["async", "sync", "geo"])
def test_communicators_take_on_change(any_client, name, mode):
    with ps.Client(any_client.url, worker=0) as own:
        for shapes in ([A], [A, B]):
            with own.communicator(mode, barrier={"name": f"{name}.rounds"}) as job:
                tower = job.dense_table(name, shapes=shapes, optimizer=SGD, on_change="update")
                tower.push(np.ones(3 * len(shapes)))
                job.step()
    assert any_client.table(name).pull().tolist() == [-2] * 3 + [-1] * 3


def test_the_declaration_and_new_entries_outlive_a_kill_and_a_checkpoint(tmp_path):
    with Server(data_dir=tmp_path) as server, ps.Client(server.url) as client:
        client.dense_table("tower", shapes=[A], optimizer=SGD).assign([1, 2, 3])
        second = {"shapes": [A, B], "optimizer": {"type": "adam"}}
        client.dense_table("tower", on_change="update", **second).update(optimizer={"lr": 0.5})
        client.save_checkpoint("second")
        for come_back in (server.restart, lambda: client.load_checkpoint("second")):
            come_back()
            tower = client.dense_table("tower", **second)
            assert tower.config["optimizer"]["lr"] == 0.5
            assert not tower.assign([9, 9, 9], name="a", if_unset=True)
            assert tower.assign([4, 5, 6], name="b", if_unset=True)
            assert not tower.assign([9, 9, 9], name="b", if_unset=True)
            assert tower.pull().tolist() == [1, 2, 3, 4, 5, 6]
            client.dense_table("tower", shapes=[A, C], optimizer=SGD, on_change="update")


def test_an_entry_that_was_trained_is_no_longer_unset(any_client, name):
    tower = any_client.dense_table(name, shapes=[A], optimizer=SGD)
    tower.update(shapes=[A, B, C])
    tower.push([1, 1, 1], name="b")
    assert tower.stats()["new_entries"] == ["c"]
    assert not tower.assign([9, 9, 9], name="b", if_unset=True)
    assert tower.assign([7, 8, 9], name="c", if_unset=True)
    assert tower.pull().tolist() == [0, 0, 0, -1, -1, -1, 7, 8, 9]


def test_handles_follow_a_change_of_shapes(any_client, name):
    tower = any_client.dense_table(name, shapes=[A, B], optimizer=SGD)
    tower.assign([1, 2, 3, 4, 5, 6])
    flat, named, whole, batched, newer = (any_client.table(name) for _ in range(5))
    tower.update(shapes=[B, A])
    with pytest.raises(ps.Conflict) as caught:  # It has the right size, and the wrong order.
        flat.push([1, 1, 1, 0, 0, 0])
    assert caught.value.code == "stale_layout"
    named.push([1, 1, 1], name="a")
    tower.update(shapes=[B, A, C])
    newer.push([-7, -8, -9], name="c")
    with any_client.batch() as batch:
        pulled = batch.pull(batched)
    assert whole.pull().tolist() == pulled.result().tolist() == [4, 5, 6, 0, 1, 2, 7, 8, 9]


def test_handles_follow_a_table_to_one_server_and_back(cluster_client, name):
    tower = cluster_client.dense_table(name, size=6, optimizer=SGD)
    other = cluster_client.table(name)
    tower.update(optimizer={"type": "rowwise_adagrad"})
    other.assign([1, 2, 3, 4, 5, 6])
    tower.update(optimizer=SGD)
    other.push(np.ones(6))
    assert tower.pull().tolist() == [0, 1, 2, 3, 4, 5]


def test_handles_follow_a_new_padding_id_and_keep_their_mode(any_client, name):
    rows = any_client.sparse_table(name, dim=1, optimizer=SGD)
    rows.assign([1, 2, 3], [[2], [4], [60]])
    any_client.table(name).update(padding_id=3, mode="sync")
    assert rows.pull([1, 2, 3], offsets=[0, 3], combiner="mean").tolist() == [[3]]
    assert (rows.config["padding_id"], rows.config["mode"]) == ("3", "async")


def test_copy_with_the_async_client(any_client, name):
    async def main():
        async with ps.AsyncClient(any_client.url) as client:
            rows = await client.sparse_table(name, dim=1, initializer=ZEROS, optimizer=SGD)
            await rows.push([7], [[1]])
            wider = await rows.copy(f"{name}.wider", dim=2)
            await wider.push([7], [[1, 1]])
            return (await rows.pull([7])).tolist(), (await wider.pull([7])).tolist()

    assert asyncio.run(main()) == ([[-1]], [[-2, -1]])


def test_the_copy_command(client, name):
    client.sparse_table(name, dim=2, optimizer=SGD).assign([7], [[1, 2]])
    command = ["copy", name, f"{name}.cut", "--url", client.url, "--changes"]
    assert "not JSON" in run(*command, "{dim: 1}").stderr
    assert "1 rows" in run(*command, '{"dim": 1}').stdout
    assert client.table(f"{name}.cut").pull([7]).tolist() == [[1]]


def test_a_new_learning_rate_does_not_wait_for_a_hung_server():
    with Server() as server, ps.Client(server.url, timeout=1) as client:
        table = client.sparse_table("rows", dim=1, optimizer={"type": "sgd"})
        with server.frozen(), pytest.raises(ps.Unavailable):
            table.update(optimizer={"lr": 0.5})


def test_options_declared_for_one_optimizer_do_not_reach_another(any_client, name):
    def declare(**optimizer):
        return any_client.sparse_table(name, dim=1, optimizer=optimizer, on_change="update")

    declare(type="sgd", lr=1).update(optimizer={"type": "adam", "lr": 0.001})
    assert declare(type="sgd", lr=1).config["optimizer"]["type"] == "adam"
    with pytest.raises(ps.Conflict, match="PATCH it back"):
        declare(type="sgd", lr=2)
    assert any_client.table(name).config["optimizer"]["lr"] == 0.001
    assert declare(type="adam", lr=0.002).config["optimizer"]["lr"] == 0.002


def test_a_copy_keeps_the_declaration_apart_from_the_patches(any_client, name):
    table = any_client.sparse_table(name, dim=1, optimizer=SGD)
    table.update(optimizer={"lr": 0.25}, frozen=True)
    copy = table.copy(f"{name}.wider", dim=2)
    for options in ({}, {"on_change": "update"}):
        config = any_client.sparse_table(copy.name, dim=2, optimizer=SGD, **options).config
        assert (config["optimizer"]["lr"], config["frozen"]) == (0.25, True)

    table.update(optimizer={"type": "adam"})
    assert table.copy(f"{name}.adam", optimizer={"eps": 0.5}).config["optimizer"]["eps"] == 0.5


def test_a_frozen_copy_does_not_keep_a_step_from_being_rolled_back(tmp_path):
    with ps.local(checkpoint_dir=tmp_path) as client:
        steps = client.global_step("steps", schedule={"type": "exponential", "gamma": 0.5})
        table = client.sparse_table("items", dim=1, optimizer=SGD, global_step="steps")
        client.save_checkpoint("start", tables=["items"])
        steps.advance(10)
        table.copy("backup", frozen=True)
        client.load_checkpoint("start")
        assert client.table("steps").stats()["factor"] == 1


def test_a_copy_can_train_beside_its_sources_run(any_client, name):
    url = any_client.url
    config = {"dim": 1, "optimizer": SGD, "initializer": ZEROS}
    with (
        ps.Client(url, worker=0) as client,
        client.communicator("sync", workers=1, barrier={"name": f"{name}.old"}) as old,
        client.communicator("sync", workers=1, barrier={"name": f"{name}.new"}) as new,
    ):
        source = old.sparse_table(name, **config)
        source.table.copy(f"{name}.tied")
        with pytest.raises(ps.Conflict, match="`copy` it with mode async and no barrier"):
            new.sparse_table(f"{name}.tied", **config)
        source.table.copy(f"{name}.free", mode="async", barrier=None)
        free = new.sparse_table(f"{name}.free", **config)
        free.push([1], [[3]])
        new.step()
        assert (free.pull([1]).item(), source.pull([1]).item()) == (-3, 0)
