"""One sync training script, for tests that run it on any layout and under faults."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import numpy as np

import paramserver as ps

from .helpers import contents

WORKERS, VOCABULARY, DIM = 2, 200, 6


def train(url, name, worker, rounds):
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
        for _ in range(rounds):
            ids, targets = data.integers(0, VOCABULARY, 160), data.normal(size=16)
            bags = {"offsets": np.arange(0, 161, 10), "combiner": "sqrtn"}
            pooled, weights = rows.pull(ids, **bags), tower.pull()
            errors = (pooled * weights).sum(axis=1) - targets
            rows.push(ids, np.outer(errors, weights), **bags)
            tower.push((errors[:, None] * pooled).sum(axis=0))
            server.step()


def run(url, name, rounds, meanwhile=lambda round_now: None):
    """The trained tables. `meanwhile` is given a function that tells the open round."""
    with (
        ps.Client(url) as client,
        ProcessPoolExecutor(WORKERS, multiprocessing.get_context("spawn")) as pool,
    ):
        barrier = client.barrier(name, workers=WORKERS)
        jobs = [pool.submit(train, url, name, worker, rounds) for worker in range(WORKERS)]

        def round_now():
            assert not any(job.done() for job in jobs), [job.result() for job in jobs]
            return barrier.stats()["round"]

        meanwhile(round_now)
        for job in jobs:
            job.result()
        tables = contents(client, only=name)
    assert tables[f"{name}.step"]["step"] == rounds
    return [tables[f"{name}.rows"][field] for field in ("ids", "values", "state_exp_avg")] + [
        tables[f"{name}.tower"]["values"]
    ]
