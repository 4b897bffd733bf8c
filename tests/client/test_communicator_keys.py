"""Communicators take text keys, and get them to the server in every mode."""

import numpy as np
import pytest

import paramserver as ps

from ..helpers import SGD, ZEROS

KEPT = {"dim": 1, "optimizer": SGD, "initializer": ZEROS, "keep_keys": True, "namespace": "shop"}


def rows_of(table):
    page = table.scan()
    return dict(zip(page.keys, page.values[:, 0].tolist(), strict=True))


@pytest.mark.parametrize("mode", ["async", "half-async", "sync", "geo"])
def test_keys_beside_ids_in_every_mode(url, name, mode):
    padding = int(ps.hash_ids("", "shop"))
    with ps.Client(url, worker=0) as client:
        with client.communicator(mode, barrier={"name": f"{name}.round"}) as server:
            rows = server.sparse_table(name, padding_id=padding, **KEPT)
            for step in range(25):
                rows.push([7, *ps.hash_ids(["a"], "shop").tolist()], [[1], [1]])
                rows.push(keys=["a", f"step {step}"], grads=[[1], [1]])
                rows.push(keys=["", "b", "c"], grads=[[2]], offsets=[0, 3], combiner="mean")
                rows.prefetch(keys=["a"])
                server.step()
                assert rows.pull(keys=["a"]).shape == (1, 1)
            server.flush()
            assert rows.pull(keys=[["a", "b"]]).tolist() == [[[-50], [-25]]]
        steps = {f"step {step}": -1 for step in range(25)}
        assert rows_of(rows.table) == {None: -25, "a": -50, "b": -25, "c": -25, **steps}


def test_a_steps_pushes_by_id_and_by_key_are_one_optimizer_step(client, name):
    with client.communicator("half-async") as server:
        rows = server.sparse_table(name, **KEPT | {"optimizer": {"type": "adagrad", "lr": 1}})
        rows.push(ps.hash_ids(["a"], "shop"), [[3]])
        rows.push(keys=["a"], grads=[[4]])
    assert rows_of(rows.table) == {"a": -1}


def test_a_geo_exchange_makes_room_for_long_keys():
    keys = [str(number).ljust(1000) for number in range(300)]
    with ps.local(max_body_size="64KiB") as client:
        with client.communicator("geo") as server:
            rows = server.sparse_table("long", **KEPT)
            rows.push(keys=keys, grads=np.ones((300, 1)))
        assert sorted(rows.table.scan().keys) == sorted(keys)
