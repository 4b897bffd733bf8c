"""Checkpoints that are saved by some number of servers and loaded by another."""

import shutil

import httpx
import pytest

import paramserver as ps

from .. import scenario
from ..helpers import SUM, Cluster, contents, forked_local, run

pytestmark = pytest.mark.filterwarnings("ignore::paramserver.EpochWarning")


def state(client):
    return contents(client, ignoring=["version", "evicted"])


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """Three servers' checkpoints, and the state at each and one step after the last."""
    folder, states = tmp_path_factory.mktemp("checkpoints"), {}
    with forked_local(servers=3, worker=0, checkpoint_dir=folder) as client:
        scenario.create(client, bounded=False)
        undivided = client.dense_table("undivided", size=4, optimizer={"type": "paddle_adagrad"})
        tiny = client.dense_table("tiny", size=2, optimizer={"type": "adam"})
        for name, base, steps in [("full", None, range(3)), ("delta", "full", range(3, 6))]:
            scenario.train(client, steps)
            undivided.push([1, 2, 3, 4])
            tiny.push([1, 2])
            summary = client.save_checkpoint(name, base=base, meta=name)
            states[name] = state(client)
        assert (summary["servers"], summary["base"]) == (3, "full")
        states["next"] = next_step(client)
        assert client.load_checkpoint("full") == "full"
        assert state(client) == states["full"]
    return folder, states


def next_step(client):
    scenario.train(client, [6, 7])
    client.table("undivided").push([4, 3, 2, 1])
    client.table("tiny").push([2, 1])
    return state(client)


@pytest.mark.parametrize("servers", [1, 5])
def test_three_servers_restore_on_one_and_on_five(saved, tmp_path, servers):
    folder, states = shutil.copytree(saved[0], tmp_path / "shared"), saved[1]
    flags = {"checkpoint_dir": folder, "data_dir": tmp_path / "data", "restore": "delta"}
    with forked_local(servers=servers, worker=0, **flags) as client:
        assert state(client) == states["delta"]
        assert next_step(client) == states["next"]
        client.save_checkpoint("across", base="delta")
        scenario.train(client, [8])
        client.save_checkpoint("onward", base="across")
        latest = state(client)
    with forked_local(servers=2, checkpoint_dir=folder, restore="onward") as client:
        assert state(client) == latest


def test_a_damaged_share_is_named_and_no_server_loads(saved, tmp_path):
    folder = shutil.copytree(saved[0], tmp_path / "shared")
    (folder / "delta" / "server-2" / "000000.safetensors").write_bytes(b"x")
    with forked_local(
        servers=2, checkpoint_dir=folder, restore="full", keep_checkpoints=1
    ) as client:
        for call in (client.verify_checkpoint, client.load_checkpoint):
            with pytest.raises(ps.InvalidInput, match=r"delta/server-2/000000\.safetensors"):
                call("delta")
        assert state(client) == saved[1]["full"]
        client.save_checkpoint("kept")
    assert [path.name for path in folder.iterdir()] == ["kept"]
    done = run("cluster", "--port=0", "--checkpoint-dir", folder, "--restore=delta")
    assert done.returncode == 1
    assert "no checkpoint 'delta'" in done.stderr


def test_a_server_that_lost_its_disk_does_not_restore_alone(saved, tmp_path):
    with (
        Cluster(2, tmp_path, checkpoint_dir=saved[0], restore="full") as cluster,
        ps.Client(cluster.urls[0]) as client,
    ):
        table = client.table("plain")
        table.push(range(100, 200), [[1]] * 100)
        kept = table.stats()["servers"][1]
        cluster[0].kill()
        shutil.rmtree(tmp_path / "rank0")
        cluster[0].start()
        listed = httpx.get(f"{client.url}/v1/tables", trust_env=False).json()["tables"]
        shares = {table["config"]["name"]: table["stats"]["servers"] for table in listed}
        assert shares["plain"] == [{"url": cluster.urls[0], "missing": True}, kept]
        client.load_checkpoint("full")
        assert state(client) == saved[1]["full"]


def test_servers_must_share_their_checkpoint_directory(tmp_path):
    cluster = Cluster(2)
    for rank in range(2):
        cluster[rank].flags["checkpoint_dir"] = tmp_path / str(rank)
    with cluster, ps.Client(cluster.urls[1]) as client:
        client.sparse_table("rows", dim=1, optimizer=SUM)
        with pytest.raises(ps.Conflict, match="shared"):
            client.save_checkpoint("first")
        assert client.checkpoints() == []
