"""Tables on disk under kills, full disks and damage."""

import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import paramserver as ps
from paramserver.app.engine import loading, persistence
from paramserver.app.tables.sparse import SparseTable

from ..helpers import Cluster, Server, isolated, run, until
from ..standby.pairs import Pairs
from . import row_files
from .row_files import CONFIG, TINY, damage, files, filled, make_cold, ones, rows_for, snapshot

pytestmark = pytest.mark.filterwarnings("ignore::paramserver.EpochWarning")

IDS = np.arange(2000)


@contextmanager
def refused_as(code, *mentions):
    with pytest.raises(ps.Error) as raised:
        yield
    assert raised.value.code == code, raised.value.detail
    assert all(str(mention) in raised.value.detail for mention in mentions), raised.value.detail


@pytest.mark.parametrize(
    ("moment", "method"),
    [("push", "write"), ("snapshot", "sync"), ("load", "sync"), ("patch", "write")],
)
def test_a_kill_in_the_middle_of_a_files_work_loses_nothing(tmp_path, moment, method):
    server = Server(data_dir=tmp_path / "data")
    server.prepare = partial(row_files.probe, tmp_path)
    with server, ps.Client(server.url) as client, ThreadPoolExecutor() as pool:
        table = filled(client, "items", len(IDS))
        client.save_checkpoint("first")
        snapshot(table)
        for _ in range(3):  # The rows move, and must leave the snapshot's slots alone.
            table.push(IDS, ones(IDS))
        make_cold(table)
        work, plus = {
            "push": (lambda: table.push(IDS, ones(IDS)), 4),
            "snapshot": (lambda: snapshot(table), 3),
            "load": (lambda: client.load_checkpoint("first"), 0),
            "patch": (lambda: table.update(shards=3), 3),
        }[moment]
        row_files.hold(tmp_path, method)
        working = pool.submit(work)
        row_files.until_held(tmp_path, method)
        server.kill()
        row_files.let_go(tmp_path, method)
        row_files.hold(tmp_path, "write")  # and again, while the log is replayed
        server.launch()
        row_files.until_held(tmp_path, "write")
        server.kill()
        row_files.let_go(tmp_path, "write")
        server.start()
        working.result()
        assert_array_equal(table.pull(IDS), rows_for(IDS, plus))
        snapshot(table)
        server.restart()
        assert_array_equal(table.pull(IDS), rows_for(IDS, plus))
        assert len(files(server)) == table.config["shards"]


def test_rows_that_change_during_a_snapshot_leave_both_snapshots_slots_alone(tmp_path):
    server = Server(data_dir=tmp_path / "data")
    server.prepare = partial(row_files.probe, tmp_path)
    with server, ps.Client(server.url) as client, ThreadPoolExecutor() as pool:
        table = filled(client, "items", 4000, shards=1)
        for finishes, plus in ((True, 5), (False, 10)):
            row_files.hold(tmp_path, "sync")
            saving = pool.submit(snapshot, client.table("items"))
            row_files.until_held(tmp_path, "sync")
            for _ in range(5):  # several times round the file
                table.push(IDS, ones(IDS))
            if finishes:
                row_files.let_go(tmp_path, "sync")
                saving.result()
            server.kill()
            (tmp_path / "hold-sync").unlink(missing_ok=True)
            server.start()
            saving.result()
            assert_array_equal(table.pull(IDS), rows_for(IDS, plus))


def test_a_file_that_cannot_grow_refuses_writes_but_not_reads_or_deletes(tmp_path):
    with Server(data_dir=tmp_path) as server, ps.Client(server.url) as client:
        table = filled(client, "items", 20_000, shards=1)
        near = client.sparse_table("near", **CONFIG | {"storage": {"type": "memory"}})
        snapshot(table)  # so that the log is short
        with server.full_disk(files(server)[0].stat().st_size):
            table.push(IDS, ones(IDS))  # which memory takes
            version = table.stats()["version"]
            with refused_as("disk_full", files(server)[0]), client.batch() as batch:
                batch.push(near, [1], ones([1]))
                batch.push(table, IDS + 5000, ones(IDS))
            assert (table.stats()["version"], near.stats()["rows"]) == (version, 0)
            near.push([1], ones([1]))
            assert_array_equal(table.pull(IDS), rows_for(IDS, 1))
            assert_array_equal(table.pull(IDS + 5000), rows_for(IDS + 5000))
            assert table.delete([9000]) == 1
        table.push(IDS, ones(IDS))
        server.restart()
        assert_array_equal(table.pull(IDS), rows_for(IDS, 2))
        assert table.stats()["rows"] == 19_999


def fill_a_disk(folder):
    ballast = folder / "ballast"
    ballast.write_bytes(bytes(20 << 20))
    server = Server(data_dir=folder / "data", checkpoint_dir=folder / "saved")
    server.forks = True
    with server, ps.Client(server.url) as client:
        table, count = filled(client, "items", len(IDS)), len(IDS)
        client.save_checkpoint("small")
        snapshot(table)
        with refused_as("disk_full"):
            while count < 100_000:
                table.assign(IDS + count, rows_for(IDS + count))
                count += len(IDS)
        with pytest.raises(OSError, match="No space"):
            (folder / "the rest").write_bytes(bytes(4 << 20))
        for _ in range(2):
            for refusable in (
                lambda: table.push(IDS, ones(IDS)),
                lambda: table.update(shards=3),
                lambda: table.copy("copy"),
                lambda: client.load_checkpoint("small"),
            ):
                with refused_as("disk_full"):
                    refusable()
            assert table.stats()["rows"] == count
            assert_array_equal(table.pull(np.arange(count)), rows_for(np.arange(count)))
            server.restart()
        ballast.unlink()
        table.push(every := np.arange(count), ones(every))
        snapshot(table)
        server.restart()
        assert_array_equal(table.pull(every), rows_for(every, 1))


def test_a_full_disk_changes_nothing_even_through_a_restart(tmp_path):
    code = f"import sys, pathlib, {__name__} as tests; tests.fill_a_disk(pathlib.Path(sys.argv[1]))"
    script = 'mount -t tmpfs -o size=26m none "$2" && "$0" -c "$1" "$2"'
    isolated("sh", "-c", script, sys.executable, code, tmp_path)


def test_a_damaged_row_is_named_and_never_served(tmp_path):
    with Server(data_dir=tmp_path / "data") as server, ps.Client(server.url) as client:
        table, others = filled(client, "items", len(IDS)), np.delete(IDS, 7)
        client.save_checkpoint("sound")
        snapshot(table)
        path, version = damage(server, 7), table.stats()["version"]
        for refusable in (
            lambda: table.pull([6, 7]),
            lambda: table.pull([6, 7], offsets=[0, 2]),
            lambda: table.inspect([7]),
            lambda: table.push([6, 7], ones([6, 7])),
            lambda: table.assign([7], ones([7])),
            lambda: table.scan(limit=len(IDS)),
            lambda: table.changes(limit=len(IDS)),
            lambda: table.update(storage={"type": "memory"}),
            lambda: table.copy("copy"),
            lambda: client.save_checkpoint("unsound"),
        ):
            table.prefetch([7])
            with refused_as("damaged_rows", path, "id 7"):
                refusable()
        out = tmp_path / "items.safetensors"
        export = run("export", out, "--table", "items", "--url", server.url)
        assert (export.returncode, str(path) in export.stderr, out.exists()) == (1, True, False)
        assert [each["name"] for each in client.checkpoints()] == ["sound"]
        assert table.stats()["version"] == version
        server.restart()
        assert_array_equal(table.pull(others), rows_for(others))
        assert table.delete([7]) == 1  # one remedy
        table.update(shards=3)
        make_cold(table)
        assert damage(server, 8)
        client.load_checkpoint("sound")  # and another
        assert_array_equal(table.pull(IDS), rows_for(IDS))


def test_a_logged_write_passes_over_a_damaged_row(tmp_path):
    with Server(data_dir=tmp_path) as server, ps.Client(server.url, worker=0) as client:
        barrier = client.barrier("round", workers=1)
        table = filled(client, "items", len(IDS), mode="sync", barrier="round")
        snapshot(table)
        table.push([6, 7], ones([6, 7]))
        make_cold(table)
        path = damage(server, 7)
        barrier.wait()
        for _ in ("as poured", "as replayed", "from a snapshot"):
            assert_array_equal(table.pull([6]), rows_for([6], 1))
            with refused_as("damaged_rows", path, "id 7"):
                table.pull([7])
            server.restart()
            snapshot(table)


def test_a_rewrite_uses_the_copy_in_memory_of_a_damaged_row(tmp_path):
    with Server(data_dir=tmp_path) as server, ps.Client(server.url) as client:
        table = filled(client, "items", len(IDS))
        table.update(storage={"memory": "1MiB"})
        table.pull([7])
        assert damage(server, 7)
        table.copy("copy")
        table.update(storage=TINY)
        make_cold(table)
        assert_array_equal(table.pull(IDS), rows_for(IDS))


@pytest.mark.parametrize("fault", ["cut", "missing"])
def test_a_start_names_a_file_that_is_cut_or_missing_and_harms_no_other(tmp_path, fault):
    with Server(data_dir=tmp_path) as server, ps.Client(server.url) as client:
        table = filled(client, "items", len(IDS))
        snapshot(table)
        table.push(IDS, ones(IDS))
        server.kill()
        content = (path := files(server)[0]).read_bytes()
        path.write_bytes(content[:1000]) if fault == "cut" else path.unlink()
        failed = run(*server.arguments())
        assert failed.returncode
        assert str(path) in failed.stderr
        assert "Traceback" not in failed.stderr
        path.write_bytes(content)
        server.start()
        assert_array_equal(table.pull(IDS), rows_for(IDS, 1))


def test_a_file_that_is_cut_under_a_running_server_spoils_only_its_lost_rows(tmp_path):
    with Server(data_dir=tmp_path) as server, ps.Client(server.url) as client:
        table = filled(client, "items", len(IDS), shards=1)
        table.delete(IDS[::2])
        snapshot(table)
        (path,) = files(server)
        path.write_bytes(b"")
        with refused_as("damaged_rows", path):
            table.pull([7])
        for new in np.arange(10_000, 20_000).reshape(10, -1):  # They go between the lost ones.
            table.assign(new, rows_for(new))
        with refused_as("damaged_rows", path):
            table.pull([7])
        snapshot(table)
        server.restart()
        with refused_as("damaged_rows", path):
            table.pull([7])
        assert_array_equal(table.pull(new := np.arange(10_000, 20_000)), rows_for(new))


def test_a_file_that_is_removed_under_a_running_server_is_put_back(tmp_path):
    with Server(data_dir=tmp_path) as server, ps.Client(server.url) as client:
        table = filled(client, "items", len(IDS))
        files(server)[0].unlink()
        snapshot(table)
        table.push(IDS, ones(IDS))
        snapshot(table)
        server.restart()
        assert_array_equal(table.pull(IDS), rows_for(IDS, 1))


def test_a_cluster_refuses_to_rewrite_a_table_with_a_damaged_row(tmp_path):
    with Cluster(2, tmp_path) as cluster, ps.Client(cluster.urls[0]) as client:
        table = filled(client, "items", len(IDS))
        for server in cluster.servers:
            id_, path = next((n, path) for n in range(50) if (path := damage(server, n)))
            for refusable in (lambda: table.update(shards=3), lambda: table.copy("copy")):
                with refused_as("damaged_rows", path):
                    refusable()
            assert table.delete([id_]) == 1
        assert table.copy("copy", shards=3).stats()["rows"] == len(IDS) - 2


def test_a_standby_with_a_damaged_row_copies_its_primary_again(tmp_path):
    with Pairs(tmp_path) as pairs, ps.Client(pairs.urls) as client:
        table, (primary, standby) = filled(client, "items", len(IDS)), pairs.roles()
        until(lambda: damage(standby, 7))
        table.push([7], ones([7]))
        assert pairs.are_equal()
        primary.kill()
        assert_array_equal(table.pull([7, 8]), [*rows_for([7], 1), *rows_for([8])])


def test_a_load_that_fails_late_brings_back_the_rows_on_disk(tmp_path):
    """The old tables were freed first, so the server recovers while its upkeep goes on."""
    server = Server(data_dir=tmp_path / "data")
    server.prepare = slow_recovery_of_any_size
    with server, ps.Client(server.url) as client:
        table = filled(client, "items", 30_000, shards=1)
        client.save_checkpoint("saved")
        snapshot(table)
        with server.full_disk(100_000), refused_as("disk_full"):
            client.load_checkpoint("saved")
        assert_array_equal(table.pull(every := np.arange(30_000)), rows_for(every))


def slow_recovery_of_any_size():
    def prepare_load(table, state, real=SparseTable.prepare_load):
        real(table, state)
        time.sleep(0.3)

    SparseTable.prepare_load = prepare_load
    loading._SMALL_ENOUGH_TO_KEEP, persistence._TIDY_SECONDS = 0, 0.01


def test_a_purge_leaves_the_row_in_no_file(tmp_path):
    def holders(id_):
        wanted = [rows_for([id_], plus).tobytes()[:32] for plus in (0, 0.25)]
        paths = (path for path in (tmp_path / "data").rglob("*") if path.is_file())
        return [path.name for path in paths if any(row in path.read_bytes() for row in wanted)]

    server = Server(data_dir=tmp_path / "data", checkpoint_dir=tmp_path / "saved")
    with server, ps.Client(server.url) as client:
        table = filled(client, "items", len(IDS))
        snapshot(table)
        table.push(IDS, ones(IDS) / 4)
        for id_, before in enumerate(
            [
                lambda: None,
                lambda: table.delete([8]),
                lambda: table.update(shards=3),
                lambda: table.copy("copy").drop(),
                server.restart,
                lambda: table.update(storage={"type": "memory"}),
                lambda: table.update(storage=TINY),
            ],
            start=7,
        ):
            make_cold(table)
            assert holders(id_)
            before()
            table.delete([id_], purge=True)
            assert holders(id_) == []
        server.restart()
        assert_array_equal(table.pull(IDS[14:]), rows_for(IDS[14:], 0.25))
