"""A short form of the failover run, and the demo on a pair whose primary is killed."""

import subprocess
import sys

import pytest

import paramserver as ps

from ..helpers import COMMAND, contents, isolated, needs_program, run, until
from ..standby.pairs import Pairs, role


def failover(*arguments):
    for program in ("etcd", "ip", "nft"):
        needs_program(program)
    return isolated(sys.executable, "-m", "tests.faults.failover", *arguments, timeout=280)


def test_every_sum_is_exact():
    faults = ["isolate_the_primary", "wipe", "switch_over", "freeze", "kill"]
    assert "'faults': 5" in failover("--faults", 5, "--only", *faults)


def test_the_run_fails_without_fencing():
    with pytest.raises(AssertionError, match="stale or lost"):
        failover("--faults", 20, "--only", "isolate_the_primary", "--without", "fencing")


def rounds(client):
    return sum(table.stats()["round"] for table in client.tables() if table.name == "trainers")


def test_the_demo_ends_the_same_when_its_primary_is_killed(tmp_path):
    demo = ["demo", "--mode", "sync", "--epochs", "4", "--url"]
    with ps.local() as client:
        undisturbed = run(*demo, client.url)
        assert undisturbed.returncode == 0, undisturbed.stderr
        expected, total = contents(client), rounds(client)
        assert "already has a table 'users'" in run(*demo, client.url, "--epochs", 1).stderr

    with Pairs(tmp_path) as pairs, ps.Client(pairs.urls) as client:
        primary, standby = pairs.roles()
        with subprocess.Popen([*COMMAND, *demo, primary.url], stdout=subprocess.PIPE) as process:
            until(lambda: process.poll() is not None or rounds(client) > total // 3, 200)
            primary.kill()
            killed_in = rounds(client)
            last_line = process.communicate()[0].decode().splitlines()[-1]
        assert killed_in < total
        assert role(standby) == "primary"
        assert last_line == undisturbed.stdout.splitlines()[-1]
        assert last_line.startswith("test RMSE")
        for name in ("users", "items"):
            assert contents(client, only=name)[name]["values"] == expected[name]["values"]
