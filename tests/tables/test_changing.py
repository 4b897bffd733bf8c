"""PATCH and copy, on one server and on a cluster."""

from functools import partial

import httpx
import numpy as np
import pytest

import paramserver as ps
from paramserver.protocol.layout import Layout

from ..helpers import BINARY, SGD, SUM, ZEROS, Server, contents, document, refused, until

ADAGRAD = {"type": "adagrad", "lr": 1}
UNIFORM = {"type": "uniform"}


@pytest.fixture(params=["client", "cluster_client"])
def anywhere(request):
    return request.getfixturevalue(request.param)


def send(client, method, path, body):
    return httpx.request(method, f"{client.url}/v1/tables/{path}", json=body, trust_env=False)


def copy(client, source, name, **changes):
    assert send(client, "POST", f"{source}/copy", {"name": name, **changes}).status_code == 201
    return client.table(name)


def entries(**sizes):
    return [{"name": name, "shape": [size]} for name, size in sizes.items()]


@pytest.mark.parametrize(
    ("changes", "code", "mention"),
    [
        ({"name": "other"}, "invalid_input", "name cannot change; `copy`"),
        ({"dim": 3}, "invalid_input", "dim cannot change; `copy`"),
        ({"initializer": ZEROS}, "invalid_input", "initializer cannot change"),
        ({"kind": "dense"}, "invalid_input", "kind cannot change"),
        ({"optimizer": {"type": "best"}}, "invalid_input", "unknown optimizer"),
        ({"global_step": "nowhere", "shards": 3}, "invalid_reference", "nowhere"),
    ],
)
def test_what_cannot_change_is_refused_by_name(anywhere, name, changes, code, mention):
    table = anywhere.sparse_table(name, dim=1, optimizer=SGD)
    refused(send(anywhere, "PATCH", name, changes), 422, code, mention)
    assert anywhere.table(name).config == table.config


def test_what_cannot_be_copied_is_refused_by_name(anywhere, name):
    anywhere.dense_table(name, shapes=entries(a=2), optimizer=SGD)
    anywhere.barrier(f"{name}.round", workers=1)
    new = {"name": f"{name}.copy"}
    for source, body, *problem in [
        (name, {}, 422, "invalid_input", "name"),
        (name, {"name": "../x"}, 422, "invalid_input", "safe name"),
        (name, {"name": name}, 409, "config_conflict", "already"),
        (name, new | {"kind": "sparse"}, 422, "invalid_input", "kind"),
        (name, new | {"shapes": entries(a=3)}, 422, "invalid_input", "entry 'a'"),
        (name, new | {"shapes": None, "size": 3}, 422, "invalid_input", "keep the size at 2"),
        (name, new | {"shapes": entries(b=2**50)}, 422, "table_too_large", "bytes"),
        (f"{name}.round", new, 422, "unsupported_operation", "barrier"),
        (f"{name}.none", new, 404, "table_not_found", "none"),
    ]:
        refused(send(anywhere, "POST", f"{source}/copy", body), *problem)
    assert new["name"] not in [table.name for table in anywhere.tables()]


def test_a_ttl_that_is_added_counts_from_then_and_can_be_removed(anywhere, name):
    table = anywhere.sparse_table(name, dim=1, optimizer=SUM)
    table.push([1, 2], [[1], [1]])
    table.update(eviction={"ttl_seconds": 1000})
    assert table.inspect([1, 2])["idle_seconds"].max() < 100
    table.update(eviction={"ttl_seconds": 0.05})
    until(lambda: table.stats()["rows"] == 0)
    table.update(eviction=None)
    table.push([1], [[1]])
    assert "idle_seconds" not in table.inspect([1])
    assert table.stats()["evicted"] == 2


def test_admission_spares_rows_and_keeps_counts_through_a_rewrite(anywhere, name):
    table = anywhere.sparse_table(name, dim=1, optimizer=SUM, initializer=ZEROS)
    table.push([1], [[1]])
    table.update(admission={"type": "count", "threshold": 2})
    table.push([1, 2, 3], np.ones((3, 1)))
    table.update(shards=3)
    table.push([2], [[1]])
    assert table.pull([1, 2, 3])[:, 0].tolist() == [2, 1, 0]
    assert table.stats()["pending"] == 1
    table.update(admission=None)
    table.push([4], [[1]])
    assert (table.stats()["pending"], table.stats()["rows"]) == (0, 3)


def test_a_new_decay_applies_only_to_later_shrinks(anywhere, name):
    table = anywhere.sparse_table(name, dim=1, optimizer=SUM)
    table.push([1], [[1]])
    table.update(accessor={"type": "ctr", "decay": 0.5, "delete_threshold": 0})
    table.push([1], [[1]], shows=[16], clicks=[8])
    table.shrink()
    table.update(accessor={"decay": 0.25})
    table.shrink()
    assert [table.inspect([1])[tally].item() for tally in ("shows", "clicks")] == [2, 1]


def test_cursors(anywhere, name):
    table = anywhere.sparse_table(name, dim=1, optimizer=SGD, shards=4)
    table.push(np.arange(100), np.ones((100, 1)))
    scanning, cursor = table.scan(limit=9).cursor, table.changes().cursor
    for id in range(10, 30):
        table.delete([id])
    table.push([50, 200], [[1], [1]])
    table.update(optimizer=ADAGRAD, shards=1, padding_id=3)
    changes = table.changes(cursor)
    assert (sorted(changes.ids), sorted(changes.deleted)) == ([50, 200], [3, *range(10, 30)])
    with pytest.raises(ps.Conflict, match="rewrote"):
        table.scan(scanning)


def follow(table, rows, cursor):
    """Bring `rows` up to date in small pages. Returns the cursor, and how many were listed."""
    more, listed = True, 0
    while more:
        ids, values, deleted, cursor, more = table.changes(cursor, limit=7)
        for id in deleted.tolist():
            rows.pop(id, None)
        rows.update(zip(ids.tolist(), values.tolist(), strict=True))
        listed += len(ids)
    return cursor, listed


@pytest.mark.parametrize(
    "patches",
    [
        *([{"dtype": dtype}] for dtype in ("bfloat16", "float16", "int8")),
        [{"dtype": "int8"}, {"dtype": "float32"}],
        [{"dtype": "int8"}, {"shards": 3}],
        [{"keep_keys": True}],
        [{"padding_id": 3}],
        [{"optimizer": {"type": "adam", "weight_bounds": [0, 0.5]}}],
    ],
    ids=str,
)
def test_a_reader_of_changes_has_what_pulls_give_after_any_patch(anywhere, name, patches):
    table, rows = anywhere.sparse_table(name, dim=3, optimizer=SGD), {}
    table.assign(np.arange(40), np.random.default_rng(0).random((40, 3)))
    cursor, _ = follow(table, rows, None)
    table.delete([5])
    for changes in patches:
        table.update(**changes)
    cursor, _ = follow(table, rows, cursor)
    ids = sorted(table.scan().ids.tolist())
    assert rows == dict(zip(ids, table.pull(ids).tolist(), strict=True))
    table.push([1], [[1, 1, 1]])
    assert follow(table, rows, cursor)[1] == 1


def test_rounded_rows_are_still_listed_after_a_restart_and_keep_their_ages(tmp_path):
    with Server(data_dir=tmp_path) as server, ps.Client(server.url) as client:
        table, rows = client.sparse_table("rows", dim=1, optimizer=SGD, keep_keys=True), {}
        table.assign([1], [[0.1]])
        table.assign(keys=["two"], values=[[0.1]])
        ids = [1, int(ps.hash_ids("two"))]
        cursor, _ = follow(table, rows, None)
        table.update(dtype="float16")
        for _ in ("from the log", "from a snapshot"):
            before = contents(client)
            server.restart()
            assert contents(client) == before
            assert before["rows"]["keys"] == [None, "two"]
            assert follow(table, rows, cursor)[1] == 2
            assert rows == {id: [float(np.float16(0.1))] for id in ids}
            assert np.diff(table.inspect(ids)["age"]).item() == -1
            table.delete([9], purge=True)  # which takes a snapshot


def test_tables_of_a_group_part_and_join_as_their_configs_do(anywhere, name):
    options = {"dim": 1, "optimizer": SGD, "initializer": ZEROS}
    tables = [anywhere.sparse_table(f"{name}.{n}", **options) for n in range(3)]
    for changes in [{}, {"optimizer": ADAGRAD}, {"optimizer": SGD, "shards": 5}, {"shards": 2}]:
        tables[1].update(**changes)
        with anywhere.batch() as batch:
            for table in tables:
                batch.push(table, np.arange(20), np.full((20, 1), 4))
    assert [set(table.pull(np.arange(20)).flat) for table in tables] == [{-16}, {-13}, {-16}]


@pytest.mark.parametrize("optimizer", [SGD, {"type": "rowwise_adagrad"}])
def test_held_pushes_outlast_a_rewrite(anywhere, name, optimizer):
    sync = {"optimizer": optimizer, "initializer": ZEROS, "mode": "sync"}
    rows = anywhere.sparse_table(name, dim=1, **sync)
    tower = anywhere.dense_table(f"{name}.tower", shapes=entries(a=3, b=2), **sync)
    rows.push([1, 2, 3], [[1], [2], [3]])
    tower.push([1, 2, 3, 4, 5])
    rows.update(optimizer=SUM, shards=3, padding_id=3, accessor="ctr")
    tower.update(optimizer=SUM, shapes=entries(b=2, new=4, a=3))
    assert copy(anywhere, name, f"{name}.copy").stats()["held_pushes"] == 0
    rows.push([1], [[3]])
    tower.push([6, 6], name="b")
    assert (rows.pour(), tower.pour()) == (2, 2)
    assert rows.pull([1, 2, 3])[:, 0].tolist() == [2, 1, 0]
    assert tower.pull().tolist() == [5, 5.5, 0, 0, 0, 0, 0.5, 1, 1.5]


def test_a_trained_dense_table_refuses_initial_weights_wherever_it_moves(anywhere, name):
    tower = anywhere.dense_table(name, size=6, optimizer={"type": "rowwise_adagrad"})
    tower.assign(np.arange(6))
    tower.update(optimizer=SGD, size=7)
    assert not tower.assign(np.full(7, 9), if_unset=True)
    assert tower.pull().tolist() == [0, 1, 2, 3, 4, 5, 0]


def test_a_part_without_a_layout_is_refused_once_elements_have_moved(cluster_client, name):
    tower = cluster_client.dense_table(name, shapes=entries(a=6), optimizer=SUM)
    peers = cluster_client.info()["peers"]
    url = peers[0] + Layout(peers).path(0, "parts")
    part = document({}, ops=[{"table": name, "op": "pull_dense", "count": 2}])
    assert httpx.post(url, content=part, headers=BINARY, trust_env=False).status_code == 200
    tower.update(shapes=entries(new=6, a=6))
    answer = httpx.post(url, content=part, headers=BINARY, trust_env=False)
    refused(answer, 409, "stale_layout", "direct=False")
    plain = send(cluster_client, "POST", f"{name}/push_dense", {"name": "a", "grads": [1] * 6})
    assert plain.status_code == 200
    assert tower.pull().tolist() == [0] * 6 + [1] * 6


def test_clear_and_create_after_a_patch(anywhere, name):
    first = {"shapes": entries(a=3), "optimizer": SGD, "initializer": UNIFORM}
    changes = {"shapes": entries(b=2, a=3), "optimizer": ADAGRAD}
    tower = anywhere.dense_table(name, **first)
    tower.push([1, 1, 1])
    tower.update(**changes)
    for config in (first, first | changes):
        assert anywhere.dense_table(name, **config).config == tower.config
    tower.clear()
    cleared = tower.pull()
    tower.drop()
    assert (anywhere.dense_table(name, **first | changes).pull() == cleared).all()


def test_a_copy_is_opened_by_the_declaration_of_its_source(anywhere, name):
    source = anywhere.sparse_table(name, dim=2, optimizer=SGD)
    copy(anywhere, name, f"{name}.copy", dim=3)
    opened = anywhere.sparse_table(f"{name}.copy", dim=3, optimizer=SGD)
    assert (opened.pull([5])[:, :2] == source.pull([5])).all()


def test_a_barrier_and_a_global_step(anywhere, name):
    barrier = anywhere.barrier(f"{name}.round", workers=2)
    halving = {"type": "exponential", "gamma": 0.5, "decay_steps": 1}
    step = anywhere.global_step(f"{name}.step", schedule=halving)
    options = {"optimizer": SGD, "initializer": ZEROS, "mode": "sync", "barrier": barrier.name}
    anywhere.sparse_table(name, dim=1, **options).update(global_step=step.name)
    barrier.update(workers=1)
    step.update(barrier=barrier.name)
    with ps.Client(anywhere.url, worker=0) as worker:
        barrier, table = worker.barrier(barrier.name, workers=1), worker.table(name)
        for _ in range(2):
            table.push(np.arange(9), np.ones((9, 1)))
            table.update(shards=table.config["shards"] + 1)
            barrier.wait()
        assert set(table.pull(np.arange(9)).flat) == {-1.5}
        patch = partial(send, anywhere, "PATCH", barrier.name)
        refused(patch({"workers": 3}), 409, "run_conflict", "`workers`")
        refused(patch({"staleness": 1}), 409, "table_in_use", f"must pour {name}")
