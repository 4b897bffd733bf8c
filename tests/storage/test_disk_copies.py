"""Tables on disk in checkpoints, clusters, replicas and standbys, beside twins in memory."""

from functools import partial

import numpy as np
import pytest

import paramserver as ps

from .. import scenario
from ..helpers import Cluster, Server, contents, run
from ..replica.watching import assert_follows
from ..standby.pairs import Pairs, wipe
from . import row_files
from .row_files import TINY, filled, ones

pytestmark = pytest.mark.filterwarnings("ignore::paramserver.EpochWarning")

SMALLEST, MEMORY = {"type": "disk", "memory": 1024}, {"type": "memory"}
SPARSE = ("rows", "clicks", "plain", "geo")


def create(client, storage):
    """With enough other rows that those in training keep leaving memory."""
    scenario.create(client, bounded=False)
    for table in map(client.table, SPARSE):
        table.update(storage=storage)
        table.assign(np.arange(100, 600), np.full((500, table.dim), 0.5))


def state(client):
    """Without what differs between storages, or between numbers of servers."""
    found = contents(client, ignoring=("disk_bytes", "hit_rate", "version", "evicted"))
    for table in found.values():
        table["config"] = {name: own for name, own in table["config"].items() if name != "storage"}
    return found


def storages(client):
    return {client.table(name).config.get("storage", MEMORY)["type"] for name in SPARSE}


@pytest.fixture(scope="module")
def twin():
    """What a job in memory has after 3, 6 and 9 steps."""
    with ps.local(worker=0) as client:
        create(client, MEMORY)
        found = {}
        for steps in (3, 6, 9):
            scenario.train(client, range(steps - 3, steps))
            found[steps] = state(client)
        return found


def test_a_job_goes_on_through_checkpoints_on_other_servers_and_storages(tmp_path, twin):
    saved = tmp_path / "saved"
    with (
        Cluster(2, tmp_path / "two", checkpoint_dir=saved) as cluster,
        ps.Client(cluster.urls[0], worker=0) as client,
    ):
        create(client, SMALLEST)
        client.save_checkpoint("base")
        scenario.train(client, range(2))
        scenario.begin_step(client, 2)
        cluster[1].restart()
        client.table("round").wait()
        assert state(client) == twin[3]
        client.save_checkpoint("third", base="base")
        with ps.local(follow=cluster.urls[0]) as replica:
            scenario.train(client, range(3, 6))
            assert_follows(replica, client)

    with ps.local(checkpoint_dir=saved, worker=0) as client:
        for refused in (
            lambda: client.load_checkpoint("third"),
            lambda: filled(client, "items", 1),
        ):
            with pytest.raises(ps.Error, match="--data-dir") as raised:
                refused()
            assert raised.value.code == "no_data_dir"
        assert client.tables() == []
        create(client, MEMORY)
        with pytest.raises(ps.Error, match="--data-dir"):
            client.table("plain").update(storage=TINY)
        client.load_checkpoint("third")
        scenario.train(client, range(3, 6))
        assert (storages(client), state(client)) == ({"memory"}, twin[6])
        client.save_checkpoint("sixth")

    with (
        Server(data_dir=tmp_path / "one", checkpoint_dir=saved, restore="third") as server,
        ps.Client(server.url, worker=0) as client,
    ):
        assert (storages(client), state(client)) == ({"disk"}, twin[3])
        client.load_checkpoint("sixth")
        scenario.train(client, range(6, 9))
        server.restart()
        assert (storages(client), state(client)) == ({"disk"}, twin[9])


def test_weights_only_and_exports_give_the_same_bits(tmp_path):
    found = []
    with Server(data_dir=tmp_path / "data") as server, ps.Client(server.url) as client:
        for name, storage in {"near": MEMORY, "far": TINY}.items():
            table = filled(client, name, 2000, storage=storage, optimizer={"type": "adam"})
            table.push(ids := np.arange(0, 2000, 3), ones(ids))
            client.save_checkpoint(name)
            client.load_checkpoint(name, tables=[name], weights_only=True)
            table.push(ids[::2], -ones(ids[::2]))
            path = tmp_path / f"{name}.safetensors"
            assert run("export", path, "--table", name, "--url", server.url).returncode == 0
            assert run("import", path, "--table", name, "--url", server.url).returncode == 0
            found.append({k: v.tobytes() for k, v in table.inspect(np.arange(2000)).items()})
    assert found[0] == found[1]


def test_a_standby_catches_up_loads_and_takes_over(tmp_path, twin):
    pairs = Pairs(tmp_path)
    for server in pairs.servers:
        server.prepare = partial(row_files.probe, tmp_path)
    with pairs, ps.Client(pairs.urls, worker=0) as client:
        primary, standby = pairs.roles()
        create(client, SMALLEST)
        scenario.train(client, range(3))
        client.save_checkpoint("third")
        assert pairs.are_equal()
        standby.kill()
        wipe(standby)
        standby.launch()
        scenario.train(client, range(3, 6))
        assert pairs.are_equal()
        client.load_checkpoint("third")
        scenario.train(client, range(3, 6))
        assert pairs.are_equal()
        primary.kill()
        scenario.train(client, range(6, 9))
        assert state(client) == twin[9]
        standby.restart()
        assert state(client) == twin[9]
    assert row_files.calls_on_loop(tmp_path) == []
