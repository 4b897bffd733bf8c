"""The mode and the number of workers belong to a run, which is synchronous from its start."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import httpx
import pytest

import paramserver as ps

from ..helpers import SUM, ZEROS, Server, forked_local, refused, until

IDS = list(range(12))
COUNTER = {"dim": 1, "optimizer": SUM, "initializer": ZEROS}


@pytest.fixture(scope="module", params=[1, 2], ids=["one server", "two servers"])
def address(request, tmp_path_factory):
    with forked_local(
        servers=request.param, checkpoint_dir=tmp_path_factory.mktemp("saved")
    ) as client:
        yield client.url


class Job:
    def __init__(self, url, name, stack):
        self.url, self.name, self.stack = url, name, stack
        self.operator = stack.enter_context(ps.Client(url))
        self.pool = stack.enter_context(ThreadPoolExecutor(8))

    def open(self, worker, workers, mode="sync", **barrier):
        """A worker that is killed if it is not closed."""
        client = self.stack.enter_context(ps.Client(self.url, worker=worker))
        barrier = {"name": f"{self.name}.round", "timeout": 30, **barrier}
        server = client.communicator(mode, workers=workers, barrier=barrier)
        return server, server.sparse_table(self.name, **COUNTER)

    def train(self, worker, workers, amounts, mode="sync"):
        server, table = self.open(worker, workers, mode)
        with server:
            for amount in amounts:
                step(server, table, amount)

    def run(self, amounts):
        """One step, in which worker 0 arrives before the others have started."""
        first = self.pool.submit(self.train, 0, len(amounts), amounts[:1])
        until(lambda: first.done() or self.is_waiting())
        rest = [
            self.pool.submit(self.train, n, len(amounts), [amounts[n]])
            for n in range(1, len(amounts))
        ]
        for each in (first, *rest):
            each.result()

    @property
    def barrier(self):
        return self.operator.table(f"{self.name}.round")

    def is_waiting(self):
        names = [table.name for table in self.operator.tables()]
        return f"{self.name}.round" in names and self.barrier.stats()["waited_seconds"] > 0

    def value(self):
        (value,) = set(self.operator.table(self.name).pull(IDS)[:, 0])
        return value


def step(server, table, amount):
    table.push(IDS, [[amount]] * len(IDS))
    server.step()


@pytest.fixture
def job(address, name):
    with ExitStack() as stack:
        yield Job(address, name, stack)


def test_each_run_waits_for_its_own_workers_in_its_own_mode(job):
    job.train(0, 1, [1, 1], "async")
    job.run([2, 4])
    job.run([2, 4])
    assert job.value() == 2 + 3 + 3
    job.run([3, 6, 9])
    job.run([10])
    job.train(0, 1, [100], "half-async")
    assert job.value() == 8 + 6 + 10 + 100
    job.operator.sparse_table(job.name, **COUNTER)  # as it was created
    with pytest.raises(ps.Conflict, match="dim"):
        job.open(0, 1)[0].sparse_table(job.name, **COUNTER | {"dim": 2})


def test_a_worker_that_starts_its_next_run_early_does_not_step_alone(job):
    slow, table = job.open(1, 2)
    quick = job.pool.submit(lambda: [job.train(0, 2, [amount]) for amount in (2, 20)])
    step(slow, table, 4)
    until(lambda: job.barrier.stats()["round"] == 1 and job.is_waiting())
    slow.close()
    assert (job.barrier.stats()["awaited"], job.value()) == ([1], 3)
    job.train(1, 2, [40])
    quick.result()
    assert job.value() == 33


@pytest.mark.parametrize("ending", ["close", "end_run", "load", "silence"])
def test_a_live_run_refuses_another_job_until_it_ends(job, ending):
    timeout = 4 if ending == "silence" else 30
    servers = [job.open(worker, 2, timeout=timeout) for worker in (0, 1)]
    for other in (lambda: job.open(0, 3), lambda: job.open(0, 1, "async")):
        with pytest.raises(ps.Conflict, match=r"closed.*checkpoint.*end_run.*heard") as raised:
            other()
        assert raised.value.code == "run_conflict"
    servers[1][1].push(IDS, [[1000]] * len(IDS))
    if ending == "close":
        for server, _ in servers:
            with pytest.raises(KeyError), server:
                raise KeyError
    elif ending == "end_run":
        job.barrier.end_run()
        with pytest.raises(ps.Conflict):
            servers[1][0].step()
    elif ending == "load":
        job.operator.save_checkpoint(job.name)
        job.operator.load_checkpoint(job.name)
    else:
        servers[1][0].flush()
        until(lambda: job.barrier.stats()["run"] is None)
    job.run([3, 6, 9])
    assert job.value() == 6


def test_a_crashed_job_rejoins_its_run(job):
    for worker in (0, 1):
        server, table = job.open(worker, 2)
        table.push(IDS, [[1000]] * len(IDS))
        server.flush()
    run = job.barrier.stats()["run"]
    again = [job.open(worker, 2) for worker in (0, 1)]
    list(job.pool.map(lambda each: step(*each, 5), again))
    assert (job.value(), job.barrier.stats()["run"]) == (5, run)


def test_a_bare_join_waits_for_no_others(job):
    job.run([2, 4])
    with ps.Client(job.url, worker=1) as client:
        barrier = client.table(job.barrier.name)
        barrier.join()
        assert barrier.wait().workers == [1]
        with pytest.raises(ps.Conflict, match="must keep its mode"):
            job.open(0, 1, "async")


@pytest.mark.parametrize("saved_in", ["sync", "async"])
@pytest.mark.parametrize("steps_since", [0, 2])
@pytest.mark.filterwarnings("ignore:table .* was cleared")
def test_after_a_rollback_a_communicator_joins_again_and_warns(job, saved_in, steps_since):
    job.train(0, 1, [7], saved_in)
    if saved_in == "async":
        job.operator.save_checkpoint(job.name)
    workers = [job.open(worker, 2) for worker in (0, 1)]
    if saved_in == "sync":
        job.operator.save_checkpoint(job.name)

    def everyone(*amounts):
        list(job.pool.map(lambda each, amount: step(*each, amount), workers, amounts))

    for _ in range(steps_since):
        everyone(100, 100)
    workers[0][1].pull(IDS)  # Its next gradient is for weights that are about to go.
    job.operator.load_checkpoint(job.name)
    workers[1][1].pull(IDS)
    with pytest.warns(ps.EpochWarning, match="joined") as said:
        everyone(1000, 4)
    assert sorted("dropped" in str(w.message) for w in said if "joined" in str(w.message)) == [0, 1]
    everyone(2, 4)
    assert job.value() == 7 + 2 + 3
    for server, _ in workers:
        server.close()


def test_runs_and_changes_of_mode_are_replayed_as_they_were_decided(tmp_path, name):
    with Server(data_dir=tmp_path) as server, ExitStack() as stack:
        job = Job(server.url, name, stack)
        job.open(0, 3, timeout=0.1)
        time.sleep(0.2)
        job.train(0, 1, [1], "async")
        workers = [job.open(worker, 2) for worker in (0, 1)]
        server.restart()
        path = f"{server.url}/v1/tables/{name}.round/join"
        join = {"worker": 0, "run": {"workers": 3}, "starts": True}
        refused(httpx.post(path, json=join), 409, "run_conflict")
        list(job.pool.map(lambda each: step(*each, 5), workers))
        assert job.value() == 6


@pytest.mark.filterwarnings("ignore::paramserver.EpochWarning")
@pytest.mark.parametrize("mode", ["async", "half-async"])
def test_a_job_keeps_its_mode_when_it_is_rolled_back_to_a_sync_run(job, mode):
    job.train(0, 1, [1])
    job.operator.save_checkpoint(job.name)
    server, table = job.open(0, 1, mode)
    with server:
        step(server, table, 10)
        server.flush()
        job.operator.load_checkpoint(job.name)
        step(server, table, 100)
    assert job.value() == 101


def test_an_async_job_is_told_that_a_sync_one_has_taken_its_table(job):
    server, table = job.open(0, 1, "half-async")
    job.open(0, 1)
    with pytest.raises(ps.InvalidInput, match="a sync job or a checkpoint"):
        step(server, table, 1)


def test_a_sync_step_from_weights_that_were_read_again_after_a_load_counts(job):
    server, _ = job.open(0, 1)
    tower = server.dense_table(f"{job.name}.tower", size=1, optimizer=SUM)
    job.operator.save_checkpoint(job.name)
    tower.prefetch()
    server.step()
    tower.pull()
    job.operator.load_checkpoint(job.name)
    with pytest.warns(ps.EpochWarning) as caught, server:  # noqa: PT031 (two calls warn)
        tower.pull()
        tower.push([1])
        server.step()
    assert not any("dropped" in str(each.message) for each in caught)
    assert tower.table.pull().tolist() == [1]
