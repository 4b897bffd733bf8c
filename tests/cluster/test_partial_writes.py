"""A write that only some servers took can always be finished, and then counts once."""

import asyncio
import os
import pickle  # noqa: TID251 (only what the test itself has pickled)
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx
import numpy as np
import pytest

import paramserver as ps
from paramserver.protocol.layout import home_of

from ..helpers import SUM, ZEROS, Cluster, refused, until

IDS, ONES = np.arange(60), np.ones((60, 1), np.float32)
COUNTER = {"dim": 1, "optimizer": SUM, "initializer": ZEROS}


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with Cluster(2, tmp_path_factory.mktemp("data"), max_memory="4MiB") as cluster:
        yield cluster


@pytest.fixture(params=[True, False], ids=["direct", "forwarded"])
def direct(request):
    return request.param


@pytest.fixture
def table(cluster, name):
    with ps.Client(cluster.urls[0]) as client:
        yield client.sparse_table(name, **COUNTER)
        for each in client.tables():  # They would count against the next test's --max-memory.
            each.drop()


def values(table):
    return set(table.pull(IDS)[:, 0])


def wait_until_the_lead_has_logged(cluster, action):
    size = cluster[0].log_size()
    started = action()
    until(lambda: cluster[0].log_size() > size)
    return started


def test_a_push_waits_for_a_disk_that_is_full_for_a_while(cluster, table, direct):
    with ps.Client(cluster.urls[0], direct=direct) as client, ThreadPoolExecutor() as pool:
        push = client.table(table.name).push
        with cluster[1].full_disk():
            pushing = wait_until_the_lead_has_logged(cluster, lambda: pool.submit(push, IDS, ONES))
            assert values(table) == {0, 1}
        pushing.result()
    assert values(table) == {1}


def test_an_error_finishes_its_write_after_later_ones_and_changed_arrays(cluster, table, direct):
    many = np.tile(IDS, 1000)  # enough for the request to be a view of the caller's arrays
    with ps.Client(cluster.urls[0], direct=direct, timeout=2) as client:
        own, grads = client.table(table.name), np.ones((len(many), 1), np.float32)
        with cluster[1].full_disk(), pytest.raises(ps.Unavailable) as raised:
            own.push(many, grads)
        assert (raised.value.code, values(table)) == ("partial_write", {0, 1000})
        assert pickle.loads(pickle.dumps(raised.value)).code == "partial_write"
        grads[:] = 7
        own.push(IDS, ONES)
        raised.value.finish()
        raised.value.finish()
    assert values(table) == {1001}


def test_a_write_that_no_server_took_is_refused_at_once(cluster, table):
    with cluster[0].full_disk(), cluster[1].full_disk(), pytest.raises(ps.OutOfSpace):
        table.push(IDS, ONES)
    assert values(table) == {0}


def test_a_refusal_for_good_raises_at_once_and_can_be_finished_later(cluster, table, direct):
    with ps.Client(cluster.urls[0], direct=direct, timeout=3600) as client:
        names = (f"{table.name}.{n}" for n in range(99))
        hog = client.tensor_table(
            next(name for name in names if home_of(name, len(cluster.urls)) == 1)
        )
        hog.send("large", np.zeros(3 << 18, np.float32))  # 3 of the 4 MiB
        ids = np.arange(60_000)
        with pytest.raises(ps.Unavailable, match="--max-memory") as raised:
            client.table(table.name).push(ids, np.ones((len(ids), 1)))
        hog.drop()
        raised.value.finish()
    assert set(table.pull(ids)[:, 0]) == {1}


def test_a_caller_that_sent_no_key_is_given_one(cluster, table):
    url = f"{cluster.urls[0]}/v1/tables/{table.name}/push_sparse"
    push = {"ids": IDS.tolist(), "grads": ONES.tolist()}
    with cluster[1].full_disk():
        problem = refused(httpx.post(url, json=push), 503, "partial_write")
    assert problem["cause"] == "disk_full"
    httpx.post(url, json=push).raise_for_status()
    httpx.post(url, json=push, headers={"idempotency-key": problem["key"]}).raise_for_status()
    assert values(table) == {2}


def test_a_write_that_is_finished_after_a_clear_is_whole(cluster, table, direct):
    with ps.Client(cluster.urls[0], direct=direct, timeout=2) as client:
        own = client.table(table.name)
        with cluster[1].full_disk(), pytest.raises(ps.Unavailable) as raised:
            own.push(IDS, ONES)
        table.clear()
        raised.value.finish()
        raised.value.finish()
    assert values(table) == {1}


@pytest.mark.filterwarnings("ignore::paramserver.EpochWarning")
@pytest.mark.parametrize("bags", [{}, {"offsets": np.arange(61)}], ids=["ids", "bags"])
def test_of_a_group_only_the_cleared_table_is_written_again(cluster, table, direct, bags):
    with ps.Client(cluster.urls[0], direct=direct, timeout=2) as client:
        tables = [client.sparse_table(f"{table.name}.{n}", **COUNTER) for n in range(3)]

        def push_to_all():
            with client.batch() as batch:
                for number, each in enumerate(tables):
                    batch.push(each, IDS, ONES * (number + 1), **bags)

        with cluster[1].full_disk(), pytest.raises(ps.Unavailable) as raised:
            push_to_all()
        tables[1].clear()
        raised.value.finish()
        assert [values(each) for each in tables] == [{1}, {2}, {3}]


def test_ctrl_c_leaves_a_write_that_the_client_can_finish(cluster, table):
    def interrupt():
        wait_until_the_lead_has_logged(cluster, started.set)
        os.kill(os.getpid(), signal.SIGUSR1)

    # Not SIGINT itself, which a shell has its background jobs ignore.
    signal.signal(signal.SIGUSR1, signal.default_int_handler)

    with ps.Client(cluster.urls[0]) as client, ThreadPoolExecutor() as pool:
        own, started = client.table(table.name), threading.Event()
        pool.submit(interrupt)
        started.wait()
        with cluster[1].full_disk(), pytest.raises(KeyboardInterrupt) as raised:
            own.push(IDS, ONES)
        assert "finish_writes" in raised.value.__notes__[0]
        own.push(IDS, ONES)
        client.finish_writes()
        assert values(table) == {2}


def test_closing_finishes_a_write_that_was_cancelled(cluster, table):
    async def scenario():
        async with ps.AsyncClient(cluster.urls[0]) as client:
            own = await client.table(table.name)
            with cluster[1].full_disk(), pytest.raises(TimeoutError):
                await asyncio.wait_for(own.push(IDS, ONES), 1)
            assert values(table) == {0, 1}

    asyncio.run(scenario())
    assert values(table) == {1}


def test_a_barrier_never_denies_a_round_that_has_closed(cluster, name):
    with ps.Client(cluster.urls[0], worker=0) as client:
        client.barrier(name, workers=1)
        rows = client.sparse_table(f"{name}.rows", mode="sync", barrier=name, **COUNTER)
        rows.push(IDS, ONES)

        def arrive():
            url = f"{cluster.urls[0]}/v1/tables/{name}/barrier"
            return httpx.post(url, json={"worker": 0, "round": 0}, timeout=30)

        with cluster[1].full_disk():
            refused(arrive(), 503, "partial_write", "took the call")
        with cluster[0].full_disk():
            assert arrive().json()["workers"] == [0]
        assert values(rows) == {1}


@pytest.mark.filterwarnings("ignore::paramserver.EpochWarning")
def test_a_write_that_a_checkpoint_kept_is_not_redone_after_its_load(tmp_path, direct):
    with (
        Cluster(2, tmp_path, checkpoint_dir=tmp_path / "saved") as cluster,
        ps.Client(cluster.urls[0], direct=direct, timeout=2) as client,
        ps.Client(cluster.urls[0]) as operator,
    ):
        own = client.sparse_table("rows", **COUNTER)
        operator.save_checkpoint("before")
        for checkpoint, expected in [("before", {1}), ("halfway", {2})]:
            with cluster[1].full_disk(), pytest.raises(ps.Unavailable) as raised:
                own.push(IDS, ONES)
            if checkpoint == "halfway":
                operator.save_checkpoint(checkpoint)
            operator.load_checkpoint(checkpoint)
            raised.value.finish()
            assert values(operator.table("rows")) == expected


@pytest.mark.parametrize("mode", ["async", "half-async", "sync", "geo"])
def test_a_communicator_loses_no_push_to_an_outage(tmp_path, mode):
    ids = np.arange(3000)
    with (
        Cluster(2, tmp_path, max_body_size="64KiB") as cluster,
        ps.Client(cluster.urls[0], worker=0, timeout=1) as client,
    ):
        server = client.communicator(mode, exchange_every=1)
        tables = [server.sparse_table(name, **COUNTER) for name in "abc"]
        for table in tables:
            table.pull(ids)
        with cluster[1].full_disk():
            for _ in range(2):
                for table in tables:  # more than one request can hold
                    table.push(ids, np.ones((len(ids), 1)))
                with pytest.raises(ps.Unavailable):  # noqa: PT012
                    server.step()
                    server.flush()
        client._session.timeout = 60
        server.close()
        assert [set(table.table.pull(ids)[:, 0]) for table in tables] == [{2}] * 3
