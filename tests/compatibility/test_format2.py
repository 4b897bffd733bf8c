"""What release 0.2.0 stored for its new features must open in this one."""

import shutil
import sys
from pathlib import Path

import numpy as np
import pytest

import paramserver as ps
from paramserver.protocol.layout import Share

from ..helpers import isolated, until
from ..standby.pairs import Pairs
from . import format2_job as job

FIXTURES = Path(__file__).parent / "fixtures" / "format2" / "features"


@pytest.fixture
def copy(tmp_path):
    return lambda name: shutil.copytree(FIXTURES / name, tmp_path / name)


@pytest.mark.parametrize(("name", "steps", "held"), [("one-log", 3, 2), ("two-logs", 4, 3)])
def test_a_data_directory_with_an_open_round_and_retry_keys(copy, name, steps, held):
    """The snapshot and each log have one of the held pushes."""
    with ps.local(data_dir=copy(name)) as client:
        job.assert_trained(client, steps)
        assert all(job.push_once(client.url, id)["replayed"] for id in range(held))
        table = client.table("held")
        assert not table.pull(range(held)).any()
        table.pour()  # which applies their mean
        np.testing.assert_allclose(table.pull(range(held + 1)).ravel(), [1 / held] * held + [0])


def test_a_pair_whose_first_copy_is_behind(copy):
    with Pairs(copy("pair")) as pairs, ps.Client(pairs.peers) as client:
        assert pairs.roles()[0] is pairs[1]
        job.assert_trained(client, 2)
        assert pairs.are_equal()


@pytest.mark.parametrize(("name", "steps"), [("whole", 1), ("delta", 2), ("resized", 2)])
def test_a_checkpoint(copy, tmp_path, name, steps):
    with ps.local(data_dir=tmp_path / "data", checkpoint_dir=copy("checkpoints")) as client:
        assert client.load_checkpoint(name) == {"steps": steps}
        job.assert_trained(client, steps)
        assert (99 in client.table("bfloat16").scan().ids) == (name == "whole")


def test_a_pinned_checkpoint_of_chosen_tables(copy):
    with ps.local(checkpoint_dir=copy("checkpoints"), restore="chosen") as client:
        assert [table.name for table in client.tables()] == ["words"]
        job.assert_words(client, 2)
        assert [each["name"] for each in client.checkpoints() if each["pinned"]] == ["chosen"]


def test_resized_clusters(copy):
    folders = [copy("resized"), copy("open-step")]
    assert isolated(sys.executable, "-m", __name__, *folders, timeout=250).split() == ["opened"]


def assert_cluster_opens(folder, peers):
    """Only rank 1 of the first two servers took `push_ones`, and a retry does just the rest."""
    with job.two_and_a_spare(folder), ps.Client(job.URLS[0]) as client:
        until(lambda: job.resize_status().get("target", "unknown") is None, 90)
        assert job.resize_status()["peers"] == peers
        job.assert_trained(client, 3)
        rows, dense = client.table("once"), client.table("once.dense")
        np.testing.assert_array_equal(rows.pull(job.IDS).ravel(), Share(1, 2).owns(job.IDS))
        assert dense.pull().tolist() == [0] * 4 + [1] * 4
        job.push_ones()
        assert {*rows.pull(job.IDS).flat, *dense.pull()} == {1}


if __name__ == "__main__":
    assert_cluster_opens(Path(sys.argv[1]), job.URLS)
    assert_cluster_opens(Path(sys.argv[2]), [job.URLS[0], job.URLS[2]])
    print("opened")
