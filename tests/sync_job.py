"""One sync training script, for tests that run it on any layout and under faults."""

import multiprocessing

import numpy as np

import paramserver as ps

from .helpers import contents, until

WORKERS, VOCABULARY, DIM, ROUNDS = 2, 200, 6, 40
ROUNDS_A_STRETCH = 4


def train(url, name, worker, begun, allowed):
    """Each step's gradients depend on the weights, so any error spreads."""
    data = np.random.default_rng(worker)
    with (
        ps.Client(url, worker=worker) as client,
        client.communicator("sync", workers=WORKERS, barrier={"name": name}) as server,
    ):
        client.barrier(name, workers=WORKERS)
        decay = {"type": "exponential", "gamma": 0.9, "decay_steps": 3}
        client.global_step(f"{name}.step", schedule=decay, barrier=name)
        config = {
            "optimizer": {"type": "adam", "lr": 0.05},
            "initializer": {"type": "normal", "std": 0.3, "seed": 1},
            "global_step": f"{name}.step",
        }
        rows = server.sparse_table(f"{name}.rows", dim=DIM, **config)
        tower = server.dense_table(f"{name}.tower", size=DIM, **config)
        for step in range(ROUNDS):
            until(lambda step=step: step < allowed.value, 120)
            begun.value = step
            ids, targets = data.integers(0, VOCABULARY, 160), data.normal(size=16)
            bags = {"offsets": np.arange(0, 161, 10), "combiner": "sqrtn"}
            pooled, weights = rows.pull(ids, **bags), tower.pull()
            errors = (pooled * weights).sum(axis=1) - targets
            rows.push(ids, np.outer(errors, weights), **bags)
            tower.push((errors[:, None] * pooled).sum(axis=0))
            server.step()


def run(url, name, faults=()):
    """The trained tables. Each of `faults` is a context, entered with the workers in full swing."""
    spawn = multiprocessing.get_context("spawn")
    begun, allowed = spawn.RawValue("i"), spawn.RawValue("i")
    workers = [
        spawn.Process(target=train, args=(url, name, worker, begun, allowed), daemon=True)
        for worker in range(WORKERS)
    ]
    for worker in workers:
        worker.start()
    for fault in faults:
        allowed.value += ROUNDS_A_STRETCH
        until(lambda: begun.value > allowed.value - ROUNDS_A_STRETCH, 90)
        with fault:
            allowed.value += ROUNDS_A_STRETCH  # so that they meet it, however fast they were
    assert allowed.value < ROUNDS
    allowed.value = ROUNDS
    for worker in workers:
        worker.join()
        assert worker.exitcode == 0
    with ps.Client(url) as client:
        tables = contents(client, only=name)
    assert tables[f"{name}.step"]["step"] == ROUNDS
    return [tables[f"{name}.rows"][field] for field in ("ids", "values", "state_exp_avg")] + [
        tables[f"{name}.tower"]["values"]
    ]
