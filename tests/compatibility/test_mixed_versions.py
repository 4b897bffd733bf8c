"""A release's clients, servers and data work with today's, bit for bit."""

import shutil
import subprocess
from contextlib import ExitStack
from typing import NamedTuple

import httpx
import pytest

import paramserver as ps
from paramserver.app.storage import FORMAT

from ..helpers import COMMAND, Cluster, Server, until
from ..replica.watching import assert_follows
from . import job
from .releases import CURRENT


class Run(NamedTuple):
    seen: dict  # what the job printed
    poured: dict  # the tables, after the round that it left open


def url_of(servers):
    return servers.urls[-1] if isinstance(servers, Cluster) else servers.url


def state(url):
    with ps.Client(url) as client:
        return job.state(client)


def finish_round(url):
    """By hand, since a new client would join again and so discard the held pushes."""
    arrival = {"worker": 0, "round": state(url)["round"]["stats"]["round"]}
    path = f"{url}/v1/tables/round/barrier"
    httpx.post(path, json=arrival, timeout=60, trust_env=False).raise_for_status()
    return state(url)


def assert_keeps(new, old, path=""):
    """Equal, but for fields that a later version has added."""
    if isinstance(old, dict):
        for name, value in old.items():
            assert name in new, f"{path}/{name}"
            assert_keeps(new[name], value, f"{path}/{name}")
    elif isinstance(old, list):
        for number, pair in enumerate(zip(new, old, strict=True)):
            assert_keeps(*pair, f"{path}/{number}")
    else:
        assert new == old, path


@pytest.fixture(scope="module", params=[1, 2], ids=["single", "cluster"])
def count(request):
    return request.param


@pytest.fixture(scope="module")
def today(count, tmp_path_factory):
    """Today's client on today's servers."""
    with CURRENT.servers(count, tmp_path_factory.mktemp("today")) as servers:
        return Run(
            CURRENT.run("job.py", "everything", url_of(servers)), finish_round(url_of(servers))
        )


@pytest.fixture(scope="module")
def stored(release, count, tmp_path_factory):
    """The release's client on its own servers, which are then killed in the middle of a round."""
    folder = tmp_path_factory.mktemp("stored")
    with release.servers(count, folder, snapshot_after="16KB") as servers:
        seen = release.run("job.py", "everything", url_of(servers))
    assert len(list(folder.glob("*/generation-*/000000.safetensors"))) >= count
    return folder, seen


def test_its_client_drives_todays_servers(release, count, today, tmp_path):
    with CURRENT.servers(count, tmp_path) as servers:
        assert release.run("job.py", "everything", url_of(servers)) == today.seen
        assert finish_round(url_of(servers)) == today.poured


def test_todays_client_drives_its_servers(release, count, stored, tmp_path):
    with release.servers(count, tmp_path) as servers:
        assert CURRENT.run("job.py", "everything", url_of(servers)) == stored[1]


def test_todays_client_sends_its_servers_the_ids_of_keys(release, tmp_path):
    with release.servers(1, tmp_path) as server, ps.Client(server.url) as client:
        rows = client.sparse_table("rows", dim=1, optimizer={"type": "sum"})
        rows.assign(keys=["a"], values=[[1]])
        with client.batch() as batch:
            batch.push(rows, keys=["a"], grads=[[2]])
        assert rows.pull(keys=["a"]).tolist() == rows.pull([0xD24EC4F1A98C6E5B]).tolist() == [[3]]


def test_todays_replica_follows_its_servers(release, count, tmp_path):
    with release.servers(count, tmp_path) as servers, ps.Client(url_of(servers)) as source:
        rows = source.sparse_table("rows", dim=2, optimizer={"type": "adam"})
        tower = source.dense_table("tower", size=3, optimizer={"type": "adam"})
        with ps.local(follow=source.url) as replica:
            rows.push([1, 2, 3], [[1, 2]] * 3)
            tower.push([1, 2, 3])
            assert_follows(replica, source)


def test_todays_servers_answer_as_its_own_did(stored, today):
    assert_keeps(today.seen, stored[1])


@pytest.mark.filterwarnings("ignore::paramserver.EpochWarning")
def test_its_data_and_checkpoints_open_whole(count, stored, today, tmp_path):
    folder, seen = shutil.copytree(stored[0], tmp_path / "copy"), stored[1]
    with CURRENT.servers(count, folder) as servers, ps.Client(url_of(servers)) as client:
        assert_keeps(job.state(client), seen["last"])
        assert finish_round(client.url) == today.poured
        assert today.poured["rows"]["values"] != seen["last"]["rows"]["values"]
        for name in ("full", "delta"):
            assert client.load_checkpoint(name) == {"name": name}
            assert_keeps(job.state(client), seen[name])


def test_a_cluster_is_upgraded_under_sync_training(release, tmp_path):
    with ExitStack() as stack:
        cluster = stack.enter_context(release.servers(2, tmp_path))
        client = stack.enter_context(ps.Client(cluster.urls[0]))
        barrier, workers = client.barrier("round", workers=2, timeout=150), []
        for worker, version in enumerate([release, CURRENT]):
            process = stack.enter_context(version.launch("job.py", "sums", client.url, worker))
            stack.callback(process.kill)
            workers.append((version, process))

        def train_on():
            goal = barrier.stats()["round"] + 10
            until(lambda: barrier.stats()["round"] >= goal or any(p.poll() for _, p in workers), 90)

        train_on()
        for server in (cluster[1], cluster[0]):
            server.stop()
            server.env = CURRENT.env
            server.start()
            train_on()
        first, second = (version.answer(process)["rounds"] for version, process in workers)
        assert min(first, second) >= 30
        found = {*client.table("rows").pull(job.IDS).flat, *client.table("tower").pull()}
        assert found == {first + 2 * second}


def test_it_refuses_a_newer_data_directory_and_leaves_it_alone(release, tmp_path):
    if release.format == FORMAT:
        pytest.skip("no format is newer than this release's")

    def files():
        return {path: path.read_bytes() for path in tmp_path.rglob("*.*")}

    with Server(data_dir=tmp_path) as server, ps.Client(server.url) as client:
        client.dense_table("tower", size=2, **job.SUM).push([1, 2])
    before, command = files(), [*COMMAND, *server.arguments()]
    done = subprocess.run(command, env=release.env, capture_output=True, text=True, timeout=200)
    assert done.returncode == 1
    assert f"has format {FORMAT}, and this release reads up to {release.format}" in done.stderr
    assert files() == before
