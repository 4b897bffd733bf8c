import time

import numpy as np
import pytest
from numpy.testing import assert_allclose

import paramserver as ps

from ..helpers import SUM, ZEROS, until


@pytest.fixture
def make(client, name):
    return lambda **config: client.sparse_table(
        **{"name": name, "dim": 1, "optimizer": SUM, "initializer": ZEROS, **config}
    )


def push(table, ids, **tallies):
    table.push(ids, np.ones((len(ids), 1)), **tallies)


def present(table):
    return sorted(table.scan(limit=10**6).ids.tolist())


def test_count_admission(make):
    table = make(admission={"type": "count", "threshold": 3})
    push(table, [1, 2, 2, 3, 3, 3])
    table.pull([1] * 10)
    assert (present(table), table.stats()["pending"]) == ([3], 2)
    push(table, [1, 2])
    assert table.pull([1, 2, 3])[:, 0].tolist() == [0, 1, 3]
    assert table.inspect([3, 1, 2])["count"].tolist() == [3, 3]
    table.assign([1], [[5]])
    assert (table.stats()["rows"], table.stats()["pending"]) == (3, 0)


def test_max_pending_forgets_the_stalest_counts(make):
    table = make(admission={"type": "count", "threshold": 2, "max_pending": 3})
    for id_ in range(5):
        push(table, [id_])
    assert table.stats()["pending"] == 3
    push(table, range(5))
    assert present(table) == [2, 3, 4]


@pytest.mark.parametrize("max_pending", [10**6, 10])
def test_probability_is_drawn_anew_for_each_occurrence(make, max_pending):
    table = make(admission={"type": "probability", "p": 0.2, "max_pending": max_pending})
    ids = np.arange(20_000)
    for occurrences, again in [(1, ids), (2, ids), (5, np.tile(ids, 3))]:
        push(table, again)
        assert table.stats()["rows"] / len(ids) == pytest.approx(1 - 0.8**occurrences, abs=0.012)


def test_max_rows_drops_the_least_recently_pushed(make):
    table, order = make(eviction={"max_rows": 50}), []
    random = np.random.default_rng(0)
    for _ in range(150):
        ids = random.integers(0, 200, random.integers(1, 30)).tolist()
        push(table, ids)
        table.pull(random.integers(0, 200, 20))
        order = ([id_ for id_ in order if id_ not in ids] + sorted(set(ids)))[-50:]
        assert present(table) == sorted(order)
    table.update(eviction={"max_rows": 5})
    push(table, [999])
    assert present(table) == sorted([*order[-4:], 999])


def test_a_stream_of_ids_reuses_rows(make):
    table, sizes = make(eviction={"max_rows": 100_001}), []
    for step in range(20):
        push(table, np.arange(step * 40_000, (step + 1) * 40_000))
        sizes.append(table.stats()["bytes"])
    assert (table.stats()["rows"], table.stats()["evicted"]) == (100_001, 699_999)
    assert sizes[-1] < 1.05 * sizes[5]
    assert (table.pull(np.arange(720_000, 800_000)) == 1).all()


def test_a_reused_row_keeps_nothing_of_the_old_one(make, name):
    config = {"optimizer": {"type": "adam"}, "accessor": "ctr", "eviction": {"max_rows": 1}}
    used, fresh = make(**config), make(name=f"{name}.fresh", **config)
    for id_ in (1, 1, 2, 2):
        used.push([id_], [[9]], shows=[50], clicks=[7])
    for table in (used, fresh):
        push(table, [3])
    assert str(used.inspect([1, 2, 3])) == str(fresh.inspect([1, 2, 3]))


def test_max_unseen(make):
    table = make(eviction={"max_unseen": 2})
    push(table, [1, 2])
    assert table.shrink() == 0
    push(table, [1])
    table.pull([2])
    assert table.inspect([1, 2])["unseen"].tolist() == [0, 1]
    assert (table.shrink(), present(table)) == (1, [1])


def test_ttl_spares_rows_that_are_still_pushed(make):
    table = make(eviction={"ttl_seconds": 1.5})
    start = time.monotonic()
    push(table, range(2000))
    pushes = 1

    def only_one_is_left():
        nonlocal pushes
        push(table, [0])
        pushes += 1
        return present(table) == [0]

    until(only_one_is_left)
    assert time.monotonic() - start >= 1.5
    assert table.pull(0) == [pushes]
    until(lambda: present(table) == [])


def test_the_ctr_score_drives_admission_and_shrink(make):
    table = make(
        accessor={"type": "ctr", "admit_threshold": 1, "decay": 0.5, "delete_threshold": 0.3}
    )
    push(table, [1, 2, 3, 3], shows=[1, 8, 6, 6], clicks=[1, 0, 0, 0])
    assert present(table) == [1, 3]
    table.shrink()
    push(table, [2], shows=[5])  # 0.8 / 2 + 0.5 falls short
    assert present(table) == [1, 3]
    push(table, [2], shows=[2])
    assert_allclose(table.inspect([1, 2, 3])["score"], [0.5, 1.1, 0.6])
    assert (table.shrink(), table.shrink()) == (1, 2)


def test_show_scale(make):
    table = make(accessor={"type": "ctr", "show_scale": True})
    push(table, [1, 2, 3, 3], shows=[4, 0, 1, 1])
    assert table.pull([1, 2, 3])[:, 0].tolist() == [0.25, 1, 1]


def test_tallies_that_do_not_fit(make, name):
    with pytest.raises(ps.InvalidInput, match='"accessor": "ctr"'):
        push(make(), [1], shows=[1])
    ctr = make(name=f"{name}.ctr", accessor="ctr")
    for clicks in ([1, 1], [-1], [np.nan]):
        with pytest.raises(ps.InvalidInput, match="clicks"):
            push(ctr, [1], clicks=clicks)
