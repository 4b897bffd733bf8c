"""Edits of dense weights in sync mode give plain PyTorch's result, whichever worker is slow."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from numpy.testing import assert_allclose

import paramserver as ps

from .twins import PLAIN, nn, pt, torch

STEPS = 3


def build():
    model = nn.Linear(1, 1)
    nn.init.constant_(model.weight, 8), nn.init.constant_(model.bias, 1)
    model.register_buffer("steps", torch.tensor(0))
    return model


def step(model, optimizer, inputs=(1.0,), edit=True):
    if edit:
        model.weight.data *= 0.5
        model.steps += 1
    optimizer.zero_grad()
    model(torch.tensor(inputs)[:, None]).square().mean().backward()
    optimizer.step()


def values(model):
    return [each.item() for each in model.state_dict().values()]


def plain(steps, inputs):
    optimizer = torch.optim.SGD((model := build()).parameters(), PLAIN["lr"])
    for _ in range(steps):
        step(model, optimizer, inputs)
    return values(model)


def sync(client, name):
    return client.communicator("sync", workers=2, barrier={"name": f"{name}.round"})


@pytest.mark.parametrize("servers", [1, 3])
def test_a_slow_worker_does_not_repeat_a_quick_workers_edit(request, name, servers):
    url = request.getfixturevalue("url") if servers == 1 else request.getfixturevalue("peers")[0]
    sent = threading.Semaphore(0)

    def work(worker):
        with ps.Client(url, worker=worker) as client, sync(client, name) as server:
            optimizer = pt.Optimizer(model := build(), server, PLAIN, name=name)
            arrive, rounds = server._arrive, iter(range(STEPS))

            async def in_the_worst_order(run, pulls=()):
                """Worker 1 reads a round's weights only once worker 0 has pushed for the next."""
                number = next(rounds)
                if worker == 0 and number:
                    sent.release()
                await arrive(run)
                if worker == 1 and number < STEPS - 1:
                    assert sent.acquire(timeout=30)

            server._arrive = in_the_worst_order
            for _ in range(STEPS):
                step(model, optimizer, [1.0 + worker])
                if worker == 1:
                    optimizer.refresh()
            return values(model)

    with ThreadPoolExecutor(2) as pool:
        assert_allclose(list(pool.map(work, [0, 1])), [plain(STEPS, [1.0, 2.0])] * 2, 1e-5)


def test_an_edit_outlasts_a_refresh_and_is_applied_when_the_workers_leave(url, client, name):
    def work(worker):
        with ps.Client(url, worker=worker) as client, sync(client, name) as server:
            optimizer = pt.Optimizer(model := build(), server, PLAIN, name=name)
            step(model, optimizer, [0.0], edit=False)
            model.weight.data *= 0.5
            optimizer.refresh()
            return model.weight.item()

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(work, [0, 1])) == [4, 4]
    assert client.table(name).pull("weight") == 4


def test_an_edit_is_sent_again_after_a_rejoin(url, client, name):
    with (
        ps.Client(url, worker=0) as first,
        ps.Client(url, worker=1) as second,
        sync(first, name) as server,
        ThreadPoolExecutor(1) as pool,
    ):
        optimizer = pt.Optimizer(model := build(), server, PLAIN, name=name)
        model.weight.data *= 0.5
        optimizer.refresh()
        client.table(f"{name}.round").end_run()  # This discards what worker 0 has sent.
        with sync(second, name) as theirs:
            job = pool.submit(pt.Optimizer(build(), theirs, PLAIN, name=name).step)
            with pytest.warns(ps.EpochWarning, match="began a new run"):
                optimizer.step()
            job.result()
        assert model.weight.item() == 4


def test_replacing_loaded_weights_warns_without_any_sparse_table(client, name):
    pt.Optimizer(build(), client, PLAIN, name=name)
    model = nn.Linear(1, 1)
    model.load_state_dict({"weight": torch.tensor([[8.0]])}, strict=False)
    pt.Optimizer(model, client, PLAIN, name=name)  # Only the bias changes, which was not loaded.
    model = nn.Linear(1, 1)
    model.load_state_dict({"weight": torch.tensor([[3.0]])}, strict=False)
    with pytest.warns(RuntimeWarning, match="replace those that the model has loaded"):
        pt.Optimizer(model, client, PLAIN, name=name)
    client.table(name).assign([5, 5])
    pt.Optimizer(model, client, PLAIN, name=name)  # The load is past.
