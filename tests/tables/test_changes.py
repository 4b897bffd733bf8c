import numpy as np
import pytest

import paramserver as ps

from ..helpers import SUM, ZEROS


@pytest.fixture
def table(client, name):
    return client.sparse_table(name, dim=1, optimizer=SUM, initializer=ZEROS)


def push(table, ids):
    table.push(ids, np.ones((len(ids), 1)))


def rows_of(page):
    return dict(zip(page.ids.tolist(), page.values[:, 0].tolist(), strict=True))


def test_only_what_changed_is_listed_and_reading_consumes_nothing(table):
    push(table, range(100))
    start = table.changes()
    assert (len(start.ids), start.more) == (100, False)
    push(table, [5, 5, 200])
    table.delete([6, 7, 999])
    push(table, [7])
    for _ in range(2):
        changes = table.changes(start.cursor)
        assert (rows_of(changes), changes.deleted.tolist()) == ({5: 3, 7: 1, 200: 1}, [6])
    for cursor in (changes.cursor, "latest"):
        quiet = table.changes(cursor)
        assert (quiet.ids.size, quiet.deleted.size, quiet.more) == (0, 0, False)


@pytest.mark.parametrize("config", [{"shards": 3}, {"eviction": {"max_rows": 40}}])
def test_a_follower_reading_small_pages_under_writes_ends_up_equal(client, name, config):
    table = client.sparse_table(name, dim=1, optimizer=SUM, **config)
    random, copy, cursor, more = np.random.default_rng(0), {}, None, True
    push(table, range(60))
    for step in range(10_000):
        if step < 300 and random.random() < 0.6:
            push(table, random.integers(0, 100, 6))
            table.delete(random.integers(0, 100, 4))
        page = table.changes(cursor, limit=int(random.integers(1, 9)))
        assert len(page.ids) + len(page.deleted) <= 8
        copy = {id_: row for id_, row in copy.items() if id_ not in page.deleted} | rows_of(page)
        if step > 300 and not more and not page.more:
            break
        cursor, more = page.cursor, page.more
    assert copy == rows_of(table.scan())


def test_a_cursor_older_than_the_write_journal_still_works(table):
    push(table, [1, 2])
    cursor = table.changes().cursor
    push(table, [2])
    for _ in range(4):
        push(table, np.arange(10, 100_010))
    assert sorted(table.changes(cursor, limit=10**6).ids) == [2, *range(10, 100_010)]


def test_stale_cursors(table):
    cursor = table.changes().cursor
    push(table, np.arange(400_000))
    table.delete(np.arange(400_000))
    with pytest.raises(ps.Conflict, match="deleted") as too_old:
        table.changes(cursor)
    cursor = table.changes().cursor
    table.clear()
    with pytest.raises(ps.Conflict, match="cleared") as other_epoch:
        table.changes(cursor)
    assert too_old.value.code == other_epoch.value.code == "stale_cursor"
