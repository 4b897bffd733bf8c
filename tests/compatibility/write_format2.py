"""How release 0.2.0 wrote `fixtures/format2/features`. Never write over them.

python -m tests.compatibility.write_format2 NEW_FOLDER
"""

import shutil
import sys
from pathlib import Path

import httpx

import paramserver as ps

from ..cluster.test_resize import resize
from ..helpers import COMMAND, Server, isolated, until
from ..standby.pairs import Pairs
from . import format2_job as job

SERVE = "from paramserver.app.cli import main; main()"
NEVER_ENDS_A_SNAPSHOT = """
import threading
from paramserver.app.storage.data_dir import DataDir
DataDir.write = lambda *_, **__: threading.Event().wait()
"""
DIES_BEFORE_TAKING_ROWS = """
import os
from paramserver.app.cluster.participant import Participant
commit = Participant.commit
Participant.commit = lambda self, id: os._exit(1) if self.state.given else commit(self, id)
"""


def restart(server, patch=None, **flags):
    usual = server.flags
    if patch:
        server.command = [
            sys.executable,
            "-c",
            f"{patch}{SERVE}",
        ]
    server.flags = usual | flags
    server.restart()
    server.command, server.flags = COMMAND, usual


def snapshot(server):
    older = list(server.flags["data_dir"].glob("generation-*"))
    restart(server, snapshot_after="1KiB")
    with ps.Client(server.url) as client:
        until(lambda: client.tensor_table("spur").drop() or not any(map(Path.exists, older)))
    restart(server)


def write_single(folder):
    data = folder / "two-logs"
    with (
        Server(data_dir=data, checkpoint_dir=folder / "checkpoints") as server,
        ps.Client(server.url) as client,
    ):
        job.create(client)
        job.step(client)
        client.table("bfloat16").assign([99], [[1, 1]])
        client.save_checkpoint("whole", meta={"steps": 1})
        job.step(client)
        client.table("bfloat16").delete([99])
        client.save_checkpoint("delta", base="whole", meta={"steps": 2})
        client.save_checkpoint("chosen", tables=["words"], pin=True)

        client.sparse_table("held", dim=1, mode="sync", **job.COUNTER)
        job.push_once(server.url, 0)
        snapshot(server)
        job.step(client)
        job.push_once(server.url, 1)
        server.kill()
        shutil.copytree(data, folder / "one-log")

        restart(server, NEVER_ENDS_A_SNAPSHOT, snapshot_after="1KiB")
        until(
            lambda: client.tensor_table("spur").drop() or len(list(data.glob("*/writes.log"))) == 2
        )
        job.step(client)
        job.push_once(server.url, 2)


def write_pair(folder):
    """Copy 0 dies first, and so lacks the second step."""
    with Pairs(folder) as pairs, ps.Client(pairs.peers) as client:
        job.create(client)
        job.step(client)
        assert pairs.roles()[0] is pairs[0]
        pairs[0].kill()
        job.step(client)
    pairs.coordinator.unlink()


def write_cluster(folder):
    data = folder / "open-step"
    with (
        job.two_and_a_spare(data, checkpoint_dir=folder / "checkpoints") as cluster,
        ps.Client(job.URLS[0]) as client,
    ):
        job.create(client)
        client.sparse_table("once", dim=1, **job.COUNTER)
        client.dense_table("once.dense", size=8, **job.COUNTER)
        job.step(client)
        job.push_ones(only_rank=1)
        resize(*cluster.servers)
        job.step(client)
        client.save_checkpoint("resized", meta={"steps": 2})
        # Rank 0's part of the resize stays in its log.
        for server in cluster.servers[1:]:
            snapshot(server)
        job.step(client)
        for server in cluster.servers:
            server.kill()
        shutil.copytree(data, folder / "resized")

        restart(cluster[0])
        restart(cluster[1])
        restart(cluster[2], DIES_BEFORE_TAKING_ROWS)
        peers = [job.URLS[0], job.URLS[2]]
        httpx.post(f"{job.URLS[0]}/v1/resize", json={"peers": peers}, timeout=60).raise_for_status()
        assert cluster[2].process.wait(60) == 1


def write(folder):
    folder.mkdir()
    write_single(folder)
    write_pair(folder / "pair")
    write_cluster(folder)
    for lock in folder.rglob("lock"):
        lock.unlink()


if __name__ == "__main__":
    if sys.argv[2:] == ["isolated"]:
        write(Path(sys.argv[1]))
    else:
        isolated(sys.executable, "-m", __spec__.name, Path(sys.argv[1]).resolve(), "isolated")
