"""A batch that begins with `barrier` acts as two requests, and saves a sync step a round trip."""

import re
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import httpx
import numpy as np
import pytest

import paramserver as ps

from ..helpers import SUM, ZEROS, lossy, refused, until

MIB = 1 << 20
IDS = list(range(12))


class Job:
    """A table whose rows are the sum, over the rounds, of the workers' mean gradient."""

    def __init__(self, stack, url, name):
        self.stack, self.url, self.name, self.round = stack, url, name, f"{name}.round"
        self.pool = stack.enter_context(ThreadPoolExecutor(4))
        self.operator = stack.enter_context(ps.Client(url))
        self.http = stack.enter_context(httpx.Client(base_url=url, trust_env=False, timeout=60))

    def open(self, worker, workers=2, dim=1, barrier_timeout=60, url=None, **options):
        client = self.stack.enter_context(ps.Client(url or self.url, worker=worker, **options))
        barrier = {"name": self.round, "timeout": barrier_timeout}
        server = client.communicator("sync", workers=workers, barrier=barrier)
        return server, server.sparse_table(self.name, dim=dim, optimizer=SUM, initializer=ZEROS)

    def post(self, *reads, **arrival):
        ops = [{"table": self.round, "op": "barrier", "worker": 0, "round": 0, **arrival}, *reads]
        return self.http.post("/v1/batch", json={"ops": ops})

    def pull(self, **fields):
        return {"table": self.name, "op": "pull_sparse", "ids": IDS, **fields}

    def awaited(self):
        return self.operator.table(self.round).stats()["awaited"]

    def requests(self):
        pattern = r'request_seconds_count\{route="(\w+)",status="(\d+)"\} (\d+)'
        found = re.findall(pattern, self.http.get("/metrics").text)
        return Counter(
            {f"{route} {status}": int(n) for route, status, n in found if route != "other"}
        )

    def in_flight(self):
        text = self.http.get("/metrics").text
        return float(text.split("\nparamserver_in_flight_bytes ")[1].split()[0])


def step(worker, amount, ids=IDS, pushed=None):
    """The rows that were prefetched for the next step."""
    server, table = worker
    pushed = ids if pushed is None else pushed
    table.push(pushed, np.full((len(pushed), table.table.dim), amount))
    table.prefetch(ids)
    server.step()
    return table.pull(ids)


@pytest.fixture(scope="module")
def lone(tmp_path_factory):
    limits = {"max_in_flight": 4 * MIB, "max_reply_size": 16 * MIB, "max_batch_ops": 8}
    with ps.local(checkpoint_dir=tmp_path_factory.mktemp("saved"), **limits) as client:
        yield client.url


@pytest.fixture
def job(lone, name):
    with ExitStack() as stack:
        yield Job(stack, lone, name)


@pytest.fixture(params=["one server", "a cluster"])
def anywhere(request, lone, name):
    url = lone if request.param == "one server" else request.getfixturevalue("peers")[1]
    with ExitStack() as stack:
        yield Job(stack, url, name)


def test_the_reads_see_the_closed_round_and_may_be_repeated(anywhere):
    job = anywhere
    _, other = job.open(0), job.open(1)
    waiting = job.pool.submit(job.post, job.pull())
    until(lambda: job.awaited() == [1])
    assert (step(other, 6) == 3).all()
    for reply in waiting.result(), job.post(job.pull()):
        arrival, rows = reply.raise_for_status().json()["results"]
        assert (arrival["round"], arrival["workers"]) == (0, [0, 1])
        assert rows["values"] == [[3]] * len(IDS)
    assert job.awaited() == [0, 1]


def test_a_refusal_says_whether_the_worker_has_arrived(anywhere):
    job = anywhere
    job.open(0, workers=1)
    push = job.pull(op="push_sparse", grads=[[1]] * len(IDS))
    late = {"ops": [job.pull(), {"table": job.round, "op": "barrier", "worker": 0, "round": 0}]}
    before = [
        refused(job.post(job.pull(), push), 422, "invalid_input", "ops[2]", "only reads"),
        refused(job.post(job.pull(ids="x")), 422, "invalid_input", "ops[1]"),
        refused(job.post(job.pull(), join=99), 409, "stale_join"),
        refused(job.http.post("/v1/batch", json=late), 422, "invalid_input", "ops[1]", "first"),
    ]
    assert not any("arrived" in problem for problem in before)
    assert job.operator.table(job.round).stats()["round"] == 0
    reply = job.post(job.pull(), job.pull(table="absent"))
    assert refused(reply, 404, "table_not_found", "ops[2]")["arrived"] is True
    assert job.operator.table(job.round).stats()["round"] == 1


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_a_sync_step_is_two_requests(job, precision):
    worker, before = job.open(0, workers=1, precision=precision), job.requests()
    assert (step(worker, 256) == 256).all()
    assert (step(worker, 0.5) == (256.5 if precision == "float32" else 256)).all()
    assert job.requests() - before == {"batch 200": 2, "barrier 200": 2}


def test_in_a_cluster_the_pulls_still_go_straight_to_each_server(peers, name):
    with ExitStack() as stack:
        job = Job(stack, peers[0], name)
        worker, before = job.open(0, workers=1), job.requests()
        assert (step(worker, 2) == 2).all()
        assert not (job.requests() - before).keys() & {"batch 200", "barrier 200"}


def test_every_worker_reads_every_round_whole_though_it_is_applied_in_threads(job):
    ids = np.arange(3000)

    def train(number):
        worker = job.open(number, workers=3, dim=64)
        return [np.unique(step(worker, 3 * number, ids)).tolist() for _ in range(4)]

    assert list(job.pool.map(train, range(3))) == [[[3], [6], [9], [12]]] * 3


def test_a_waiting_request_holds_no_reply_and_keeps_no_push_out(job):
    first, second = job.open(0, dim=256), job.open(1, dim=256, timeout=10)
    ids = np.arange(5000)  # Their rows alone are more than --max-in-flight.
    waiting = job.pool.submit(step, first, 2, ids, pushed=[0])
    until(lambda: job.awaited() == [1])
    assert ids.nbytes < job.in_flight() < ids.nbytes + 1000
    for rows in step(second, 4, ids), waiting.result():
        assert (rows[0] == 3).all()
        assert (rows[1:] == 2).all()
    until(lambda: job.in_flight() == 0)


def test_pulls_with_no_room_to_wait_go_by_themselves_from_then_on(job):
    worker, before = job.open(0, workers=1), job.requests()
    ids = np.zeros(300_000, np.uint64)  # over half of --max-in-flight
    assert [step(worker, 1, ids, pushed=[0]).mean() for _ in range(3)] == [1, 2, 3]
    assert (job.requests() - before)["barrier 422"] == 1
    until(lambda: job.in_flight() == 0)


def test_pulls_past_the_limits_of_one_request_are_still_answered(job):
    server, table = worker = job.open(0, workers=1, dim=256)
    assert (step(worker, 1, np.zeros(17_000, np.uint64), pushed=[0]) == 1).all()  # 17 MB
    table.push(IDS, np.ones((len(IDS), 256)))
    for id in IDS:
        table.prefetch([id])
    server.step()
    assert [table.pull([id]).mean() for id in IDS] == [2] + [1] * 11


def test_a_refused_pull_is_raised_and_its_round_counts_once(job):
    server, _ = worker = job.open(0, workers=1)
    gone = server.sparse_table(f"{job.name}.gone", dim=1, optimizer=SUM)
    gone.prefetch([1])
    gone.table.drop()
    with pytest.raises(ps.NotFound, match="gone"):
        step(worker, 1)
    server.step()
    assert job.operator.table(job.round).stats()["round"] == 2
    assert (step(worker, 1) == 2).all()


def test_the_wait_may_outlast_the_clients_timeout_but_not_the_barriers(job):
    first, second = (job.open(n, barrier_timeout=2.5, timeout=1) for n in (0, 1))
    with pytest.raises(ps.BarrierTimeout) as raised:
        step(first, 2)
    assert raised.value.missing == [1]
    assert (step(second, 4) == 3).all()
    first[1].prefetch(IDS)
    first[0].step()
    assert (first[1].pull(IDS) == 3).all()


def test_lost_replies_cost_no_round(job):
    drops = []
    with lossy(job.url, lambda: drops and drops.pop()) as proxy:
        worker = job.open(0, workers=1, url=proxy.url)
        drops += [False, True] * 6
        assert [step(worker, 1).mean() for _ in range(3)] == [1, 2, 3]
    assert (proxy.dropped, job.operator.table(job.round).stats()["round"]) == (6, 3)


def test_a_rollback_during_the_wait_is_followed_by_a_rejoin_and_fresh_rows(job):
    first, second = job.open(0), job.open(1)
    job.operator.save_checkpoint(job.name)
    list(job.pool.map(step, [first, second], [100, 100]))
    with pytest.warns(ps.EpochWarning):  # noqa: PT031
        waiting = job.pool.submit(step, first, 1000)  # for weights that are about to go
        until(lambda: job.awaited() == [1])
        job.operator.load_checkpoint(job.name)
        second[1].pull(IDS)
        rows = step(second, 1000), waiting.result()
    assert not np.any(rows)
    assert np.unique(list(job.pool.map(step, [first, second], [2, 4]))).tolist() == [3]
