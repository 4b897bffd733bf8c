"""Checks on a real Ray cluster of two nodes. Run it only inside `helpers.isolated`."""

import os
import runpy
import socket
import tempfile
from pathlib import Path

import psutil
import pytest

import paramserver as ps

from ..helpers import ROOT, SUM, ZEROS, until

IDS, ONES = range(30), [[1]] * 30


def keep_ray_at_home(home):
    """Left alone, Ray asks a public DNS server for its address, and looks for cloud metadata."""
    assert [name for _, name in socket.if_nameindex()] == ["lo"]
    (home / "ray_bootstrap_config.yaml").write_text("{}\n")
    os.environ.update(
        HOME=str(home),
        TMPDIR=str(home),
        RAY_USAGE_STATS_ENABLED="0",
        RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",
        RAY_ENABLE_UV_RUN_RUNTIME_ENV="0",
        RAY_worker_niceness="0",  # At Ray's own 15, the other tests would starve its workers.
    )


def servers(copy=0):
    """By rank. This namespace has no processes but our own."""
    commands = {each: each.info["cmdline"] or [] for each in psutil.process_iter(["cmdline"])}
    commands = {each: words for each, words in commands.items() if ("--copy=1" in words) == copy}
    ranks = {
        each: [a for a in words if a.startswith("--rank=")] for each, words in commands.items()
    }
    return {int(found[0][-1]): process for process, found in ranks.items() if found}


def node_of(server):
    (flag,) = [word for word in server.parent().parent().cmdline() if word.startswith("--node_id=")]
    return flag.partition("=")[2]


def main(home):
    keep_ray_at_home(home)
    import ray
    from ray.cluster_utils import Cluster

    import paramserver.ray

    small = {"num_cpus": 1, "object_store_memory": 100 << 20, "node_ip_address": "127.0.0.1"}
    nodes = Cluster(True, head_node_args=small | {"include_dashboard": False})
    second = nodes.add_node(**small)
    ray.init(nodes.address, _node_ip_address="127.0.0.1")
    runpy.run_path(str(ROOT / "examples" / "ray_train.py"), run_name="__main__")
    assert servers() == {}
    assert list(home.glob("paramserver-*")) == []

    with pytest.raises(ps.Error, match="exited with status"):
        paramserver.ray.start(1, fsync="sometimes")

    shared = home / "checkpoints"
    with paramserver.ray.start(2, checkpoint_dir=shared) as cluster, cluster.client() as client:
        placed = {node_of(server): rank for rank, server in servers().items()}
        assert placed.keys() == {node["NodeID"] for node in ray.nodes()}
        with pytest.raises(ps.Unauthorized):
            ps.Client(cluster.url, token="").tables()
        table = client.sparse_table("rows", dim=1, optimizer=SUM, initializer=ZEROS)
        table.push(IDS, ONES)
        for victim in (servers()[0], servers()[1].parent()):  # a server, then an actor
            before = set(servers().values())
            victim.kill()
            until(lambda before=before: set(servers().values()) - before, 60)
            table.push(IDS, ONES)
        assert table.pull(IDS).tolist() == [[3]] * 30
        client.save_checkpoint("last")
        lost = servers()[placed[second.node_id]]

        # Its lead is on the node that is lost.
        order = sorted(placed, key=lambda node: node != second.node_id)
        paired = paramserver.ray.start(1, standbys=True, nodes=order)
        assert node_of(servers(copy=1)[0]) == order[1]
        guarded = paired.client().sparse_table("rows", dim=1, optimizer=SUM, initializer=ZEROS)
        guarded.push(IDS, ONES)

        paired.resize(2)
        assert node_of(servers(copy=1)[1]) == order[0]
        assert [len(both) for both in paired.client().info()["copies"]] == [2, 2]
        paired.resize(1)
        assert list(servers(copy=1)) == [0]

        hasty = cluster.client(timeout=2).table("rows")
        nodes.remove_node(second)
        until(lambda: not lost.is_running())
        with pytest.raises(ps.Unavailable, match=cluster.peers[placed[second.node_id]]):
            hasty.pull(IDS)
        with paired:
            guarded.push(IDS, ONES)
            assert paired.client().table("rows").pull(IDS).tolist() == [[2]] * 30
    with paramserver.ray.start(1, checkpoint_dir=shared, restore="last") as cluster:
        table = cluster.client(direct=False).table("rows")
        cluster.resize(2)
        assert sorted(servers()) == [0, 1]
        assert cluster.client().info()["peers"] == cluster.peers
        assert all(each["rows"] for each in table.stats()["servers"])
        cluster.resize(1)
        assert (list(servers()), cluster.peers) == ([0], [cluster.url])
        assert table.pull(IDS).tolist() == [[3]] * 30
    assert servers() == servers(copy=1) == {}
    ray.shutdown()
    nodes.shutdown()
    print("all checks passed")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        main(Path(folder))
