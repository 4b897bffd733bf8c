"""`Communicator.checkpoint`: all workers save one checkpoint together."""

import asyncio
import multiprocessing
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import httpx
import pytest

import paramserver as ps

from ..helpers import SUM, ZEROS, forked_local, until

MODES = ["async", "half-async", "sync", "geo"]


@pytest.fixture(scope="module", params=[1, 2], ids=["one server", "two servers"])
def admin(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved")
    with forked_local(servers=request.param, checkpoint_dir=folder) as client:
        client.folder = folder
        yield client


class Job:
    def __init__(self, admin, name):
        self.admin, self.url, self.name = admin, admin.url, name

    @contextmanager
    def worker(self, number, mode, workers, timeout=30, **options):
        barrier = {"name": f"{self.name}.round", "timeout": timeout}
        with (
            ps.Client(self.url, worker=number, **options) as client,
            client.communicator(mode, workers=workers, barrier=barrier) as server,
        ):
            yield server, server.sparse_table(self.name, dim=1, optimizer=SUM, initializer=ZEROS)

    def saved(self):
        return ps.read_checkpoint(self.admin.folder / self.name)

    def mailboxes(self):
        return [each for each in self.admin.tables() if each.name.startswith("checkpoint.")]


@pytest.fixture
def job(admin, name):
    job = Job(admin, name)
    yield job
    for table in job.mailboxes():
        table.drop()


def together(function, workers):
    with ThreadPoolExecutor(workers) as pool:
        return list(pool.map(function, range(workers)))


class BeforeSave(httpx.HTTPTransport):
    def __init__(self, action):
        super().__init__()
        self.action = action

    def handle_request(self, request):
        if request.url.path == "/v1/checkpoints":
            self.action()
        return super().handle_request(request)


@pytest.mark.parametrize("mode", MODES)
def test_it_holds_every_step_before_it_and_none_after(job, mode):
    other = job.admin.sparse_table(f"{job.name}.other", dim=1, optimizer=SUM, initializer=ZEROS)

    def train(worker):
        with job.worker(worker, mode, 3) as (server, items):
            for step in range(1, 8):
                items.push([worker, 9], [[3], [3]])
                server.step()
                if step == 4:
                    time.sleep(0.1 * (worker == 1))
                    saved = server.checkpoint(job.name, meta={"line": 10 * worker})
        return saved

    first, *rest = together(train, 3)
    assert rest == [first, first]
    assert not job.mailboxes()
    each = 1 if mode in ("sync", "geo") else 3  # These two average over the workers.
    items = job.admin.table(job.name)
    assert items.pull([0, 1, 2, 9])[:, 0].tolist() == [7 * each] * 3 + [21 * each]
    other.push([1], [[5]])
    meta = job.admin.load_checkpoint(job.name)
    assert meta == {"workers": {"0": {"line": 0}, "1": {"line": 10}, "2": {"line": 20}}}
    items = job.admin.table(job.name)
    assert items.pull([0, 1, 2, 9])[:, 0].tolist() == [4 * each] * 3 + [12 * each]
    assert other.pull([1]).tolist() == [[5]]  # Another team's table is not rolled back.


@pytest.mark.parametrize("mode", MODES)
def test_async_clients(job, mode):
    async def train(worker):
        barrier = {"name": f"{job.name}.round"}
        async with (
            ps.AsyncClient(job.url, worker=worker) as client,
            client.communicator(mode, workers=2, barrier=barrier) as server,
        ):
            items = await server.sparse_table(job.name, dim=1, optimizer=SUM, initializer=ZEROS)
            await items.push([worker], [[2]])
            await server.step()
            await server.checkpoint(job.name, meta=worker)

    async def main():
        await asyncio.gather(train(0), train(1))

    asyncio.run(main())
    assert job.saved().meta == {"workers": {"0": 0, "1": 1}}
    assert job.saved()[job.name].values.tolist() == [[1 if mode in ("sync", "geo") else 2]] * 2


def test_a_long_save_times_nobody_out_and_counts_no_step(job):
    barrier = f"{job.name}.round"

    def slowly():
        time.sleep(2.5)
        assert job.admin.table(barrier).stats()["run"]  # No other job could take the tables.

    def train(worker):
        options = {"timeout": 1.5, "transport": BeforeSave(slowly)}
        with job.worker(worker, "sync", 2, **options) as (server, items):
            halving = {"type": "exponential", "gamma": 0.5}
            steps = job.admin.global_step(f"{job.name}.steps", schedule=halving, barrier=barrier)
            for step in range(3):
                items.push([1], [[1]])
                server.step()
                if step == 1:
                    server.checkpoint(job.name)
            return steps.stats()["step"]

    assert together(train, 2) == [3, 3]
    assert job.admin.table(barrier).stats()["round"] == 3
    assert job.saved()[job.name].values.tolist() == [[2]]


@pytest.mark.parametrize("mode", ["sync", "async"])
def test_every_worker_hears_of_a_failure_and_can_try_again(job, mode):
    def train(worker):
        with job.worker(worker, mode, 3) as (server, items):
            with pytest.raises(ps.InvalidInput, match="worker 2: meta cannot be kept as JSON"):
                server.checkpoint(job.name, meta={1} if worker == 2 else None)
            with pytest.raises(ps.NotFound, match="no checkpoint 'nothing'"):
                server.checkpoint(job.name, base="nothing")
            items.push([1], [[1]])
            server.step()
            server.checkpoint(job.name, meta="kept")
            with pytest.raises(ps.Conflict, match="already"):
                server.checkpoint(job.name)

    together(train, 3)
    assert job.saved().meta == {"workers": dict.fromkeys("012", "kept")}
    assert not job.mailboxes()


@pytest.mark.parametrize("absent", [0, 2])
def test_an_absent_worker_is_named(job, absent):
    def train(worker):
        if worker != absent:
            with job.worker(worker, "async", 3, timeout=1) as (server, _):
                with pytest.raises(ps.BarrierTimeout) as caught:
                    server.checkpoint(job.name)
                assert caught.value.missing == [absent]

    together(train, 3)
    assert job.name not in [each["name"] for each in job.admin.checkpoints()]
    assert not job.mailboxes()


def crashing_job(url, name, workers, has_answers):
    """Its leader gets as far as the save."""
    job = Job(ps.Client(url), name)

    def train(worker):
        stuck = BeforeSave(lambda: (has_answers.set(), time.sleep(60)))
        with job.worker(worker, "async", 2, transport=stuck) as (server, _):
            server.checkpoint(name, meta="crashed")

    together(train, workers)


@contextmanager
def killed_at_the_save(job, workers):
    context = multiprocessing.get_context("spawn")
    has_answers = context.Event()
    process = context.Process(target=crashing_job, args=(job.url, job.name, workers, has_answers))
    process.start()
    try:
        yield
        assert has_answers.wait(30)
    finally:
        process.kill()
        process.join()


def test_a_leader_that_is_killed_hangs_nobody(job):
    def follow():
        with job.worker(1, "async", 2) as (server, _):
            until(job.mailboxes)
            server.checkpoint(job.name, timeout=2)

    with ThreadPoolExecutor(1) as pool:
        with killed_at_the_save(job, 1):
            following = pool.submit(follow)
        assert following.exception().missing == [0]


@pytest.mark.parametrize("late", [0, 1])
def test_what_a_killed_job_left_does_not_count_for_its_restart(job, late):
    with killed_at_the_save(job, 2):
        pass
    assert job.mailboxes()

    def train(worker):
        with job.worker(worker, "async", 2) as (server, items):
            time.sleep(0.3 * (worker == late))
            items.push([1], [[1]])
            server.checkpoint(job.name, meta="restarted")

    together(train, 2)
    assert job.saved().meta == {"workers": {"0": "restarted", "1": "restarted"}}
    assert job.saved()[job.name].values.tolist() == [[2]]
    assert not job.mailboxes()


def test_a_sync_worker_that_has_finished_is_not_waited_for(job):
    stepped = threading.Barrier(3)

    def train(worker):
        with job.worker(worker, "sync", 3) as (server, _):
            server.step()
            stepped.wait()
            time.sleep(0.2) if worker == 0 else server.checkpoint(job.name, meta=worker)

    together(train, 3)
    assert job.saved().meta == {"workers": {"1": 1, "2": 2}}


def test_it_takes_all_that_the_clients_declared_and_the_options_of_a_save(job):
    def train(worker):
        with (
            ps.Client(job.url, worker=worker) as client,
            client.communicator(workers=2) as server,
        ):
            client.tensor_table(f"{job.name}.own{worker}")
            client.tensor_table(f"{job.name}.dropped{worker}").drop()
            whole = server.checkpoint(job.name)
            chosen = {"tables": [f"{job.name}.own1"], "pin": True, "base": job.name}
            return whole["tables"], server.checkpoint(f"{job.name}.2", **chosen)

    tables, chosen = together(train, 2)[1]
    assert tables == [f"{job.name}.own0", f"{job.name}.own1"]
    assert (chosen["tables"], chosen["base"]) == (tables[1:], job.name)


def test_a_worker_that_cannot_be_counted_is_refused(url):
    with ps.Client(url, worker=1) as client, pytest.raises(ps.InvalidInput, match="workers=n"):
        client.communicator("async").checkpoint("a")
    with ps.Client(url) as client, pytest.raises(ps.InvalidInput, match="worker=n"):
        client.communicator("async", workers=2).checkpoint("a")


@pytest.mark.parametrize("mode", MODES)
def test_a_torch_model_comes_back_with_its_buffers(torch, job, mode):
    from paramserver.torch import Embedding, Optimizer, load_dense

    def model_of(items):
        return torch.nn.Sequential(Embedding(items), torch.nn.BatchNorm1d(1), torch.nn.Linear(1, 1))

    def state_of(model):
        return {name: each.tolist() for name, each in model[1:].state_dict().items()}

    ids, dense = torch.arange(4), f"{job.name}.dense"
    with job.worker(0, mode, 1) as (server, items):
        model = model_of(items)
        optimizer = Optimizer(model, server, {"type": "sgd", "lr": 0.1}, name=dense)
        for step in range(6):
            (model(ids)[:, 0] - ids).square().mean().backward()
            model[0].prefetch(ids)
            optimizer.step()
            optimizer.zero_grad()
            if step == 2:
                model[1].running_var.fill_(7)  # No step has sent this.
                optimizer.checkpoint(job.name, meta=step)
                optimizer.refresh()
                expected = state_of(model)
    assert expected["1.running_var"] == [7]
    assert state_of(model) != expected
    assert job.admin.load_checkpoint(job.name) == {"workers": {"0": 2}}
    load_dense(fresh := model_of(job.admin.table(job.name)), job.admin, dense)
    assert state_of(fresh) == expected
