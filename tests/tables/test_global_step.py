import math

import pytest

import paramserver as ps

from ..helpers import SGD, ZEROS

HALVING = {"type": "exponential", "gamma": 0.5, "decay_steps": 1}


@pytest.mark.parametrize(
    ("schedule", "factors"),
    [
        ({"type": "exponential", "gamma": 0.5}, {0: 1, 9: 1, 10: 0.5, 35: 0.125}),
        ({"type": "exponential", "gamma": 10}, {10**6: 1e15}),
        ({"type": "natural_exponential", "gamma": 0.5, "decay_steps": 2}, {1: 1, 5: 1 / math.e}),
        ({"type": "inverse_time", "gamma": 0.5, "decay_steps": 5}, {4: 1, 10: 0.5, 30: 0.25}),
        (
            {"type": "noam", "d_model": 16, "warmup_steps": 4},
            {0: 1 / 32, 1: 1 / 32, 2: 1 / 16, 4: 1 / 8, 100: 1 / 40},
        ),
        (
            {"type": "piecewise", "boundaries": [3, 6], "values": [1, 0.5, 0.1]},
            {2: 1, 3: 0.5, 5: 0.5, 6: 0.1},
        ),
        (
            {"type": "cosine", "warmup_steps": 4, "total_steps": 10, "min_factor": 0.2},
            {0: 0, 1: 0.25, 4: 1, 6: 0.8, 7: 0.6, 10: 0.2, 99: 0.2},
        ),
    ],
)
def test_schedules(client, name, schedule, factors):
    counter, step = client.global_step(name, schedule=schedule), 0
    for target, expected in factors.items():
        step, factor = counter.advance(target - step)
        assert (step, factor) == (target, pytest.approx(expected))


def test_the_factor_scales_the_rate_from_that_point_in_a_batch(client, name):
    counter = client.global_step(name, schedule=HALVING)
    dense = client.dense_table(f"{name}.d", size=1, optimizer=SGD, global_step=name)
    sparse = client.sparse_table(
        f"{name}.s", dim=1, optimizer=SGD, global_step=name, initializer=ZEROS
    )
    with client.batch() as batch:
        for _ in range(3):
            batch.push(dense, [8])
            batch.push(sparse, [1], [[8]])
            batch.advance(counter)
    assert dense.pull() == sparse.pull(1) == [-8 - 4 - 2]


def test_counting_the_rounds_of_a_barrier(url, name):
    with ps.Client(url, worker=0) as client:
        barrier = client.barrier(name, workers=1)
        counter = client.global_step(f"{name}.step", schedule=HALVING, barrier=name)
        table = client.dense_table(
            f"{name}.d", size=1, optimizer=SGD, mode="sync", barrier=name, global_step=counter.name
        )
        for _ in range(3):
            table.push([8])
            barrier.wait()
        assert (table.pull(), counter.stats()["step"]) == ([-8 - 4 - 2], 3)
