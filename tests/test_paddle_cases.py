"""The scenarios of PaddlePaddle's own table tests, with expected values worked out in float64."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
from numpy.testing import assert_allclose, assert_array_equal

from .helpers import SGD

ADAM = {"type": "adam", "lr": 1}
GAUSSIAN = {"type": "normal", "mean": 0, "std": 1}
UNIFORM = {"type": "uniform", "low": -1, "high": 1}
DENSE_RAMPS = [10 + 0.1 * np.arange(10), 11 + 0.1 * np.arange(10)]
SPARSE_RAMPS = [0.1 * np.arange(50).reshape(5, 10), 5 + 0.1 * np.arange(50).reshape(5, 10)]
IDS = np.arange(5)


def at_once(push, ramps):
    with ThreadPoolExecutor() as pool:
        list(pool.map(push, ramps))


def test_dense_sgd(client, name):
    table = client.dense_table(name, size=10, optimizer=SGD, initializer=GAUSSIAN)
    start = table.pull()
    at_once(table.push, DENSE_RAMPS)
    assert_allclose(table.pull() - start, -(21 + 0.2 * np.arange(10)), rtol=0, atol=1e-5)


def test_dense_adam(client, name):
    table = client.dense_table(name, size=10, optimizer=ADAM, initializer=GAUSSIAN)
    start = table.pull()
    for ramp in DENSE_RAMPS:
        table.push(ramp)
    assert_allclose((table.pull() - start)[[0, 9]], [-2.001348, -2.001324], rtol=0, atol=2e-6)


def test_sparse_sgd(client, name):
    table = client.sparse_table(name, dim=10, optimizer=SGD, initializer=UNIFORM)
    start = table.pull(IDS)
    at_once(lambda ramp: table.push(IDS, ramp), SPARSE_RAMPS)
    expected = -(5 + 0.2 * np.arange(50).reshape(5, 10))
    assert_allclose(table.pull(IDS) - start, expected, rtol=0, atol=1e-5)


def test_sparse_adam(client, name):
    table = client.sparse_table(name, dim=10, optimizer=ADAM, initializer=UNIFORM)
    start = table.pull(IDS)
    for ramp in SPARSE_RAMPS:
        table.push(IDS, ramp)
    moved = table.pull(IDS) - start
    first_row = [0.744137, 1.757123, 1.769327, 1.780797, 1.791579]
    first_row += [1.801718, 1.811254, 1.820228, 1.828675, 1.836630]
    assert_allclose(-moved[0], first_row, rtol=0, atol=1e-5)
    assert_allclose(moved[4, 9], -1.964095, rtol=0, atol=1e-5)


def test_dense_service(client, name):
    ones = {"type": "constant", "value": 1}
    table = client.dense_table(name, size=100, optimizer=SGD, initializer=ones)
    assert_array_equal(table.pull(), np.ones(100))
    table.assign(np.arange(100))
    assert_array_equal(table.pull(), np.arange(100))
    table.push(np.ones(100))
    assert_array_equal(table.pull(), np.arange(100) - 1)


def test_sparse_service(client, name):
    table = client.sparse_table(name, dim=10, optimizer=SGD, initializer=UNIFORM)
    ids = np.arange(10)
    start = table.pull(ids)
    table.assign(ids, 2 * start)
    assert_array_equal(table.pull(ids), 2 * start)
    table.push(ids, np.ones((10, 10)))
    assert_array_equal(table.pull(ids), 2 * start - 1)
