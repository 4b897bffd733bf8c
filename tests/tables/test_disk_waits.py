"""Who waits for the disk: a request that misses, and never the event loop."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import httpx
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import paramserver as ps

from ..helpers import Server, until
from ..storage import row_files
from ..storage.row_files import CONFIG, filled, ones, rows_for

pytestmark = pytest.mark.filterwarnings("ignore::paramserver.EpochWarning")


@pytest.fixture
def server(tmp_path):
    server = Server(data_dir=tmp_path / "data", snapshot_after="1MiB")
    server.prepare = partial(row_files.probe, tmp_path)
    with server:
        yield server
    assert row_files.calls_on_loop(tmp_path) == []


@pytest.fixture
def client(server):
    with ps.Client(server.url) as client:
        yield client


@pytest.mark.parametrize("miss", ["pull", "push", "scan", "save"])
def test_a_miss_delays_only_its_own_request(tmp_path, client, miss):
    table = filled(client, "items", 2000, shards=1)
    table.update(storage={"memory": "1MiB"})
    table.pull([1])
    slow = {
        "pull": lambda: table.pull([2]),
        "push": lambda: table.push([2], ones([2])),
        "scan": table.scan,
        "save": lambda: client.save_checkpoint("saved"),
    }[miss]
    row_files.hold(tmp_path, "read")
    with ThreadPoolExecutor() as pool, ps.Client(client.url) as other:
        waiting = pool.submit(slow)
        row_files.until_held(tmp_path, "read")
        same = other.table("items")
        same.push([1, 5000], ones([1, 5000]))
        assert same.pull([1, 5000])[:, 0].tolist() == [2.5, 1]
        assert same.delete([3]) == 1
        assert httpx.get(f"{client.url}/healthz").status_code == 200
        assert not waiting.done()
        row_files.let_go(tmp_path, "read")
        waiting.result()


def test_prefetch_answers_at_once_and_spares_the_step_its_misses(tmp_path, client):
    table, ids = filled(client, "items", 2000, shards=1), np.arange(6)
    table.update(storage={"memory": "1MiB"})
    norm = table.activity()["weight_norm"]
    row_files.hold(tmp_path, "read")
    table.prefetch(ids)
    row_files.until_held(tmp_path, "read")
    row_files.let_go(tmp_path, "read")
    until(lambda: table.activity()["weight_norm"] != norm)  # It is of the rows in memory.
    row_files.hold(tmp_path, "read")
    table.push(ids, ones(ids))
    assert_array_equal(table.pull(ids), rows_for(ids, 1))


@pytest.mark.parametrize("meanwhile", ["a new row", "a rewrite"])
def test_what_happens_during_a_miss_puts_no_read_on_the_loop(tmp_path, client, meanwhile):
    filled(client, "slow", 1000)
    table, new = client.sparse_table("items", **CONFIG), np.arange(500)
    if meanwhile != "a new row":
        table.assign(new, rows_for(new))
        table.update(storage={"type": "memory"})

    def pull_both():
        with ps.Client(client.url) as other, other.batch() as batch:
            batch.pull(other.table("slow"), [2])
            pulled = batch.pull(other.table("items"), new[:100])
        return pulled.result()

    row_files.hold(tmp_path, "read")
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(pull_both)
        row_files.until_held(tmp_path, "read")
        if meanwhile == "a new row":
            table.assign(new, rows_for(new))
        else:
            table.update(storage=row_files.TINY)
        table.assign(new + 500, rows_for(new))  # It waits until the others have left memory.
        row_files.let_go(tmp_path, "read")
        assert_array_equal(waiting.result(), rows_for(new[:100]))


def test_sums_are_exact_beside_readers_snapshots_checkpoints_and_rewrites(tmp_path, server, client):
    count, steps = 3000, 60
    client.sparse_table("near", **CONFIG | {"storage": {"type": "memory"}})
    table = client.sparse_table("far", **CONFIG)

    def train(seed):
        numbers, sums = np.random.default_rng(seed), np.zeros(count)
        with ps.Client(server.url) as own:
            twins = own.table("near"), own.table("far")
            for _ in range(steps):
                ids = numbers.integers(0, count, numbers.choice([3, 50, 4000], p=[0.4, 0.5, 0.1]))
                twins[1].prefetch(ids[::2])
                with own.batch() as batch:
                    for twin in twins:
                        batch.push(twin, ids, ones(ids))
                    pulled = [batch.pull(twin, (ids + 1) % count) for twin in twins]
                assert_array_equal(*(each.result() for each in pulled))
                np.add.at(sums, ids, 1)
        return sums

    with ThreadPoolExecutor() as pool:
        jobs, saves = [pool.submit(train, seed) for seed in range(3)], 0
        while saves < 4 or not all(job.done() for job in jobs):
            client.save_checkpoint(f"c{saves}", base=f"c{saves - 1}" if saves % 3 else None)
            saved = ps.read_checkpoint(tmp_path / f"data/checkpoints/c{saves}")
            near, far = (saved[name] for name in ("near", "far"))
            assert_array_equal(near.values[near.ids.argsort()], far.values[far.ids.argsort()])
            page = table.changes()
            assert (page.values == page.values[:, :1]).all()
            row_files.snapshot(table)
            if (saves := saves + 1) % 3 == 0:
                table.update(shards=1 + saves % 4)
        sums = sum(job.result() for job in jobs)
    server.restart()
    assert_array_equal(table.pull(np.arange(count)), ones(sums) * sums[:, None])


def test_more_large_misses_than_threads_all_end(server, client):
    """Each shares its shards out among the threads that run the others."""
    table, ids = filled(client, "items", 6000, shards=4), np.arange(4000)
    with ThreadPoolExecutor(16) as pool:
        for pulled in pool.map(table.pull, [ids] * 16):
            assert_array_equal(pulled, rows_for(ids))
    for id_ in range(100, 108):  # Some are in a shard that another thread reads.
        row_files.make_cold(table)
        path = row_files.damage(server, id_)
        with pytest.raises(ps.Error, match=f"{path.name} is damaged .* id {id_};"):
            table.pull(ids[ids >= id_])
