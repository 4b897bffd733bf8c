"""Sync training with a process for each worker."""

import multiprocessing
import random
import time

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import paramserver as ps

from ..helpers import SUM, ZEROS, in_processes, until

VOCABULARY, DIM, BATCH, ROUNDS = 30, 4, 64, 12
ADAGRAD = {"type": "adagrad", "lr": 0.1, "initial_accumulator_value": 0.1}
NORMAL = {"type": "normal", "std": 0.3, "seed": 1}


def batches():
    data = np.random.default_rng(0)
    return [(data.integers(0, VOCABULARY, BATCH), data.normal(size=BATCH)) for _ in range(ROUNDS)]


def gradients(rows, weights, targets):
    """Of the mean squared error of rows @ weights."""
    errors = 2 * (rows @ weights - targets) / len(targets)
    return np.outer(errors, weights), errors @ rows


def open_tables(server, name):
    config = {"optimizer": ADAGRAD, "initializer": NORMAL}
    return (
        server.sparse_table(f"{name}.rows", dim=DIM, **config),
        server.dense_table(f"{name}.weights", size=DIM, **config),
    )


def train_a_quarter(url, name, worker, pace):
    delays = random.Random(f"{pace} {worker}")
    with (
        ps.Client(url, worker=worker) as client,
        client.communicator("sync", workers=4, barrier={"name": name}) as server,
    ):
        rows, weights = open_tables(server, name)
        for ids, targets in batches():
            time.sleep(delays.uniform(0, 0.03))
            mine = ids[worker::4]
            row_grads, weight_grads = gradients(rows.pull(mine), weights.pull(), targets[worker::4])
            rows.push(mine, row_grads)
            weights.push(weight_grads)
            server.step()


def test_four_workers_match_one_process_and_themselves(client, url, name):
    rows, weights = open_tables(client, name)
    model = [rows.pull(np.arange(VOCABULARY)).astype(float), weights.pull().astype(float)]
    squares = [np.full_like(part, 0.1) for part in model]
    for ids, targets in batches():
        row_grads, weight_grads = gradients(model[0][ids], model[1], targets)
        summed = np.zeros_like(model[0])
        np.add.at(summed, ids, row_grads)
        for part, square, grads in zip(model, squares, [summed, weight_grads], strict=True):
            square += grads**2
            part -= 0.1 * grads / np.sqrt(square)

    runs = []
    for run in (f"{name}.a", f"{name}.b"):
        in_processes(train_a_quarter, [(url, run, worker, run) for worker in range(4)])
        trained = client.table(f"{run}.rows").pull(np.arange(VOCABULARY))
        runs.append(np.vstack([trained, client.table(f"{run}.weights").pull()]))
    assert_allclose(runs[0], np.vstack(model), rtol=0, atol=1e-5)
    assert_array_equal(*runs)


def counter(client, name):
    return client.sparse_table(
        f"{name}.rows", dim=1, optimizer=SUM, initializer=ZEROS, mode="sync", barrier=name
    )


def push_for(url, name, worker, amounts, config):
    """A round for each amount, pushed to the row with the round's number. None pushes no ids."""
    with ps.Client(url, worker=worker) as client, client.barrier(name, **config) as barrier:
        table, rounds = counter(client, name), []
        for amount in amounts:
            if amount is not None:
                table.push([barrier.round], [[amount]])
            rounds.append(barrier.wait())
        return rounds


def test_workers_with_3_5_and_5_batches(client, url, name):
    work = [[3] * 3, [6] * 5, [12] * 5]
    jobs = [(url, name, worker, work[worker], {"workers": 3}) for worker in range(3)]
    rounds = in_processes(push_for, jobs)
    assert [workers for _, workers in rounds[2]] == [[0, 1, 2]] * 3 + [[1, 2]] * 2
    assert counter(client, name).pull(range(5))[:, 0].tolist() == [7, 7, 7, 9, 9]


def test_a_worker_with_no_ids_does_not_stall_a_round(client, url, name):
    work = [[4, 4], [None, 2]]
    in_processes(push_for, [(url, name, worker, work[worker], {"workers": 2}) for worker in (0, 1)])
    assert counter(client, name).pull([0, 1])[:, 0].tolist() == [2, 3]


def push_and_hang(url, name, config):
    client = ps.Client(url, worker=1)
    client.barrier(name, **config)
    counter(client, name).push([0], [[100]])
    time.sleep(100)


@pytest.fixture
def survivor(url, name, request):
    """Worker 0, which has pushed 2 in a round in which worker 1 pushed 100 and was killed."""
    config = {"workers": 2, "timeout": 0.5, "on_timeout": request.param}
    with ps.Client(url, worker=0) as client:
        barrier, table = client.barrier(name, **config), counter(client, name)
        context = multiprocessing.get_context("spawn")
        victim = context.Process(target=push_and_hang, args=(url, name, config))
        victim.start()
        until(lambda: table.stats()["held_pushes"] == 1)
        victim.kill()
        victim.join()
        table.push([0], [[2]])
        yield barrier, table, config


@pytest.mark.timeout(30)
@pytest.mark.parametrize("survivor", ["error"], indirect=True)
def test_a_killed_worker_is_named_and_counts_once_when_restarted(url, name, survivor):
    barrier, table, config = survivor
    with pytest.raises(ps.BarrierTimeout, match=r"workers \[1\]") as raised:
        barrier.wait()
    assert raised.value.missing == [1]
    assert table.pull(0) == [0]
    assert in_processes(push_for, [(url, name, 1, [4], config)]) == [[(0, [0, 1])]]
    assert barrier.wait() == (0, [0, 1])
    assert table.pull(0) == [3]


@pytest.mark.timeout(30)
@pytest.mark.parametrize("survivor", ["continue"], indirect=True)
def test_a_killed_worker_is_dropped_and_can_come_back(url, name, survivor):
    barrier, table, config = survivor
    assert barrier.wait() == (0, [0])
    barrier.update(timeout=20)
    context = multiprocessing.get_context("spawn")
    restarted = context.Process(target=push_for, args=(url, name, 1, [4], config))
    restarted.start()
    until(lambda: barrier.stats()["members"] == [0, 1])
    table.push([1], [[2]])
    assert barrier.wait() == (1, [0, 1])
    restarted.join()
    assert table.pull([0, 1])[:, 0].tolist() == [2, 3]
