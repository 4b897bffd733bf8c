"""Standbys from Compose's files, and from `paramserver cluster`."""

import json
import os
import subprocess
from contextlib import suppress

import httpx
import psutil

import paramserver as ps

from ..helpers import ROOT, SUM, ZEROS, needs_program, run, until
from .control_plane import Etcd
from .copies import Copies


def test_composes_servers_survive_the_loss_of_the_lead(tmp_path):
    files = [f"--file={ROOT}/deploy/{name}.yaml" for name in ("compose", "compose.standbys")]
    command = [needs_program("docker-compose"), *files, "config", "--format=json"]
    env = os.environ | {"PARAMSERVER_TOKEN": "secret"}
    services = json.loads(subprocess.check_output(command, env=env))["services"]
    names = "server0", "standby0", "server1", "standby1"
    mounts = [{v["target"]: v["source"] for v in services[name]["volumes"]} for name in names]
    assert [len({each[at] for each in mounts}) for at in ("/data", "/checkpoints")] == [4, 1]

    with Etcd(tmp_path) as etcd:
        etcd.start()
        described = []
        for name in names:
            assert services["etcd"]["networks"].keys() < services[name]["networks"].keys()
            own = services[name]["environment"]
            assert own["PARAMSERVER_COORDINATOR"] == "http://etcd:2379/paramserver"
            own["PARAMSERVER_COORDINATOR"] = f"{etcd.url}/paramserver"
            described.append((f"http://{name}:8000", own))
        with Copies(described, tmp_path) as copies:
            copies.lose_the_lead("secret")


def test_a_local_pair_outlives_each_copy_and_leaves_no_files(tmp_path, monkeypatch):
    def is_standby(url):
        with suppress(httpx.TransportError), httpx.Client(base_url=url, trust_env=False) as http:
            return (
                http.get("/readyz").is_success and http.get("/v1/info").json()["role"] == "standby"
            )

    def copy(number):
        for child in psutil.Process().children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                if f"--copy={number}" in child.cmdline():
                    return child

    monkeypatch.setenv("TMPDIR", str(tmp_path))
    with ps.local(standbys=True) as client:
        (urls,) = client.info()["copies"]
        table = client.sparse_table("rows", dim=1, optimizer=SUM, initializer=ZEROS)
        table.push([7], [[1]])
        copy(0).kill()
        table.push([7], [[2]])
        until(lambda: is_standby(urls[0]), 60)
        copy(1).kill()
        assert table.pull([7]).tolist() == [[3]]
        assert len(list(tmp_path.glob("paramserver-*/coordinator/rank-0"))) == 1
    assert list(tmp_path.glob("paramserver-*")) == []


def test_a_local_cluster_does_not_drop_standbys_that_may_have_the_newest_data(tmp_path):
    (tmp_path / "server-0-copy-1").mkdir()
    done = run("cluster", "--port=0", "--data-dir", tmp_path)
    assert (done.returncode, "Give --standbys" in done.stderr) == (1, True)
