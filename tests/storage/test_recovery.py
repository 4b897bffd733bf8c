"""The data directory: what comes back after SIGKILL, and what happens when it is damaged."""

import asyncio
import json
import os
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import httpx
import numpy as np
import psutil
import pytest

import paramserver as ps
from paramserver.app.engine import Call, Service
from paramserver.app.engine.catalog import Create
from paramserver.app.engine.save_requests import LoadOptions, Save
from paramserver.app.settings import Settings
from paramserver.app.storage import FORMAT, Damaged
from paramserver.app.storage.checkpoints import CheckpointStore
from paramserver.app.storage.cuts import Cut
from paramserver.app.storage.data_dir import DataDir
from paramserver.app.storage.folder import Folder
from paramserver.app.storage.log import Log
from paramserver.app.tables.refusals import Refusal
from paramserver.protocol.retry_keys import RetryKey

from .. import scenario
from ..faults import crash
from ..helpers import SUM, ZEROS, Server, contents, refused, run, until

COUNTER = {"dim": 1, "optimizer": SUM, "initializer": ZEROS}


@pytest.mark.parametrize("snapshot_after", ["1GiB", "100KB"], ids=["log", "snapshots"])
def test_a_job_killed_mid_round_ends_with_the_same_bits(tmp_path, snapshot_after):
    with ps.local(worker=0) as undisturbed:
        scenario.create(undisturbed)
        scenario.train(undisturbed, range(10))
        expected = contents(undisturbed)
        assert undisturbed.table("plain").flush() is False

    with (
        Server(data_dir=tmp_path, snapshot_after=snapshot_after) as server,
        ps.Client(server.url, worker=0) as client,
    ):
        assert str(tmp_path) in server.announcement
        scenario.create(client)
        scenario.train(client, range(5))
        plain = client.table("plain")
        cursor = plain.changes().cursor
        scenario.begin_step(client, 5)
        changes = plain.changes(cursor)
        if snapshot_after == "100KB":
            # Writes that change nothing, until the held pushes are in a snapshot.
            older = set(tmp_path.glob("generation-*"))
            until(lambda: client.tensor_table("variables") and not any(map(os.path.exists, older)))
        server.restart()
        again = plain.changes(cursor)
        assert (set(again.ids), set(again.deleted)) == (set(changes.ids), set(changes.deleted))
        client.table("round").wait()
        scenario.train(client, range(6, 10))
        assert contents(client) == expected
        assert plain.flush() is True


@pytest.mark.timeout(400)
def test_random_kills_lose_nothing_and_repeat_nothing(tmp_path):
    report = crash.run(tmp_path, kills=7, seed=0)
    assert report["acknowledged pushes"] > 100


def test_keys_waiters_and_time_ride_through_restarts(tmp_path):
    with (
        Server(data_dir=tmp_path, fsync="always") as server,
        ps.Client(server.url, worker=0) as client,
        ps.Client(server.url, worker=1) as other,
        ThreadPoolExecutor() as pool,
    ):
        table = client.sparse_table("rows", **COUNTER)
        expiring = client.sparse_table("expiring", eviction={"ttl_seconds": 0.2}, **COUNTER)
        expiring.push([1], [[1]])
        until(lambda: expiring.stats()["rows"] == 0)
        table.push([1, 2], [[1], [1]])

        def delete():
            path, key = f"{server.url}/v1/tables/rows/delete", {"idempotency-key": "me:7"}
            return httpx.post(path, json={"ids": [2]}, headers=key).json()

        first = delete()
        table.push([2], [[5]])
        barrier, late = client.barrier("round", workers=2), other.barrier("round", workers=2)
        waiting = pool.submit(barrier.wait)
        until(lambda: barrier.stats()["awaited"] == [1])

        second = run(*Server(data_dir=tmp_path).arguments())
        assert (second.returncode, "another server is using" in second.stderr) == (1, True)
        assert server.stop() == 0
        server.start()
        assert delete() == first | {"replayed": True}
        assert table.pull([1, 2]).tolist() == [[1], [5]]
        assert expiring.stats()["rows"] == 0
        assert late.wait() == waiting.result(timeout=60) == (0, [0, 1])


@pytest.mark.skipif(not hasattr(psutil.Process, "rlimit"), reason="needs prlimit")
def test_a_full_disk_refuses_writes_until_there_is_room(tmp_path):
    with Server(data_dir=tmp_path) as server, ps.Client(server.url) as client:
        table, ids, ones = client.sparse_table("rows", **COUNTER), range(9000), np.ones((9000, 1))
        table.push(ids, ones)
        process = psutil.Process(server.process.pid)
        # No file may grow past this, so a write gets halfway and fails, as on a full disk.
        process.rlimit(psutil.RLIMIT_FSIZE, (120_000, psutil.RLIM_INFINITY))
        with pytest.raises(ps.OutOfSpace) as raised:
            table.push(ids, ones)
        assert (raised.value.status, raised.value.code) == (507, "disk_full")
        process.rlimit(psutil.RLIMIT_FSIZE, (1000, psutil.RLIM_INFINITY))
        refused(httpx.post(f"{server.url}/v1/checkpoints", json={"name": "a"}), 507, "disk_full")
        assert (table.pull(ids) == 1).all()
        process.rlimit(psutil.RLIMIT_FSIZE, (psutil.RLIM_INFINITY, psutil.RLIM_INFINITY))
        table.push([0], [[1]])
        client.save_checkpoint("a")
        server.restart()
        assert table.pull([0, 1]).tolist() == [[2], [1]]


def test_readyz_is_503_and_sigterm_works_during_recovery(tmp_path):
    with Server(data_dir=tmp_path) as server, ps.Client(server.url) as client:
        table = client.dense_table(
            "large", size=2_000_000, optimizer=SUM, initializer={"type": "normal"}
        )
        for _ in range(30):
            table.clear()
        server.kill()
        server.launch()
        with ps.Client(server.url, connect_timeout=60) as early:
            early.info()
        assert httpx.get(f"{server.url}/healthz").status_code == 200
        refused(httpx.get(f"{server.url}/readyz"), 503, "not_ready")
        refused(httpx.get(f"{server.url}/v1/tables"), 503, "not_ready")
        server.process.terminate()
        assert server.process.wait(30) == 0


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    """A data directory with a snapshot, and after it three pushes in the log."""
    folder = tmp_path_factory.mktemp("written")
    with Server(data_dir=folder) as server, ps.Client(server.url) as client:
        client.sparse_table("rows", **COUNTER).push([1], [[100]])
        client.save_checkpoint("a")
        client.load_checkpoint("a")
        for _ in range(3):
            client.table("rows").push([1], [[1]])
    return folder


@pytest.fixture
def copy(written, tmp_path):
    return shutil.copytree(written, tmp_path / "data")


def flip(path, position):
    content = bytearray(path.read_bytes())
    content[position] ^= 1
    path.write_bytes(content)


def cut(path, count):
    path.write_bytes(path.read_bytes()[:-count])


def test_a_torn_last_record_is_dropped(copy):
    cut(next(copy.glob("generation-*/writes.log")), 3)
    with Server(data_dir=copy) as server, ps.Client(server.url) as client:
        client.table("rows").push([1], [[10]])
        server.restart()
        assert client.table("rows").pull(1) == [112]


def newer(path):
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format": FORMAT + 1}))


@pytest.mark.parametrize(
    ("pattern", "damage", "mention"),
    [
        ("generation-*/writes.log", lambda path: flip(path, 100), "damaged at byte 0"),
        ("generation-*/writes.log", lambda path: path.write_bytes(b""), "cut short"),
        ("generation-*/writes.log", lambda path: path.unlink(), "missing"),
        ("generation-*/000000.safetensors", lambda path: cut(path, 1), "should have"),
        ("generation-*/manifest.json", lambda path: path.unlink(), "missing"),
        ("current.json", lambda path: path.unlink(), "missing"),
        ("current.json", newer, "upgrade"),
    ],
)
def test_other_damage_stops_the_start_and_changes_nothing(copy, pattern, damage, mention):
    def files():
        return {path: path.read_bytes() for path in copy.rglob("*.*") if path.is_file()}

    damaged = next(copy.glob(pattern))
    damage(damaged)
    before = files()
    result = run(*Server(data_dir=copy).arguments())
    assert (result.returncode, "Traceback" in result.stderr) == (1, False)
    assert damaged.name in result.stderr
    assert mention in result.stderr
    assert files() == before


def test_the_log_tells_a_torn_tail_from_damage_at_every_byte(tmp_path):
    path = tmp_path / "log"
    path.touch()
    log, ends = Log(path, salt=1), []
    for number in range(3):
        log.append({"number": number, "values": np.ones(3, np.float32)})
        ends.append(log.size)
    log.close()
    whole = path.read_bytes()

    def numbers(content):
        path.write_bytes(content)
        log = Log(path, salt=1)
        try:
            return [record["number"] for record in log.read()]
        finally:
            log.close()

    assert numbers(whole + bytes(5000)) == [0, 1, 2]
    for position in range(len(whole)):
        assert len(numbers(whole[:position])) == sum(end <= position for end in ends)
        flipped = whole[:position] + bytes([whole[position] ^ 4]) + whole[position + 1 :]
        if position >= ends[1]:
            assert numbers(flipped) == [0, 1]
        else:
            with pytest.raises(Damaged):
                numbers(flipped)
    with pytest.raises(Damaged, match="lost or gained"):
        numbers(whole[: ends[0]] + whole[ends[1] :])


@pytest.mark.skipif(not hasattr(psutil.Process, "rlimit"), reason="needs prlimit")
@pytest.mark.parametrize("size", [10_000, 40_000_000], ids=["kept aside", "freed first"])
def test_a_load_that_the_disk_has_no_room_for_leaves_the_old_tables(tmp_path, size):
    with Server(data_dir=tmp_path) as server, ps.Client(server.url) as client:
        shapes = [{"name": "bias", "shape": [1]}, {"name": "rest", "shape": [size]}]
        table = client.dense_table("tower", shapes=shapes, optimizer=SUM)
        client.save_checkpoint("a")
        table.push([1], name="bias")
        process = psutil.Process(server.process.pid)
        process.rlimit(psutil.RLIMIT_FSIZE, (20_000, psutil.RLIM_INFINITY))
        with pytest.raises(ps.OutOfSpace):
            client.load_checkpoint("a")
        table.push([1], name="bias")
        server.restart()
        assert table.pull("bias") == [2]


def test_sweeping_spares_a_snapshot_that_is_being_written(tmp_path):
    def generations():
        return sorted(int(path.name[-8:]) for path in tmp_path.glob("generation-*"))

    directory = DataDir(tmp_path, Settings().share)
    directory.open()[1].close()
    with closing(directory.stage(Cut({}, None, True))) as log:
        directory.advance(log)
    (tmp_path / "generation-00000002").mkdir()
    directory.sweep()
    assert generations() == [1, 2]
    directory.discard_unfinished()
    assert generations() == [1]


def test_a_log_that_was_cut_after_a_clean_stop_is_refused(tmp_path):
    with Server(data_dir=tmp_path) as server, ps.Client(server.url) as client:
        table = client.sparse_table("rows", **COUNTER)
        size = server.log_size()
        table.push([1], [[1]])
        server.stop()
        os.truncate(next(tmp_path.glob("generation-*/writes.log")), size)
        assert "setting log_bytes to 0" in run(*server.arguments()).stderr
        pointer = json.loads((tmp_path / "current.json").read_text())
        (tmp_path / "current.json").write_text(json.dumps(pointer | {"log_bytes": 0}))
        server.start()
        assert table.pull(1) == [0]


@pytest.mark.parametrize("where", ["log", "snapshot"])
def test_retry_keys_keep_their_age_across_a_restart(tmp_path, monkeypatch, where):
    async def write(number):
        service = Service(Settings(data_dir=tmp_path, max_clients=2))
        running = asyncio.create_task(service.run())
        await service.started.wait()
        create = Create.parse({"config": {"name": "rows", "kind": "sparse", **COUNTER}})
        try:
            await service.engine.execute([Call("rows", create)], RetryKey(f"client{number}", 1))
            if where == "snapshot":
                await service.checkpoint_manager.save(Save(name=f"c{number}"), None)
                await service.checkpoint_manager.load(f"c{number}", LoadOptions(), None)
        finally:
            await service.stop(running)

    now = time.time()
    for number, age in enumerate([400, 200, 0]):
        monkeypatch.setattr(time, "time", lambda age=age: now - age)
        asyncio.run(write(number))
    with pytest.raises(Refusal, match="--max-clients"):
        asyncio.run(write(3))


def test_checkpoints_in_the_data_directory_leave_its_snapshot_alone(tmp_path):
    flags = {"data_dir": tmp_path, "checkpoint_dir": tmp_path, "keep_checkpoints": 1}
    with Server(**flags) as server, ps.Client(server.url) as client:
        table = client.sparse_table("rows", **COUNTER)
        assert client.checkpoints() == []
        for name in ("monday", "tuesday"):
            table.push([1], [[1]])
            client.save_checkpoint(name)
        for name in ("generation-00000000", "generation-00000001", "lock"):
            with pytest.raises(ps.InvalidInput, match="data directory"):
                client.save_checkpoint(name)
            for call in (client.delete_checkpoint, client.load_checkpoint):
                with pytest.raises(ps.NotFound):
                    call(name)
        server.restart()
        assert [each["name"] for each in client.checkpoints()] == ["tuesday"]
        assert table.pull(1) == [2]


def test_a_checkpoint_location_is_tried_at_start(tmp_path):
    (tmp_path / "file").touch()
    server = Server(data_dir=tmp_path / "data", checkpoint_dir=tmp_path / "file" / "folder")
    done = run(*server.arguments())
    assert (done.returncode, "--checkpoint-dir cannot be written" in done.stderr) == (1, True)
    with ps.local(data_dir=tmp_path / "data") as client:
        client.sparse_table("rows", **COUNTER)
    with server, ps.Client(server.url) as client:  # One that has tables must come back even so.
        assert client.table("rows").pull(1) == [0]


def test_a_delta_save_reads_as_few_manifests_however_long_its_chain(tmp_path, monkeypatch):
    reads, read = [], Folder.read
    monkeypatch.setattr(Folder, "read", lambda *where: reads.append(where) or read(*where))
    store, counts = CheckpointStore(str(tmp_path), keep=1), []
    for number in range(30):
        reads.clear()
        place = store.begin(f"c{number}", f"c{number - 1}" if number else None, Settings().share)
        Cut({}, None, False).write(place.folder, base=place.base)
        store.prune()
        counts.append(len(reads))
    assert counts[29] == counts[2] < 5
    shutil.rmtree(tmp_path / "c3")
    with pytest.raises(Damaged, match="c3"):
        store.begin("broken", "c29", Settings().share)
