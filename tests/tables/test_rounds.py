"""The rules of a round, over plain HTTP."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_allclose

import paramserver as ps

from ..helpers import SGD, SUM, ZEROS, refused, until


class Rounds:
    def __init__(self, client, http, name, pool):
        self.client, self.http, self.name, self.pool = client, http, name, pool

    def open(self, reduce="mean", **config):
        self.barrier = self.client.barrier(self.name, **{"workers": 2, **config})
        if not config.get("staleness"):
            sync = {"optimizer": SUM, "mode": "sync", "barrier": self.name, "reduce": reduce}
            self.rows = self.client.sparse_table(f"{self.name}.s", dim=1, initializer=ZEROS, **sync)
            self.dense = self.client.dense_table(f"{self.name}.d", size=1, **sync)

    def call(self, op, worker, **fields):
        return self.http.post(f"/v1/tables/{self.name}/{op}", json={"worker": worker, **fields})

    def push(self, worker, round, ids=(1,), grad=1):
        who = {"worker": worker, "round": round}
        sparse = {"table": self.rows.name, "op": "push_sparse", "ids": ids}
        dense = {"table": self.dense.name, "op": "push_dense", "grads": [grad]}
        ops = [sparse | who | {"grads": [[grad]] * len(ids)}, dense | who]
        return self.http.post("/v1/batch", json={"ops": ops})

    def arrive(self, worker, round):
        """A first call to `barrier` that the server has taken, and may not have answered."""
        version = self.barrier.stats()["version"]
        reply = self.pool.submit(self.call, "barrier", worker, round=round)
        until(lambda: reply.done() or self.barrier.stats()["version"] > version)
        return reply

    def values(self):
        return [*self.rows.pull([1, 2])[:, 0], *self.dense.pull()]


@pytest.fixture
def rounds(client, http, name):
    with ThreadPoolExecutor(8) as pool:
        yield Rounds(client, http, name, pool)


def outcome(reply):
    body = reply.result(timeout=20).json()
    return body["round"], body["workers"]


@pytest.mark.parametrize(
    ("reduce", "expected"),
    [("mean", [9, 6, 9]), ("sum", [18, 12, 18]), ("mean_per_id", [6, 6, 6])],
)
def test_reduce(rounds, reduce, expected):
    rounds.open(reduce)
    rounds.push(0, 0, [1], grad=3)
    rounds.push(0, 0, [1], grad=9)
    rounds.push(1, 0, [1, 2, 2], grad=6)
    first = rounds.arrive(0, 0)
    assert rounds.values() == [0, 0, 0]
    assert outcome(rounds.arrive(1, 0)) == outcome(first) == (0, [0, 1])
    assert rounds.values() == expected


def test_the_sum_is_in_worker_order(rounds):
    rounds.open("sum", workers=3)
    for worker, grad in [(2, 1), (1, -1e8), (0, 1e8)]:
        rounds.push(worker, 0, grad=grad)
    assert [outcome(reply)[0] for reply in [rounds.arrive(n, 0) for n in range(3)]] == [0] * 3
    assert rounds.values() == [1, 0, 1]  # In the order of arrival, float32 would lose the 1.


def test_an_empty_round_does_not_step_the_optimizer(url, name):
    with ps.Client(url, worker=0) as client:
        barrier = client.barrier(name, workers=1)
        momentum = SGD | {"momentum": 0.5}
        table = client.dense_table(
            f"{name}.d", size=1, optimizer=momentum, mode="sync", barrier=name
        )
        table.push([1])
        client.barrier(name, workers=1)  # Opening it again must not discard the push.
        assert [barrier.wait().round for _ in range(3)] == [0, 1, 2]
        assert table.pull() == [-1]


def test_barrier_is_safe_to_repeat(rounds):
    rounds.open()
    rounds.push(0, 0, grad=2)
    twice = [rounds.arrive(0, 0), rounds.pool.submit(rounds.call, "barrier", 0, round=0)]
    until(lambda: rounds.barrier.stats()["waited_seconds"] > 0.2)
    assert (rounds.barrier.stats()["awaited"], twice[1].done()) == ([1], False)
    replies = [*twice, rounds.arrive(1, 0), rounds.arrive(0, 0)]
    assert [outcome(reply) for reply in replies] == [(0, [0, 1])] * 4
    assert rounds.barrier.stats()["version"] == 2
    assert rounds.values() == [1, 0, 1]


def test_each_mistake_has_its_error_and_leaves_the_round_usable(rounds, http):
    rounds.open()
    for round in (0, 1):
        assert outcome([rounds.arrive(0, round), rounds.arrive(1, round)][0])[0] == round
    waiting = rounds.arrive(0, 2)
    refused(rounds.push(1, 1), 409, "stale_round", "round 2")
    refused(rounds.call("barrier", 1, round=0), 409, "stale_round")
    refused(rounds.push(1, 3), 409, "future_round")
    refused(rounds.call("barrier", 1, round=3), 409, "future_round")
    refused(rounds.call("barrier", 0, round=3), 409, "future_round")
    refused(rounds.push(7, 2), 409, "not_member", "worker 7", "join")
    refused(rounds.call("barrier", 7, round=2), 409, "not_member")
    refused(rounds.call("leave", 7), 409, "not_member")
    refused(rounds.push(None, None), 422, "invalid_input", "`worker` and `round`")
    refused(http.post(f"/v1/tables/{rounds.rows.name}/pour"), 422, "unsupported_operation")
    refused(http.delete(f"/v1/tables/{rounds.name}"), 409, "table_in_use", rounds.rows.name)
    in_batch = {"table": rounds.name, "op": "barrier", "worker": 1, "round": 2}
    refused(http.post("/v1/batch", json={"ops": [in_batch]}), 422, "invalid_input", "by itself")
    rounds.push(1, 2, grad=8)
    assert outcome(rounds.arrive(1, 2)) == outcome(waiting) == (2, [0, 1])
    assert rounds.values() == [4, 0, 4]


def test_references_must_exist(client, http, name):
    config = {"name": name, "kind": "dense", "size": 1, "optimizer": SGD, "mode": "sync"}
    client.tensor_table(f"{name}.other")
    client.barrier(f"{name}.stale", workers=2, staleness=1)
    for field, target in [
        ("barrier", "nope"),
        ("global_step", "nope"),
        ("barrier", f"{name}.other"),
        ("barrier", f"{name}.stale"),
    ]:
        refused(
            http.post("/v1/tables", json=config | {field: target}), 422, "invalid_reference", target
        )


def test_dropping_a_barrier_releases_its_waiters(rounds):
    rounds.barrier = rounds.client.barrier(rounds.name, workers=2)
    waiting = rounds.arrive(0, 0)
    rounds.barrier.drop()
    refused(waiting.result(timeout=20), 409, "barrier_dropped", rounds.name)


def test_leaving_closes_the_round_without_the_leavers_pushes(rounds):
    rounds.open()
    rounds.push(0, 0, grad=2)
    rounds.push(1, 0, grad=100)
    waiting = rounds.arrive(0, 0)
    rounds.barrier.leave(worker=1)
    assert outcome(waiting) == (0, [0])
    assert rounds.values() == [2, 0, 2]


def test_joining_undoes_an_arrival_and_admits_new_workers(rounds):
    rounds.open()
    rounds.push(0, 0, grad=100)
    former_self = rounds.arrive(0, 0)
    assert [rounds.call("join", worker).json()["round"] for worker in (0, 5)] == [0, 0]
    refused(former_self.result(timeout=20), 409, "not_member")
    rounds.push(5, 0, grad=3)
    replies = [rounds.arrive(worker, 0) for worker in (1, 5, 0)]
    assert [outcome(reply) for reply in replies] == [(0, [0, 1, 5])] * 3
    assert rounds.values() == [1, 0, 1]


def test_min_workers_turns_continue_into_an_error(rounds):
    rounds.open(workers=3, timeout=0.3, on_timeout="continue", min_workers=2)
    assert refused(rounds.call("barrier", 0, round=0), 409, "barrier_timeout")["missing"] == [1, 2]
    assert outcome(rounds.arrive(2, 0)) == (0, [0, 2])
    refused(rounds.push(1, 0), 409, "not_member")


def test_a_wait_outlasts_the_clients_timeout(url, name):
    with ps.Client(url, worker=0, timeout=1.5) as client:
        barrier = client.barrier(name, workers=2, timeout=2.5, on_timeout="continue")
        assert barrier.wait() == (0, [0])


def test_staleness_bounds_how_far_a_worker_runs_ahead(rounds):
    rounds.open(staleness=2)
    assert [outcome(rounds.arrive(0, round)) for round in (0, 1)] == [(0, [0]), (1, [0])]
    blocked = rounds.arrive(0, 2)
    assert rounds.barrier.stats()["awaited"] == [1]
    refused(rounds.call("barrier", 0, round=3), 409, "future_round")
    refused(rounds.call("barrier", 1, round=1), 409, "future_round")
    assert not blocked.done()
    assert outcome(rounds.arrive(1, 0)) == (0, [0, 1])
    assert outcome(blocked) == (2, [0])


def test_pour_without_a_barrier(client, name):
    sync = {"optimizer": SGD | {"momentum": 0.5}, "mode": "sync", "initializer": ZEROS}
    dense = client.dense_table(name, size=1, **sync)
    sparse = client.sparse_table(f"{name}.s", dim=1, **sync)
    for n in range(40):
        dense.push([n])
        sparse.push([n % 2], [[4]])
    assert not dense.pull().any()
    assert [table.pour() for table in (dense, sparse, dense, sparse)] == [40, 40, 0, 0]
    assert [*dense.pull(), *sparse.pull([0, 1])[:, 0]] == [-19.5, -2, -2]
    dense.push([1])
    dense.clear()
    assert dense.pour() == 0


def test_selected_rows_in_a_round(url, name):
    with ps.Client(url, worker=0) as client:
        barrier = client.barrier(name, workers=1)
        table = client.dense_table(
            f"{name}.d",
            shapes=[{"name": "w", "shape": [3, 2]}],
            optimizer=SGD | {"weight_decay": 0.5},
            initializer={"type": "constant", "value": 2},
            mode="sync",
            barrier=name,
            reduce="mean_per_id",
        )
        table.push(np.full((2, 2), 2), name="w", rows=[0, 2])
        table.push(np.full((1, 2), 4), name="w", rows=[2])
        barrier.wait()
        assert_allclose(table.pull("w")[:, 0], [2 - 2 - 1, 2, 2 - 3 - 1])


def test_stopping_the_server_releases_waiters(name):
    with ThreadPoolExecutor() as pool:
        with ps.local() as owner:
            client = ps.Client(owner.url, worker=0, timeout=1)
            barrier = client.barrier(name, workers=2)
            waiting = pool.submit(barrier.wait)
            until(lambda: barrier.stats()["awaited"] == [1])
        with pytest.raises(ps.Unavailable):
            waiting.result(timeout=20)
