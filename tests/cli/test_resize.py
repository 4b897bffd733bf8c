"""`paramserver resize`, and the commands that must follow one."""

import subprocess
from contextlib import contextmanager

import httpx
import numpy as np
import pytest

import paramserver as ps

from ..helpers import COMMAND, SUM, ZEROS, Server, run, until
from ..standby.pairs import Pairs

IDS = np.arange(8000, dtype=np.uint64)


def listed(*servers):
    return ",".join(server.url for server in servers)


def fill(url, dim=1):
    with ps.Client(url, direct=False) as client:
        rows = client.sparse_table("rows", dim=dim, optimizer=SUM, initializer=ZEROS)
        rows.push(IDS, np.repeat(IDS[:, None], dim, 1).astype(np.float32))


def shares(url):
    with ps.Client(url, direct=False) as client:
        rows = client.table("rows")
        assert (rows.pull(IDS) == IDS[:, None]).all()
        return len(rows.stats().get("servers", [0]))


def metrics(server):
    return set(httpx.get(f"{server.url}/metrics").text.splitlines())


@pytest.fixture
def servers(tmp_path):
    shared = {"checkpoint_dir": tmp_path / "checkpoints"}
    with (
        Server(data_dir=tmp_path / "a", **shared) as a,
        Server(data_dir=tmp_path / "b", spare=True, **shared) as b,
    ):
        yield a, b


def test_it_grows_shrinks_through_the_server_that_leaves_and_refuses(servers):
    a, b = servers
    fill(a.url)
    assert run("resize", a.url, "--url", a.url).stdout == f"the cluster has 1 server: {a.url}\n"
    for _ in range(2):
        grown = run("resize", listed(a, b), "--url", a.url)
        assert (grown.returncode, grown.stdout) == (
            0,
            f"the cluster has 2 servers: {listed(a, b)}\n",
        )
    assert shares(b.url) == 2
    assert metrics(b) >= {"paramserver_slots 32768.0", "paramserver_resizing 0.0"}
    for peers, reason in [
        (listed(b, a), "rank 0 stays"),
        (listed(a, b, b), "twice"),
        ("b:8000", "http://"),
        ("", "list the servers"),
    ]:
        refusal = run("resize", peers, "--url", a.url)
        assert (refusal.returncode, refusal.stdout) == (1, "")
        assert refusal.stderr.strip().startswith("error: ")
        assert reason in refusal.stderr
    shrunk = run("resize", a.url, "--url", b.url)
    assert shrunk.stdout.splitlines()[1:] == [f"{b.url} has left, and may be stopped"]
    b.kill()
    assert shares(a.url) == 1


def test_it_outlasts_a_dead_server_a_dead_lead_and_its_own_death(servers):
    a, b = servers
    fill(a.url, dim=2048)  # 62 MiB, of which half moves in several steps
    command = [*COMMAND, "resize", listed(a, b), "--url", a.url]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}

    def waits_for(process, server):
        return any(line.startswith("waiting: ") and server.url in line for line in process.stderr)

    with subprocess.Popen(command, **pipes) as first:
        try:
            until(lambda: httpx.get(f"{b.url}/v1/info").json()["rank"] == 1, 60)
            b.kill()
            assert waits_for(first, b)
            assert "paramserver_resizing 1.0" in metrics(a)
        finally:
            first.kill()
    impatient = run(*command[len(COMMAND) :], "--timeout=0")
    assert impatient.returncode == 1
    assert "held up" in impatient.stderr
    with subprocess.Popen(command, **pipes) as second:
        try:
            assert waits_for(second, b)
            a.kill()
            assert waits_for(second, a)
            a.start()
            b.start()
            assert second.communicate(timeout=120)[0].startswith("the cluster has 2 servers")
        finally:
            second.kill()
    assert shares(a.url) == 2


def test_the_commands_for_standbys_know_a_pair_that_was_added(tmp_path):
    pairs = Pairs(tmp_path, ranks=2)
    first, added = pairs.copies
    for server in first:
        server.flags["peers"] = pairs.peers.split(",")[0]
    for server in added:
        server.flags["spare"] = True
    with pairs:
        url = first[1].url
        fill(url)
        assert "is a spare" in run("digests", "--url", added[0].url).stderr
        assert run("resize", pairs.peers, "--url", url).returncode == 0
        ranks = httpx.get(f"{url}/v1/pair/copies").json()["ranks"]
        assert [copy["url"] for both in ranks for copy in both] == pairs.urls
        assert run("digests", "--url", url).stdout.count("are equal, in 1 table") == 2
        switched = run("switchover", "--rank=1", "--url", url)
        assert switched.stdout == f"rank 1: copy 1 ({added[1].url}) is now primary\n"
        assert shares(url) == 2


def test_a_local_cluster_starts_again_after_a_resize_or_says_why_not(tmp_path):
    @contextmanager
    def started(*flags):
        command = [*COMMAND, "cluster", f"--data-dir={tmp_path}", "--port=0", *flags]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
            try:
                yield process.stdout.readline().partition("any:")[2].split()
            finally:
                process.terminate()

    with started("--servers=3") as (a, _, c):
        fill(a)
        assert run("resize", f"{a},{c}", "--url", a).returncode == 0
    refusal = run("cluster", f"--data-dir={tmp_path}", "--port=0", "--servers=2", env=None)
    assert refusal.returncode == 1
    assert "has left it" in refusal.stderr
    (tmp_path / "server-2").replace(tmp_path / "kept")
    (tmp_path / "server-1").replace(tmp_path / "left")
    (tmp_path / "kept").replace(tmp_path / "server-1")
    with started("--servers=2") as (_, second):
        assert shares(second) == 2
