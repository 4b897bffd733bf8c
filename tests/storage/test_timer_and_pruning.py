"""Checkpoints that are saved and deleted by the server itself, and watching it do so."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from pydantic import ValidationError

import paramserver as ps
from paramserver.app.settings import Settings
from paramserver.app.storage.checkpoints import CheckpointStore

from ..helpers import SUM, ZEROS, Cluster, Server, held_back, until

pytestmark = pytest.mark.filterwarnings("ignore::paramserver.EpochWarning")

COUNTER = {"dim": 1, "optimizer": SUM, "initializer": ZEROS}


def names(client):
    return [entry["name"] for entry in client.checkpoints()]


def metric(client, name):
    lines = httpx.get(f"{client.url}/metrics").text.splitlines()
    return next(float(line.split()[1]) for line in lines if line.startswith(f"paramserver_{name} "))


def test_an_endless_chain_of_deltas_is_cut_and_pruned(tmp_path):
    with ps.local(checkpoint_dir=tmp_path, keep_checkpoints=2) as client:
        table, base, whole, counts = client.sparse_table("rows", **COUNTER), None, [], []
        for n in range(10):
            table.push([n], [[1]])
            if client.save_checkpoint(f"c{n}", base=base)["base"] is None:
                whole.append(n)
            base = f"c{n}"
            counts.append(len(names(client)))
        assert (whole, max(counts)) == ([0, 3, 6, 9], 4)
        client.load_checkpoint("c8")
        assert table.stats()["rows"] == 9
        with pytest.raises(ps.NotFound):
            client.save_checkpoint("late", base="c0")


def test_pruning_spares_pins_their_bases_and_other_teams(tmp_path):
    flags = {"data_dir": tmp_path, "keep_checkpoints": 1}
    with Server(**flags) as server, ps.Client(server.url) as client:
        for name in ("ads", "feed"):
            client.sparse_table(name, **COUNTER)
        client.save_checkpoint("ads0", tables=["ads"])
        client.save_checkpoint("feed0", tables=["feed"])
        client.save_checkpoint("feed1", tables=["feed"], base="feed0", pin=True)
        client.save_checkpoint("all0")
        assert client.pin_checkpoint("all0")["pinned"]
        server.restart()
        for n in (2, 3):
            client.save_checkpoint(f"feed{n}", tables=["feed"])
            client.save_checkpoint(f"all{n}")
        assert names(client) == ["ads0", "feed0", "feed1", "all0", "feed3", "all3"]
        client.verify_checkpoint("all0")
        client.pin_checkpoint("feed1", pin=False)
        client.save_checkpoint("ads1", tables=["ads"])
        assert names(client) == ["all0", "feed3", "all3", "ads1"]
        with pytest.raises(ps.NotFound):
            client.pin_checkpoint("ads0")


def test_the_checkpoints_that_may_hold_a_table(tmp_path):
    with ps.local(checkpoint_dir=tmp_path) as client:
        for name in ("a", "b"):
            client.sparse_table(name, **COUNTER).push([1], [[1]])
        for name, tables in [
            ("with", ["a"]),
            ("without", ["b"]),
            ("damaged", ["b"]),
            ("cut", None),
        ]:
            client.save_checkpoint(name, tables=tables)
    (tmp_path / "damaged" / "manifest.json").write_text("{")
    (tmp_path / "cut" / "manifest.json").unlink()
    (tmp_path / "notes").mkdir()
    (tmp_path / "notes" / "read.me").touch()
    assert sorted(CheckpointStore(str(tmp_path)).holding("a")) == ["cut", "damaged", "with"]


def test_the_timer_keeps_its_pattern_across_a_kill(tmp_path):
    flags = {"data_dir": tmp_path, "checkpoint_every": "0.1s", "full_every": 3}
    with Server(**flags) as server, ps.Client(server.url) as client:
        table = client.sparse_table("rows", **COUNTER)
        table.push([1], [[1]])
        until(lambda: len(names(client)) >= 2)
        server.restart()
        table.push([1], [[1]])
        count = len(names(client))
        until(lambda: len(names(client)) >= count + 5)
        saved = client.checkpoints()
        assert all(entry["name"].startswith("auto-") for entry in saved)
        bases = [saved[n - 1]["name"] if n % 3 else None for n in range(len(saved))]
        assert [entry["base"] for entry in saved] == bases
        table.push([1], [[1]])
        client.load_checkpoint(saved[-1]["name"])
        assert table.pull(1) == [2]
        assert server.stop() == 0


def test_after_a_restart_the_timer_is_due_by_the_last_save(tmp_path):
    with Server(data_dir=tmp_path) as server, ps.Client(server.url) as client:
        client.sparse_table("rows", **COUNTER)
        client.save_checkpoint("auto-old")
        server.kill()
        folder = CheckpointStore(str(tmp_path / "checkpoints")).find("auto-old")
        aged = folder.manifest.model_copy(update={"created": "2001-01-01T00:00:00+00:00"})
        folder.folder.publish("manifest.json", aged.to_bytes())
        server.flags["checkpoint_every"] = "1h"
        server.start()
        until(lambda: len(names(client)) == 2)
        server.restart()
        client.save_checkpoint("later")  # It would queue behind a save that began at the start.
        assert [entry["base"] for entry in client.checkpoints()] == [None, "auto-old", None]


def test_a_failing_timer_shows_on_every_server_and_recovers(tmp_path):
    saved = tmp_path / "saved"
    flags = {"checkpoint_dir": saved, "checkpoint_every": "0.1s", "keep_checkpoints": 2}
    with Cluster(2, **flags) as cluster, ps.Client(cluster.urls[1]) as client:
        lead = ps.Client(cluster.urls[0])
        assert (names(client), client.checkpointing()["timer"]["failures"]) == ([], 0)
        client.sparse_table("rows", **COUNTER).push(range(9), [[1]] * 9)
        until(lambda: names(client))
        with cluster[1].full_disk():
            until(lambda: metric(lead, "checkpoint_timer_failing") == 1)
            assert metric(lead, "checkpoint_timer_failures_total") >= 1
            assert "make room" in client.checkpointing()["timer"]["error"]
            with cluster[0].frozen():
                shutil.rmtree(saved)  # The next save has lost its base too.
        until(lambda: metric(lead, "checkpoint_timer_failing") == 0)
        assert client.checkpoints()[0]["servers"] == 2
        lead.close()


def test_a_load_and_a_verify_show_how_far_they_are(tmp_path):
    with ps.local(checkpoint_dir=tmp_path) as client, ThreadPoolExecutor() as pool:
        for name, size in [("a", 10), ("b", 1000)]:
            client.dense_table(name, size=size, optimizer=SUM)
        total = client.save_checkpoint("first")["bytes"]
        last = max((tmp_path / "first").glob("*.safetensors"))
        before_it = total - last.stat().st_size

        def running():
            return [
                (each["action"], each["stage"], each["bytes_done"], each["bytes_total"])
                for each in client.checkpointing()["running"]
            ]

        for call, *doing in [
            (client.verify_checkpoint, "verify", "verifying"),
            (client.load_checkpoint, "load", "reading"),
        ]:
            with held_back(last):
                job = pool.submit(call, "first")
                until(lambda doing=doing: running() == [(*doing, before_it, total)], 10)
            job.result()
            assert running() == []


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        ({"checkpoint_every": "1h"}, "needs a --checkpoint-dir"),
        ({"checkpoint_every": "hourly", "checkpoint_dir": "x"}, "such as 30s"),
        ({"checkpoint_every": "0s", "checkpoint_dir": "x"}, "greater than"),
        ({"full_every": 3, "checkpoint_dir": "x"}, "needs --checkpoint-every"),
    ],
)
def test_a_timer_that_cannot_work_is_refused_at_the_start(flags, complaint):
    with pytest.raises(ValidationError, match=complaint):
        Settings(**flags)
