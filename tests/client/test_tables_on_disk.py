"""What users see of a table on disk: prefetching, figures and commands."""

import json
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import httpx
import numpy as np
import pytest
from prometheus_client.parser import text_string_to_metric_families

import paramserver as ps

from ..helpers import SGD, SUM, ZEROS, run, shared, until

ROWS = 20_000
DISK = {"type": "disk", "memory": "256KiB"}
CONFIG = {"optimizer": SGD, "initializer": ZEROS, "storage": DISK}
# Written first, so that the cache has long since let them go.
ANNOUNCED, OTHERS = np.arange(400), np.arange(400, 410)


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    with ps.local(data_dir=tmp_path_factory.mktemp("alone")) as client:
        yield client


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with ps.local(servers=2, data_dir=tmp_path_factory.mktemp("cluster")) as client:
        yield client


@pytest.fixture(params=["alone", "cluster"])
def client(request):
    return request.getfixturevalue(request.param)


def filled(table, ids=None):
    for some in np.split(np.arange(ROWS) if ids is None else ids, 10):
        table.assign(some, np.ones((len(some), table.dim)))
    return table


def metric(client, name, table):
    return sum(
        sample.value
        for url in client.info()["peers"] or [client.url]
        for family in text_string_to_metric_families(
            httpx.get(f"{url}/metrics", trust_env=False).text
        )
        for sample in family.samples
        if (sample.name, sample.labels) == (f"paramserver_table_{name}", {"table": table.name})
    )


def check_warm(client, table, announced=ANNOUNCED, others=OTHERS):
    """A pull warms what it reads, so each look takes other ids."""

    def misses_of(ids):
        before = metric(client, "cache_misses_total", table)
        table.pull(ids)
        return metric(client, "cache_misses_total", table) - before

    assert misses_of(others) == len(others)
    for number, some in enumerate(np.split(announced, 40)):
        rate = table.stats()["hit_rate"]
        if misses_of(some) == 0:
            assert table.stats()["hit_rate"] > rate
            return
        time.sleep(0.01 * number)
    pytest.fail("the rows never came into memory")


@contextmanager
def in_an_open_round(client, name, step):
    """Worker 0 has called `step`, and waits for worker 1."""
    barrier = client.table(name)
    with ThreadPoolExecutor() as pool:
        stepping = pool.submit(step)
        until(lambda: stepping.done() or barrier.stats()["awaited"] == [1])
        try:
            yield
            assert not stepping.done()
        finally:
            barrier.leave(1)
            stepping.result()


def test_prefetch_by_key(client, name):
    keys = np.array([f"key {number}" for number in range(ROWS)])
    table = client.sparse_table(name, dim=16, namespace="shop", **CONFIG)
    ids = ps.hash_ids(keys, "shop")
    filled(table, ids).prefetch(keys=keys[ANNOUNCED].reshape(20, 20))
    check_warm(client, table, ids[ANNOUNCED], ids[OTHERS])


def test_a_batch_prefetches_for_more_tables_than_a_server_reads_at_once(client, name):
    tables = [filled(client.sparse_table(f"{name}.{n}", dim=16 + n, **CONFIG)) for n in range(6)]
    in_memory = client.sparse_table(name, dim=1, optimizer=SUM, initializer=ZEROS)
    with client.batch() as batch:
        batch.push(in_memory, [1], [[3]])
        for table in [in_memory, *tables]:
            batch.prefetch(table, ANNOUNCED)
        rows = batch.pull(in_memory, [1])
    assert rows.result().tolist() == [[3]]
    for table in tables:
        check_warm(client, table)


def test_a_prefetch_that_is_too_large_for_a_request_goes_in_parts(tmp_path):
    with ps.local(data_dir=tmp_path, max_body_size="256KiB") as client:
        table = filled(client.sparse_table("items", dim=16, **CONFIG))
        table.prefetch(np.concatenate([ROWS + np.arange(40_000), ANNOUNCED]))
        check_warm(client, table)


@pytest.mark.parametrize("mode", ["async", "half-async", "geo"])
def test_a_communicator_warms_the_rows(client, name, mode):
    with client.communicator(mode, workers=1) as server:
        rows = server.sparse_table(name, dim=16, **CONFIG)
        filled(rows.table)
        rows.prefetch(ANNOUNCED)
        server.step()
        if mode == "async":  # Its own misses must not be taken for those of `check_warm`.
            rows.pull(ANNOUNCED)
        check_warm(client, rows.table)


def test_in_sync_mode_rows_are_read_while_the_round_is_open(client, name):
    barrier = {"name": f"{name}.round"}
    with (
        ps.Client(client.url, worker=0) as own,
        own.communicator("sync", workers=2, barrier=barrier) as server,
    ):
        rows = server.sparse_table(name, dim=16, **CONFIG)
        table = filled(client.table(name))
        rows.push([ROWS - 1], np.ones((1, 16)))
        bags = {"ids": np.append(ANNOUNCED, ROWS - 1), "offsets": [0, 400, 401]}
        rows.prefetch(**bags)
        with in_an_open_round(client, barrier["name"], server.step):
            check_warm(client, table)
        assert rows.pull(**bags)[:, 0].tolist() == [400, 0]


def test_a_collection_warms_its_tables_on_disk_in_sync_mode(client, name, torch):
    from paramserver.torch import EmbeddingCollection, Optimizer

    barrier = {"name": f"{name}.round"}
    with (
        ps.Client(client.url, worker=0) as own,
        own.communicator("sync", workers=2, barrier=barrier) as server,
    ):
        storages = {"a": DISK, "b": {"type": "memory"}, "c": DISK}
        tables = {
            each: server.sparse_table(f"{name}.{each}", dim=16, **CONFIG | {"storage": storage})
            for each, storage in storages.items()
        }
        a, c = (filled(client.table(f"{name}.{each}")) for each in "ac")
        model = EmbeddingCollection(tables)
        optimizer = Optimizer(model, server)
        outputs = model(dict.fromkeys("abc", torch.tensor([ROWS - 1])))
        sum(outputs.values()).sum().backward()
        upcoming = {"a": ANNOUNCED, "b": OTHERS, "c": ANNOUNCED + 1000}
        model.prefetch({each: torch.from_numpy(ids) for each, ids in upcoming.items()})
        with in_an_open_round(client, barrier["name"], optimizer.step):
            check_warm(client, a)
            check_warm(client, c, ANNOUNCED + 1000)


def test_metrics_and_commands(tmp_path):
    with ps.local(data_dir=tmp_path) as client:
        table = filled(client.sparse_table("items", dim=16, **CONFIG))
        client.sparse_table("small", dim=2, optimizer=SUM)
        for _ in range(4):
            table.pull([*OTHERS, ROWS])  # The last has no row, and counts as neither.
        counts = [metric(client, f"cache_{each}_total", table) for each in ("hits", "misses")]
        assert counts == [30, 10]

        def on_disk():
            return sum(file.stat().st_size for file in tmp_path.glob("rows/*.rows"))

        until(lambda: metric(client, "disk_bytes", table) == on_disk() > ROWS * 64 - 2**18)
        listed = run("tables", "--url", client.url).stdout.splitlines()
        assert "MB on disk, hit rate 75.0%" in listed[1]
        assert "disk" not in listed[2]
        told = json.loads(run("inspect", "items", "--json", "--url", client.url).stdout)
        assert told["config"]["storage"] == {"type": "disk", "memory": 2**18}
        assert told["stats"]["hit_rate"] == 0.75


def test_imports_choose_the_storage(alone, url, name, tmp_path):
    np.save(matrix := tmp_path / "matrix.npy", np.ones((100, 4)))
    flags = ["--table", name, "--url", alone.url]
    for storage, complaint in [
        (["--storage-memory=1MiB"], "add --storage disk"),
        (["--storage=tape"], "tape"),
        (["--storage=disk", "--storage-memory=lots"], "not a size"),
        (["--storage=disk", "--storage-memory=1MiB"], ""),
        (["--storage=disk", "--storage-memory=1024KiB"], ""),
        (["--storage=disk"], ""),
        (["--storage=disk", "--storage-memory=2MiB"], "is for new tables"),
        (["--storage=memory"], "is for new tables"),
    ]:
        done = run("import", matrix, "--row-numbers", *flags, *storage)
        assert (complaint in done.stderr, bool(done.returncode)) == (True, bool(complaint))
    assert alone.table(name).config["storage"] == {"type": "disk", "memory": 2**20}

    assert run("export", export := tmp_path / "rows.safetensors", *flags).returncode == 0
    flags = ["--table", name, "--url", url]  # which has no data directory
    assert "--data-dir" in run("import", export, *flags).stderr
    assert run("import", export, *flags, "--storage=memory").returncode == 0


def test_import_paddle_onto_disk(alone, name):
    flags = ["--table", name, "--url", alone.url, "--dim=8", "--rule=sgd", "--storage=disk"]
    assert run("import-paddle", shared("paddle/saved/sgd/mode1"), *flags).returncode == 0
    assert alone.table(name).config["storage"] == {"type": "disk", "memory": 256 * 2**20}
