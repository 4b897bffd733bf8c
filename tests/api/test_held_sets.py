"""`push_dense_param` with `worker` and `round` waits for the round to close."""

from concurrent.futures import ThreadPoolExecutor

import httpx
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import paramserver as ps

from ..helpers import Server, refused, until

SIZE, MIDDLE = 140_000, 70_000  # two shards


class Job:
    def __init__(self, url, name):
        self.url, self.name = url, name
        with ps.Client(url) as client:
            client.barrier(f"{name}.round", workers=2)
            rule = {"type": "sgd", "lr": 1}
            client.dense_table(
                name, size=SIZE, optimizer=rule, mode="sync", barrier=f"{name}.round"
            )
        for worker in (0, 1):
            self.barrier("join", worker=worker)

    def post(self, op, table=None, **fields):
        url = f"{self.url}/v1/tables/{table or self.name}/{op}"
        return httpx.post(url, json=fields, timeout=60, trust_env=False)

    def barrier(self, op, **fields):
        self.post(op, f"{self.name}.round", **fields).raise_for_status()

    def set(self, worker, values, start=MIDDLE - 1, round=0, **more):
        fields = {"worker": worker, "round": round, "start": start, "values": values}
        return self.post("push_dense_param", **fields, **more)

    def close(self, round=0):
        with ThreadPoolExecutor(2) as pool:
            list(pool.map(lambda n: self.barrier("barrier", worker=n, round=round), (0, 1)))

    def assert_middle(self, *values):
        expected = np.zeros(SIZE)
        expected[MIDDLE - 1 : MIDDLE - 1 + len(values)] = values
        with ps.Client(self.url) as client:
            assert_array_equal(client.table(self.name).pull(), expected)


@pytest.mark.parametrize("servers", [1, 3])
def test_it_is_applied_ahead_of_the_gradient_and_the_lowest_worker_wins(request, name, servers):
    url = request.getfixturevalue("url") if servers == 1 else request.getfixturevalue("peers")[1]
    job = Job(url, name)
    job.post("push_dense", worker=1, round=0, start=MIDDLE, grads=[2]).raise_for_status()
    job.set(0, [9, 9]), job.set(0, [5, 6]), job.set(1, [1, 2, 3])
    job.assert_middle()
    job.close()
    job.assert_middle(5, 5, 3)
    refused(job.set(0, [1]), 409, "stale_round")
    job.close(1)
    job.assert_middle(5, 5, 3)


def test_joining_again_discards_it_and_frees_its_memory(name):
    def held():
        lines = httpx.get(f"{client.url}/metrics", trust_env=False).text.splitlines()
        return next(float(n.split()[-1]) for n in lines if "held_bytes" in n and n[0] != "#")

    with ps.local() as client:
        job = Job(client.url, name)
        job.set(0, [5, 6])
        assert held() > 4 * SIZE
        job.barrier("join", worker=0)
        assert held() == 0
        job.set(1, [7])
        job.close()
        job.assert_middle(7)
        assert held() == 0


def test_incomplete_fields_are_refused(url, name):
    job = Job(url, name)
    assert "or neither" in job.set(0, [1], round=None).text
    assert "either `if_unset`" in job.set(0, [1], if_unset=True).text
    job.close()
    job.assert_middle()


@pytest.mark.parametrize("snapshot_after", ["1GiB", "1024"])
def test_it_survives_a_kill(tmp_path, snapshot_after):
    with Server(data_dir=tmp_path, fsync="always", snapshot_after=snapshot_after) as server:
        job = Job(server.url, "weights")
        job.set(0, [5, 6]).raise_for_status()
        if snapshot_after == "1024":
            before = set(tmp_path.glob("generation-*"))

            def has_new_snapshot():
                job.post("push_dense", worker=1, round=0, grads=[0] * SIZE).raise_for_status()
                return before.isdisjoint(tmp_path.glob("generation-*"))

            until(has_new_snapshot)
        server.restart()
        job.assert_middle()
        job.close()
        job.assert_middle(5, 6)
