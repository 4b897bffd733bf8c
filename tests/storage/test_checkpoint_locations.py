"""Checkpoints on servers that need folders made, and trying a location."""

import ftplib
import subprocess
import sys
from contextlib import ExitStack, contextmanager

import numpy as np
import pytest

import paramserver as ps
from paramserver.app.storage.folder import Folder
from paramserver.transport.processes import free_port

from ..helpers import ROOT, SUM, ZEROS, Cluster, Server, needs_module, until
from .file_servers import PASSWORD, USER


@contextmanager
def serving(protocol, port, folder, *options):
    needs_module({"ftp": "pyftpdlib", "sftp": "asyncssh"}[protocol])
    command = [
        sys.executable,
        "-m",
        "tests.storage.file_servers",
        protocol,
        str(port),
        folder,
        *options,
    ]
    with subprocess.Popen(command, stdout=subprocess.PIPE, cwd=ROOT) as process:
        try:
            assert process.stdout.readline()
            yield
        finally:
            process.kill()


def url_of(protocol, port):
    return f"{protocol}://{USER}:{PASSWORD}@127.0.0.1:{port}/jobs/ctr"


@pytest.fixture(autouse=True)
def without_the_users_ssh_keys(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("SSH_AUTH_SOCK", raising=False)


@pytest.mark.parametrize("protocol", ["ftp", "sftp"])
def test_a_cluster_saves_loads_and_deletes(protocol, tmp_path):
    port, ids = free_port(), np.arange(20_000)
    rows = np.arange(len(ids) * 16, dtype=np.float32).reshape(-1, 16)
    with (
        serving(protocol, port, tmp_path),
        Cluster(2, checkpoint_dir=url_of(protocol, port)) as cluster,
        ps.Client(cluster.urls[0]) as client,
    ):
        # Each shard is a file, so several are written and read at once.
        table = client.sparse_table("rows", dim=16, optimizer=SUM, initializer=ZEROS, shards=8)
        table.push(ids, rows)
        client.save_checkpoint("full")
        table.push(ids[:100], rows[:100])
        client.save_checkpoint("delta", base="full")
        assert len(list(tmp_path.glob("jobs/ctr/full/server-1/*.safetensors"))) >= 8
        table.push(ids, rows)
        client.load_checkpoint("delta")
        rows[:100] *= 2
        assert np.array_equal(client.table("rows").pull(ids), rows)
        assert [each["name"] for each in client.checkpoints()] == ["full", "delta"]
        client.delete_checkpoint("delta")
        client.delete_checkpoint("full")
    assert not list(tmp_path.glob("jobs/ctr/[!.]*"))


@pytest.mark.parametrize("protocol", ["ftp", "sftp"])
def test_the_location_may_be_down_at_a_restart_and_between_saves(protocol, tmp_path):
    def saved(name):
        try:
            return client.save_checkpoint(name)
        except ps.Unavailable:
            return None

    port = free_port()
    server = Server(checkpoint_dir=url_of(protocol, port), data_dir=tmp_path / "data")
    with ExitStack() as stack:
        with serving(protocol, port, tmp_path):
            client = stack.enter_context(ps.Client(stack.enter_context(server).url))
            client.dense_table("w", size=2, optimizer=SUM)
        server.restart()
        for name in ("first", "second"):
            with serving(protocol, port, tmp_path):
                until(lambda name=name: saved(name))
            assert (tmp_path / "jobs" / "ctr" / name / "manifest.json").exists()


def test_a_probe_makes_the_folders_and_leaves_no_file(tmp_path):
    Folder.at(tmp_path / "local" / "ctr").probe()
    assert list((tmp_path / "local" / "ctr").iterdir()) == []
    with serving("ftp", port := free_port(), tmp_path):
        Folder.at(url_of("ftp", port)).probe()
    assert list((tmp_path / "jobs" / "ctr").iterdir()) == []


def test_a_probe_raises_what_a_save_would(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(NotADirectoryError):
        Folder.at(tmp_path / "file" / "ctr").probe()
    folder = Folder.at(url_of("ftp", port := free_port()))
    with pytest.raises(ConnectionRefusedError):
        folder.probe()
    with serving("ftp", port, tmp_path, "read-only"), pytest.raises(ftplib.error_perm, match="550"):
        folder.probe()
