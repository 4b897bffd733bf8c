"""What an earlier release stored must open, whole, in this one. Never rewrite a fixture.

A new format adds its own, in `fixtures/formatN` beside this file:
python -m tests.compatibility.test_stored_formats FOLDER

Those for the features that came with format 2 are opened in `test_format2.py`.
"""

import json
import shutil
import sys
from pathlib import Path

import httpx
import numpy as np
import pytest

import paramserver as ps
from paramserver.app.storage import FORMAT

from .. import scenario
from ..helpers import SUM, Server, contents, until

FIXTURES = Path(__file__).parent / "fixtures"
LAST_PUSH = {"json": {"ids": [99], "grads": [[1]]}, "headers": {"idempotency-key": "fixture:1"}}


def readable(client):
    return contents(client, form=np.ndarray.tolist)


def assert_holds(found, expected, path=""):
    """Later releases may add fields, and other CPUs may round differently."""
    if isinstance(expected, dict):
        for key, value in expected.items():
            assert_holds(found[key], value, f"{path}/{key}")
    elif isinstance(expected, list):
        for number, pair in enumerate(zip(found, expected, strict=True)):
            assert_holds(*pair, f"{path}/{number}")
    elif isinstance(expected, float):
        assert found == pytest.approx(expected, rel=1e-5, abs=1e-7), path
    else:
        assert found == expected, path


@pytest.mark.parametrize("version", range(1, FORMAT + 1))
def test_a_stored_data_directory_and_checkpoints_open(tmp_path, version):
    folder = shutil.copytree(FIXTURES / f"format{version}", tmp_path / "copy")
    expected = json.loads((folder / "expected.json").read_text())
    with ps.local(data_dir=folder / "data") as client:
        assert_holds(readable(client), expected["recovered"])
        assert httpx.post(f"{client.url}/v1/tables/plain/push_sparse", **LAST_PUSH).json()[
            "replayed"
        ]
        arrival = {"worker": 0, "round": expected["recovered"]["round"]["round"]}
        httpx.post(f"{client.url}/v1/tables/round/barrier", json=arrival).raise_for_status()
        assert_holds(readable(client), expected["poured"])
        for name in ("full", "delta"):
            assert client.load_checkpoint(name) == {"name": name}
            assert_holds(readable(client), expected[name])


@pytest.mark.parametrize("version", range(1, FORMAT + 1))
def test_a_stored_cluster_opens_and_its_checkpoints_reshard(tmp_path, version):
    folder = shutil.copytree(FIXTURES / f"format{version}", tmp_path / "copy")
    expected = json.loads((folder / "expected.json").read_text())
    with ps.local(servers=2, data_dir=folder / "cluster") as client:
        assert_holds(readable(client), expected["cluster"])
    with ps.local(checkpoint_dir=folder / "cluster" / "checkpoints", restore="delta") as client:
        assert_holds(readable(client), expected["resharded"])


def write_cluster(folder):
    with ps.local(servers=2, worker=0, data_dir=folder) as client:
        scenario.create(client, bounded=False)
        scenario.train(client, range(2))
        client.save_checkpoint("full")
        scenario.train(client, range(2, 4))
        client.save_checkpoint("delta", base="full")
        saved = contents(client, np.ndarray.tolist, ignoring=["version", "evicted"])
        scenario.begin_step(client, 4)
        expected = {"resharded": saved, "cluster": readable(client)}
    for lock in folder.glob("*/lock"):
        lock.unlink()
    return expected


def write_fixture(folder):
    """A snapshot with held pushes, a log with every kind of write, and two checkpoints."""
    data, expected = folder / "data", {}
    with (
        Server(data_dir=data, snapshot_after="100KB") as server,
        ps.Client(server.url, worker=0) as client,
    ):
        scenario.create(client)
        for name, base, steps in [("full", None, range(3)), ("delta", "full", range(3, 5))]:
            scenario.train(client, steps)
            client.save_checkpoint(name, base=base, meta={"name": name})
            expected[name] = readable(client)
        scenario.begin_step(client, 5)
        older = set(data.glob("generation-*"))
        until(lambda: client.tensor_table("variables") and not any(map(Path.exists, older)))
        del server.flags["snapshot_after"]
        server.restart()

        client.table("round").wait()
        scenario.begin_step(client, 6)
        client.table("step").advance()
        client.table("geo").clear()
        client.table("geo").assign([1], [[2]], if_unset=True)
        client.table("tower").assign(np.arange(8))
        brief = client.sparse_table(
            "brief", dim=1, optimizer=SUM, mode="sync", eviction={"ttl_seconds": 0.1}
        )
        brief.push([1], [[1]])
        brief.pour()
        until(lambda: brief.stats()["rows"] == 0)
        with client.barrier("other", workers=2, timeout=0.1, on_timeout="continue") as other:
            other.wait()
        with client.communicator("sync", barrier={"name": "run"}) as run:
            for name in ("left", "right"):  # These are logged as a group.
                run.sparse_table(name, dim=1, optimizer=SUM).push([1, 2], [[1], [2]])
            run.step()
        client.tensor_table("dropped").drop()
        httpx.post(f"{server.url}/v1/tables/plain/push_sparse", **LAST_PUSH).raise_for_status()
        expected["recovered"] = readable(client)
        server.kill()
        (data / "lock").unlink(missing_ok=True)
        shutil.copytree(data, folder / "scratch")
        server.flags["data_dir"] = folder / "scratch"
        server.start()
        client.table("round").wait()
        expected["poured"] = readable(client)
    shutil.rmtree(folder / "scratch")
    expected |= write_cluster(folder / "cluster")
    (folder / "expected.json").write_text(json.dumps(expected) + "\n")


if __name__ == "__main__":
    write_fixture(Path(sys.argv[1]))
