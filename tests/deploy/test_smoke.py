"""A little of each dependency. `.ci/smoke` runs this with the oldest, and with the newest."""

import json
from pathlib import Path

import httpx
import numpy as np
import pytest

import paramserver as ps

from ..helpers import ROOT, SGD, ZEROS, Cluster, Server, needs_module, refused, run

COMMANDS = "serve cluster demo tables inspect checkpoint export import import-paddle"


@pytest.mark.parametrize("command", ["", *COMMANDS.split()])
def test_each_command_has_its_help_and_names_a_wrong_flag(command):
    done = run(*command.split(), "--help")
    assert (done.returncode, done.stderr) == (0, "")
    assert "Usage" in done.stdout
    if command != "cluster":  # It passes them on.
        done = run(*command.split(), "--wrong")
        assert (done.returncode, "No such option" in done.stderr) == (2, True)


def test_a_missing_argument_is_named():
    done = run("inspect")
    assert (done.returncode, "Missing argument" in done.stderr) == (2, True)


def test_a_cluster_trains_saves_and_restarts(tmp_path):
    ids = np.arange(50_000)
    with (
        Cluster(2, tmp_path, checkpoint_dir=f"file://{tmp_path}/saved", token="secret") as cluster,
        ps.Client(cluster.urls[1], token="secret", direct=False) as client,
    ):
        table = client.sparse_table("rows", dim=8, optimizer=SGD, initializer=ZEROS)
        table.push(ids, np.ones((len(ids), 8)))
        client.save_checkpoint("one")
        table.push([7, 7], np.ones((2, 8)))
        cluster[0].restart()
        assert table.pull(ids).sum() == -8 * (len(ids) + 2)
        client.load_checkpoint("one")
        assert client.table("rows").pull(ids).sum() == -8 * len(ids)


def test_the_routes_and_the_commands(tmp_path):
    def command(*words):
        done = run(*words, "--url", server.url)
        assert done.returncode == 0, done.stderr
        return done.stdout

    with Server() as server, httpx.Client(base_url=server.url, trust_env=False) as http:
        config = {
            "name": "rows",
            "kind": "sparse",
            "dim": 2,
            "optimizer": SGD,
            "initializer": ZEROS,
        }
        assert http.post("/v1/tables", json=config).status_code == 201
        http.post("/v1/tables/rows/push_sparse", json={"ids": [7], "grads": [[1, -2]]})
        refused(http.get("/v1/tables/none"), 404, "table_not_found")
        assert http.post("/v1/tables", json=config | {"dim": "wide"}).status_code == 422
        for path in ("/", "/docs", "/openapi.json", "/metrics", "/readyz", "/v1/info"):
            assert http.get(path).status_code == 200, path
        source = ROOT / "app" / "api"  # An installed package must have every file of the dashboard.
        for file in filter(Path.is_file, source.glob("dashboard/**/[!.]*")):
            assert http.get(file.relative_to(source).as_posix()).content == file.read_bytes()
        assert "rows" in command("tables")
        assert "rows" in command("inspect", "rows")
        assert json.loads(command("tables", "--json"))

        needs_module("pyarrow")
        for name, suffix in [("a", ".parquet"), ("b", ".safetensors")]:
            command("export", tmp_path / f"rows{suffix}", "--table=rows")
            command("import", tmp_path / f"rows{suffix}", "--table", name)
            pulled = http.post(f"/v1/tables/{name}/pull_sparse", json={"ids": [7]})
            assert pulled.json()["values"] == [[-1, 2]]
