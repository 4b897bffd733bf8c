"""Dense and sparse tables, through the client."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import paramserver as ps

from ..helpers import SGD, SUM, ZEROS

EDGE_IDS = [0, 2**53, 2**53 + 1, 2**63, 2**64 - 1]


@pytest.fixture
def table(client, name):
    return client.sparse_table(name, dim=2, optimizer=SUM, initializer=ZEROS)


def scan_all(table, limit=None, between=lambda: None):
    page = table.scan(limit=limit)
    ids = page.ids.tolist()
    while page.cursor is not None:
        between()
        page = table.scan(page.cursor, limit)
        assert limit is None or len(page.ids) <= limit
        ids += page.ids.tolist()
    return ids


def test_edge_ids_stay_distinct(table, http):
    values = [[n, -n] for n in range(1, 6)]
    table.push(EDGE_IDS, values)
    assert table.pull(EDGE_IDS).tolist() == values
    assert table.pull([-1, 2**63, -(2**63)]).tolist() == [[5, -5], [4, -4], [4, -4]]
    assert table.pull(np.array([-1], np.int32)).tolist() == [[5, -5]]
    for ids in (EDGE_IDS, list(map(str, EDGE_IDS))):
        reply = http.post(f"/v1/tables/{table.name}/pull_sparse", json={"ids": ids})
        assert reply.json()["values"] == values
    scanned = http.post(f"/v1/tables/{table.name}/scan").json()
    assert sorted(scanned["ids"]) == sorted(map(str, EDGE_IDS))


def test_a_pull_changes_nothing(client, name):
    table = client.sparse_table(name, dim=2, optimizer=SGD)
    before = table.stats()
    assert table.pull([[1, 2, 3]]).shape == (1, 3, 2)
    assert table.pull(1).all()
    assert not table.pull(1, training=False).any()
    assert table.stats() == before


def test_repeats_are_summed_and_stepped_once(client, name):
    adagrad = {"type": "adagrad", "lr": 1}
    table = client.sparse_table(name, dim=1, optimizer=adagrad, initializer=ZEROS)
    table.push([5, 6, 5], [[1], [-2], [2]])
    table.push([5], [[4]])
    assert_allclose(table.pull([5, 6]), [[-1 - 4 / 5], [1]])


def test_empty_calls_are_valid(table):
    table.push([], [])
    table.assign([], np.empty((0, 2)))
    assert table.pull([]).shape == (0, 2)
    assert table.delete([]) == 0
    assert table.scan().ids.size == 0


def test_if_unset(client, name, table):
    dense = client.dense_table(f"{name}.dense", size=2, optimizer=SGD)
    assert [dense.assign([n, n], if_unset=True) for n in (1, 2)] == [True, False]
    assert dense.pull().tolist() == [1, 1]
    dense.clear()
    dense.push([1, 1])
    assert not dense.assign([3, 3], if_unset=True)
    assert [table.assign([1], [[n, n]], if_unset=True) for n in (1, 2)] == [True, False]
    assert table.pull(1).tolist() == [1, 1]


def test_shapes_lie_end_to_end(client, name):
    shapes = [{"name": "fc.weight", "shape": [4, 8]}, {"name": "fc.bias", "shape": [4]}]
    assert client.dense_table(name, shapes=shapes, optimizer=SGD).pull().shape == (36,)


def test_clear_resets_weights_and_state_and_warns_others(client, name):
    config = {"size": 3, "optimizer": {"type": "adam"}, "initializer": {"type": "normal"}}
    table, other = client.dense_table(name, **config), client.table(name)
    table.push([1, 2, 3])
    after_one = table.pull()
    table.push([-5, 0, 9])
    table.clear()
    with pytest.warns(ps.EpochWarning, match=name):
        other.push([1, 2, 3])
    assert_array_equal(table.pull(), after_one)


def test_rows_survive_growth_and_reuse(client, name):
    """Enough rows to grow the index many times and fill a second block."""
    table = client.sparse_table(name, dim=30, optimizer=SUM, initializer=ZEROS, shards=1)
    ids = np.arange(300_000, dtype=np.uint64) << np.uint64(20)
    values = np.arange(1, 300_001, dtype=np.float32)[:, None] * np.ones(30, np.float32)
    table.push(ids, values)
    assert table.delete(np.tile(ids[::2], 2)) == 150_000
    table.push(ids[::2] + np.uint64(1), values[::2])
    assert_array_equal(table.pull(ids[1::2]), values[1::2])
    assert_array_equal(table.pull(ids[::2] + np.uint64(1)), values[::2])
    assert not table.pull(ids[::2]).any()
    assert table.stats()["rows"] == 300_000
    table.drop()


def test_scan_sees_lasting_rows_once_while_others_come_and_go(table):
    lasting, passing = np.arange(3000), iter(np.arange(10_000, 50_000).reshape(-1, 100))
    table.push(np.arange(-2000, 3000), np.ones((5000, 2)))

    def churn():
        table.delete(np.random.default_rng(table.stats()["version"]).integers(-2000, 0, 200))
        table.push(next(passing), np.ones((100, 2)))

    seen = scan_all(table, 400, churn)
    assert sorted(id_ for id_ in seen if id_ < 3000) == lasting.tolist()


def test_scan_refuses_foreign_cursors(table):
    table.push([1, 2, 3], np.ones((3, 2)))
    cursor = table.scan(limit=1).cursor
    assert sorted(scan_all(table, 1)) == sorted(scan_all(table, 10**12)) == [1, 2, 3]
    with pytest.raises(ps.InvalidInput, match="cursor"):
        table.scan("nonsense")
    table.clear()
    with pytest.raises(ps.Conflict) as raised:
        table.scan(cursor)
    assert raised.value.code == "stale_cursor"


def test_padding_is_zeros_and_never_stored(client, name):
    table = client.sparse_table(name, dim=2, optimizer=SGD, padding_id=-1)
    table.push([-1, 1], np.ones((2, 2)))
    table.assign([2**64 - 1], [[3, 3]])
    assert not table.pull(-1).any()
    assert scan_all(table) == [1]


@pytest.mark.parametrize(
    ("bags", "scales"),
    [
        ({}, [1, 1, 1, 1]),
        ({"weights": [2, 9, 3, 9, 4, 5]}, [2, 3, 4, 5]),
        ({"combiner": "mean"}, [1 / 2, 1 / 2, 1 / 2, 1 / 2]),
        ({"combiner": "sqrtn"}, [0.5**0.5] * 4),
    ],
)
def test_bags(client, name, bags, scales):
    table = client.sparse_table(name, dim=1, optimizer=SUM, initializer=ZEROS, padding_id=0)
    table.assign([1, 2], [[10], [100]])
    # Two ids and padding; nothing; only padding; one id twice.
    ids, offsets = [1, 0, 2, 0, 2, 2], [0, 3, 3, 4, 6]
    a, b, c, d = scales
    pooled = table.pull(ids, offsets=offsets, **bags)
    assert_allclose(pooled[:, 0], [10 * a + 100 * b, 0, 0, 100 * (c + d)], rtol=1e-6)
    table.push(ids, [[1], [50], [60], [7]], offsets=offsets, **bags)
    assert_allclose(table.pull([1, 2])[:, 0], [10 + a, 100 + b + 7 * (c + d)], rtol=1e-6)


def test_batch_runs_in_order_over_several_tables(client, name, table):
    dense = client.dense_table(f"{name}.dense", size=2, optimizer=SGD)
    with client.batch() as batch:
        before = batch.pull(table, [1])
        batch.push(table, [1], [[1, 2]])
        batch.push(dense, [3, 4])
        after, weights = batch.pull(table, [[1]]), batch.pull(dense)
        deleted = batch.delete(table, [1, 2])
        with pytest.raises(ps.Error, match="no result yet"):
            after.result()
    assert before.result().tolist() == [[0, 0]]
    assert after.result().tolist() == [[[1, 2]]]
    assert weights.result().tolist() == [-3, -4]
    assert deleted.result() == 1


def test_a_batch_that_fails_applies_nothing(client, table):
    def two_pushes(second):
        with client.batch() as batch:
            batch.push(table, [1], [[1, 2]])
            batch.push(table, [2], [[1, second()]])

    with pytest.raises(ps.InvalidInput, match=r"ops\[1\].*for id 2"):
        two_pushes(lambda: np.nan)
    with pytest.raises(ZeroDivisionError):
        two_pushes(lambda: 1 / 0)
    assert table.stats()["rows"] == 0
