"""A frozen table refuses every write to its weights, on one server and on a cluster."""

import numpy as np
import pytest

import paramserver as ps

from ..helpers import Server, until

COUNTER = {"optimizer": {"type": "sum"}, "initializer": {"type": "constant", "value": 0}}
IDS = np.arange(20)
ONES = np.ones((20, 1))


@pytest.fixture(params=["client", "cluster_client"])
def any_client(request):
    return request.getfixturevalue(request.param)


def assert_frozen(write):
    with pytest.raises(ps.Conflict) as caught:
        write()
    assert caught.value.code == "frozen"
    return caught.value


def test_every_write_is_refused_until_the_table_thaws(any_client, name):
    rows = any_client.sparse_table(name, dim=1, **COUNTER)
    tower = any_client.dense_table(f"{name}.tower", size=20, mode="sync", **COUNTER)
    rows.push(IDS, ONES)
    tower.assign(ONES[:, 0])
    for table in (rows, tower):  # The handles that write below have not heard of it.
        any_client.table(table.name).update(frozen=True)
    for write in [
        lambda: rows.push(IDS, ONES),
        lambda: rows.assign(IDS, 5 * ONES),
        lambda: rows.delete(IDS),
        rows.shrink,
        rows.clear,
        lambda: tower.push(ONES[:, 0]),
        lambda: tower.assign(5 * ONES[:, 0]),
        tower.pour,
        tower.clear,
    ]:
        assert_frozen(write)
    assert rows.pull(IDS).tolist() == ONES.tolist()
    assert tower.pull().tolist() == [1] * 20
    rows.update(frozen=False)
    rows.push(IDS, ONES)
    assert rows.pull(IDS).tolist() == (2 * ONES).tolist()


def test_a_group_with_a_frozen_table_is_refused_whole(any_client, name):
    live = any_client.sparse_table(name, dim=1, **COUNTER)
    frozen = any_client.sparse_table(f"{name}.frozen", dim=1, frozen=True, **COUNTER)

    def push_both():
        with any_client.batch() as batch:
            batch.push(live, IDS, ONES)
            batch.push(frozen, IDS, ONES)

    assert assert_frozen(push_both).problem["table"] == frozen.name
    assert live.stats()["rows"] == 0


def test_held_pushes_must_be_applied_or_given_up_first(any_client, name):
    with ps.Client(any_client.url, worker=0) as worker:
        barrier = worker.barrier(f"{name}.rounds", workers=1)
        rows = worker.sparse_table(name, dim=1, mode="sync", barrier=barrier.name, **COUNTER)
        for settle in (barrier.wait, barrier.end_run):
            rows.update(frozen=False)
            rows.push(IDS, ONES)
            with pytest.raises(ps.Conflict, match="holds pushes"):
                rows.update(frozen=True)
            settle()
            rows.update(frozen=True)
            assert rows.pull(IDS).tolist() == ONES.tolist()


def test_rows_do_not_expire_while_frozen_and_a_restart_keeps_it_so(tmp_path):
    with Server(data_dir=tmp_path) as server, ps.Client(server.url) as client:
        rows, clock = (
            client.sparse_table(name, dim=1, eviction={"ttl_seconds": 1000}, **COUNTER)
            for name in ("rows", "clock")
        )
        rows.push(IDS, ONES)
        rows.update(frozen=True, eviction={"ttl_seconds": 0.05})
        server.restart()
        clock.update(eviction={"ttl_seconds": 0.2})
        clock.push(IDS, ONES)
        until(lambda: clock.stats()["rows"] == 0)
        assert rows.stats()["rows"] == 20
        assert_frozen(rows.clear)
        rows.update(frozen=False)
        until(lambda: rows.stats()["rows"] == 0)
