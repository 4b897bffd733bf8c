"""Changes that span servers happen on all of them or on none, whatever fails and when."""

import fcntl
import shutil
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import httpx
import numpy as np
import pytest

import paramserver as ps

from ..helpers import SGD, SUM, ZEROS, Cluster, refused, run, until

pytestmark = pytest.mark.filterwarnings("ignore::paramserver.EpochWarning")
IDS, ONES = np.arange(60), np.ones((60, 1))


@pytest.fixture
def store(tmp_path):
    return tmp_path / "store"


@pytest.fixture
def cluster(tmp_path, store):
    with Cluster(2, tmp_path, checkpoint_dir=store) as cluster:
        yield cluster


@pytest.fixture
def client(cluster):
    with ps.Client(cluster.urls[0]) as client:
        yield client


@pytest.fixture
def table(client):
    table = client.sparse_table("rows", dim=1, optimizer=SUM, initializer=ZEROS)
    table.push(IDS, ONES)
    return table


def post(server, path, body=None, **headers):
    url = f"{server.url}/v1/{path}"
    return httpx.post(url, json=body, headers=headers, timeout=60, trust_env=False)


def values(table):
    return set(table.pull(IDS)[:, 0])


def restart(*servers):
    for server in servers:
        server.kill()
    for server in servers:
        server.launch()
    for server in servers:
        server.ready()


@contextmanager
def stalled(path):
    """Opening this file blocks. Gives a function that waits until someone is trying to."""
    with path.open("r+b") as file:
        fcntl.fcntl(file, fcntl.F_SETSIG, signal.SIGURG)  # which is ignored
        fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_WRLCK)
        yield lambda: until(lambda: fcntl.fcntl(file, fcntl.F_GETLEASE) != fcntl.F_WRLCK)


def clear_until_decided(cluster, table, rank):
    """With more and more room in a log, until the disk fills up after the decision."""
    for room in range(0, 3000, 100):
        cluster[rank].limit_files(cluster[rank].log_size() + room)
        reply = post(cluster[0], "tables/rows/clear", **{"idempotency-key": "clear:1"})
        if reply.status_code != 507:
            return refused(reply, 503, "partial_write", "decided")
        assert values(table) == {1}
    raise AssertionError("it was never decided")


@pytest.mark.parametrize("rank", [0, 1])
def test_a_full_disk_refuses_a_change_or_delays_it_but_never_halves_it(cluster, table, rank):
    clear_until_decided(cluster, table, rank)
    for server in cluster.servers:
        reply = post(server, "tables/rows/pull_sparse", {"ids": IDS.tolist()})
        assert (reply.status_code, "is being changed" in reply.text) == (503, True)
    refused(post(cluster[1], "checkpoints", {"name": "a"}), 503, "server_unavailable", "earlier")
    restart(*cluster.servers)
    assert values(table) == {0}  # with no one asking for it again
    table.push(IDS, ONES)
    assert post(cluster[1], "tables/rows/clear", **{"idempotency-key": "clear:1"}).json()[
        "replayed"
    ]
    assert values(table) == {1}


def test_elements_that_were_handed_over_outlast_a_snapshot_and_a_restart(tmp_path):
    """The disk fills up at one step after another, until that is after the decision."""
    a, b = ({"name": name, "shape": [4]} for name in "ab")
    with Cluster(2, tmp_path) as cluster, ps.Client(cluster.urls[0]) as client:
        tower = client.dense_table("tower", shapes=[a, b], optimizer=SUM)
        tower.push(np.arange(8))
        url, body = f"{cluster.urls[0]}/v1/tables/tower", {"shapes": [b, a]}
        for room in range(0, 9000, 250):
            cluster[1].limit_files(cluster[1].log_size() + room)
            reply = httpx.patch(url, json=body, timeout=60, trust_env=False)
            if reply.status_code != 507:
                break
            assert tower.pull().tolist() == [*range(8)]
        refused(reply, 503, "partial_write", "decided")
        # Alone, it cannot commit, and so it writes a snapshot of the open transaction.
        for server in cluster.servers:
            server.kill()
        cluster[0].flags["snapshot_after"] = 1024
        cluster[0].start()
        until(lambda: not (tmp_path / "rank0" / "generation-00000000").exists())
        cluster[0].restart()
        cluster[1].start()
        assert client.table("tower").pull().tolist() == [4, 5, 6, 7, 0, 1, 2, 3]


@pytest.mark.parametrize("rank", [0, 1])
def test_a_load_that_one_disk_has_no_room_for_changes_no_server(cluster, client, table, rank):
    client.dense_table("tower", size=100_000, optimizer=SUM)
    client.save_checkpoint("old")
    table.push(IDS, ONES)
    with cluster[rank].full_disk(50_000), pytest.raises(ps.OutOfSpace):
        client.load_checkpoint("old")
    assert values(table) == {2}
    restart(*cluster.servers)
    assert values(table) == {2}
    client.load_checkpoint("old")
    assert values(table) == {1}


def test_a_load_whose_lead_dies_before_deciding_is_undone(cluster, client, table, store):
    client.save_checkpoint("old")
    table.push(IDS, ONES)
    with (
        ThreadPoolExecutor() as pool,
        stalled(store / "old/server-1/000000.safetensors") as reached,
    ):
        pool.submit(post, cluster[0], "checkpoints/old/load")
        reached()
        cluster[0].restart()
    assert values(table) == {2}
    table.push(IDS, ONES)
    assert values(table) == {3}


@pytest.mark.parametrize("files_are_gone", [False, True])
def test_a_server_that_dies_after_staging_a_load_loads_when_it_is_back(
    cluster, client, table, store, files_are_gone
):
    client.save_checkpoint("old")
    table.push(IDS, ONES)
    client.save_checkpoint("new")
    staged = cluster[1].flags["data_dir"] / "generation-00000001/writes.log"
    with ThreadPoolExecutor() as pool:
        with stalled(store / "old/server-0/000000.safetensors") as reached:
            loading = pool.submit(post, cluster[0], "checkpoints/old/load")
            reached()
            until(lambda: staged.exists() and staged.stat().st_size)
            time.sleep(2)  # for its answer to reach the lead
            cluster[1].kill()
        refused(loading.result(), 503, "partial_write", "decided")
    if files_are_gone:
        shutil.rmtree(store / "old/server-1")
    cluster[1].start()
    if not files_are_gone:
        assert values(table) == {1}
        return
    for attempt in (lambda: values(table), table.stats, lambda: client.save_checkpoint("mixed")):
        with pytest.raises(ps.Error, match="different states of table 'rows'"):
            attempt()
    client.load_checkpoint("new")
    assert values(table) == {2}


def test_a_failed_save_leaves_no_files(cluster, client, table, store):
    with cluster[1].full_disk(100), pytest.raises(ps.OutOfSpace):
        client.save_checkpoint("failed")
    until(lambda: not any(store.iterdir()))


def test_a_drop_that_meets_a_dead_server_drops_nothing(cluster, client, table):
    cluster[1].kill()
    refused(httpx.delete(f"{cluster.urls[0]}/v1/tables/rows"), 503, "server_unavailable")
    cluster[1].start()
    assert values(table) == {1}
    table.drop()
    assert values(client.sparse_table("rows", dim=1, optimizer=SUM, initializer=ZEROS)) == {0}


@pytest.mark.parametrize("direct", [True, False])
def test_pulls_and_pushes_that_race_with_clears_are_whole(cluster, table, direct):
    def push_and_pull():
        with ps.Client(cluster.urls[1], direct=direct) as own:
            rows = own.table("rows")
            while not finished:
                with own.batch() as batch:
                    batch.push(rows, IDS, ONES)
                    pulled = batch.pull(rows, IDS)
                assert len(set(pulled.result()[:, 0])) == len(values(rows)) == 1

    finished = False
    with ThreadPoolExecutor() as pool:
        racing = pool.submit(push_and_pull)
        for _ in range(60):
            table.clear()
        finished = True
        racing.result()


def test_a_server_on_another_jobs_data_directory_is_refused_by_name(cluster, table, tmp_path):
    with Cluster(2, tmp_path / "other") as other, ps.Client(other.urls[0]) as stranger:
        stranger.sparse_table("rows", dim=1, optimizer=SUM, initializer=ZEROS).push(IDS, 9 * ONES)
    for server, wrong in zip(cluster.servers, other.servers, strict=True):
        server.kill()
        done = run(*server.arguments(), f"--data-dir={wrong.flags['data_dir']}")
        assert done.returncode == 1
        assert all(each in done.stderr for each in ["different jobs", *cluster.urls])
        server.start()
    assert values(table) == {1}


def test_a_cluster_keeps_its_identity_at_new_addresses(cluster, table, tmp_path):
    cluster.__exit__()
    with Cluster(2, tmp_path) as moved, ps.Client(moved.urls[1]) as client:
        client.table("rows").update(optimizer={"weight_bounds": [0, 5]})
        assert values(client.table("rows")) == {1}


@pytest.mark.parametrize("rank", [0, 1])
def test_a_share_that_is_made_anew_has_the_patches_and_the_step(cluster, client, rank):
    def create():
        schedule = {"type": "exponential", "gamma": 0.5, "decay_steps": 1}
        step = client.global_step("step", schedule=schedule)
        return step, client.dense_table("w", size=4, optimizer=SGD, global_step="step")

    step, tower = create()
    step.advance(3)
    tower.update(optimizer={"lr": 2})
    cluster[rank].kill()
    shutil.rmtree(cluster[rank].flags["data_dir"])
    cluster[rank].start()
    create()[1].push([1] * 4)
    assert tower.pull().tolist() == [-2 / 8] * 4


def test_a_batch_that_wrote_one_table_does_not_deny_it_for_another(cluster, client, table):
    other, folder = client.sparse_table("other", dim=1, optimizer=SUM), cluster[1].flags["data_dir"]
    copy = shutil.copytree(folder, f"{folder}.copy")
    other.clear()
    cluster[1].kill()
    cluster[1].flags["data_dir"] = copy
    cluster[1].start()

    def push_both():
        with client.batch() as batch:
            batch.push(table, IDS, ONES)
            batch.push(other, IDS, ONES)

    with pytest.raises(ps.Unavailable, match=r"took the write.*different states"):
        push_both()
    with pytest.raises(ps.Conflict, match="different states"):
        other.pull(IDS)
