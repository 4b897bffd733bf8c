"""What operators see of pairs, and the commands that steer them."""

import subprocess
import time

import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families

import paramserver as ps
from paramserver.app.cli.digests import compared

from ..helpers import COMMAND, SUM, ZEROS, run, until
from .pairs import Pairs, role

FAILOVER = "pair_last_failover_timestamp_seconds"


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    with Pairs(tmp_path_factory.mktemp("pairs"), ranks=2) as pairs:
        with ps.Client(pairs.urls[0]) as client:
            items = client.sparse_table("items", dim=1, optimizer=SUM, initializer=ZEROS)
            items.push(range(100), [[1]] * 100)
        yield pairs


@pytest.fixture
def pairs(running):
    running.in_step()
    return running


def metrics(server):
    """By name, followed by the labels' values."""
    families = text_string_to_metric_families(httpx.get(f"{server.url}/metrics").text)
    return {
        " ".join([sample.name.removeprefix("paramserver_"), *sample.labels.values()]): sample.value
        for family in families
        for sample in family.samples
    }


def fails(result, *mentions):
    assert result.returncode == 1
    assert all(text in result.stdout + result.stderr for text in mentions), result
    assert "Traceback" not in result.stderr


def test_a_switchover_of_another_rank_shows_in_the_metrics(pairs):
    (old, new), started = pairs.roles(1), time.time()
    to, before = new.flags["copy"], metrics(old)
    assert before["role primary"] == before["pair_in_sync"] == 1
    assert before["pair_behind_records"] == 0

    result = run("switchover", "--rank", 1, "--wait", "--url", pairs.urls[0])
    assert result.stdout.splitlines() == [
        f"rank 1: copy {to} ({new.url}) is now primary",
        f"rank 1: copy {1 - to} ({old.url}) is in step",
    ]
    for server, own_role in (new, "primary"), (old, "standby"):
        after = metrics(server)
        assert after[f"role {own_role}"] == after["pair_in_sync"] == after["ready"] == 1
        assert after["pair_term"] == before["pair_term"] + 1
        assert started <= after[f"{FAILOVER} true"] <= time.time()
        assert after["table_rows items"] == before["table_rows items"]

    again = run("switchover", "--rank", 1, "--to", to, "--url", old.url)
    assert again.stdout == f"rank 1: copy {to} ({new.url}) was primary already\n"
    assert metrics(new)["pair_term"] == before["pair_term"] + 1
    equal = [f"rank {rank}: the copies are equal, in 1 table" for rank in (0, 1)]
    assert run("digests", "--url", old.url).stdout.splitlines() == equal


def test_without_a_standby_in_step_the_commands_say_why(pairs):
    old, new = pairs.roles(0)
    old.kill()
    try:
        until(lambda: role(new) == "primary")
        now = metrics(new)
        assert now["pair_in_sync"] == 0
        assert f"{FAILOVER} false" in now
        fails(run("switchover", "--rank", 0, "--url", new.url), "no standby is connected")
        stay = "--rank", 0, "--to", new.flags["copy"], "--wait", "--timeout", 0
        fails(run("switchover", *stay, "--url", new.url), "not in step after 0 s")
        compared = "rank 0: not compared", "rank 1: the copies are equal"
        fails(run("digests", "--url", new.url), *compared)
    finally:
        old.start()


def test_a_rank_must_be_named_and_have_a_standby(pairs, url):
    fails(run("switchover", "--url", pairs.urls[0]), "give --rank", "0, 1")
    fails(run("digests", "--rank", 2, "--url", pairs.urls[0]), "rank 2 has no standby")
    fails(run("switchover", "--url", url), "has no standbys")
    assert httpx.get(f"{url}/v1/pair/copies").json() == {"ranks": []}


def test_tables_that_differ_or_are_on_one_copy_only_are_named():
    first, second = {"same": "1", "changed": "2", "old": "3"}, {"same": "1", "changed": "4"}
    assert "differ in changed, new, old;" in compared(first, second | {"new": "5"})


def test_stopping_a_local_cluster_is_no_failover(tmp_path):
    flags = ["--servers=1", "--standbys", "--port=0", f"--data-dir={tmp_path}"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([*COMMAND, "cluster", *flags], text=True, **pipes) as cluster:
        try:
            assert "2 servers are listening" in cluster.stdout.readline()
        finally:
            cluster.terminate()
        log = cluster.communicate()[1]
    assert cluster.returncode == 0
    assert "term 1" in log
    assert "WARNING this copy is no longer primary" not in log
    assert "term 2" not in log
    assert "goes on alone" not in log
