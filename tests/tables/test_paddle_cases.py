"""The scenarios of PaddlePaddle's own table tests, with expected values worked out in float64."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import paramserver as ps

from ..helpers import SGD, ZEROS

ADAM = {"type": "adam", "lr": 1}
GAUSSIAN = "gaussian_random&0&0.0&1.0"
UNIFORM = "uniform_random&0&-1.0&1.0"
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


def test_dense_adam_d2sum(client, name):
    """From zero, so that a movement of 1e-7 can be told from none."""
    table = client.dense_table(name, size=10, optimizer={"type": "adam_d2sum"})
    for ramp in DENSE_RAMPS:
        table.push(ramp)
    assert_allclose(table.pull()[[0, 9]], [-1.49411e-7, -1.49426e-7], rtol=1e-5)


def test_geo(client, http, name):
    table = client.geo_table(name, dim=10, workers=2, initializer="fill_constant&1.0")
    table.assign(IDS, np.zeros((5, 10)))
    assert not table.pull(IDS).any()
    cursor = table.changes().cursor
    at_once(lambda ramp: table.push(IDS, ramp), SPARSE_RAMPS)
    for _ in range(2):
        first = http.post(f"/v1/tables/{name}/pull_geo_param", json={"cursor": cursor}).json()
        rows = np.array(first["values"])[np.argsort(first["ids"])]
        assert_allclose(rows, 5 + 0.2 * np.arange(50).reshape(5, 10), rtol=0, atol=1e-5)
        assert table.changes(first["cursor"]).ids.size == 0


def test_barrier(url, name):
    def enter(worker):
        with ps.Client(url, worker=worker) as client:
            return client.barrier(name, workers=2).wait()

    with ThreadPoolExecutor() as pool:
        assert list(pool.map(enter, [0, 1])) == [(0, [0, 1])] * 2


def test_ctr_score_and_shrink(client, name):
    accessor = {"type": "ctr", "nonclk_coeff": 0.2, "decay": 0.99}
    table = client.sparse_table(
        name, dim=8, optimizer=SGD, accessor=accessor, eviction={"max_unseen": 31}
    )
    table.push([0, 1], np.zeros((2, 8)), shows=[10, 3], clicks=[6, 4])
    assert_allclose(table.inspect([0])["score"], [6.8])
    assert table.shrink() == 0
    row = table.inspect([1])
    assert_allclose([row["shows"], row["clicks"], row["score"]], [[2.97], [3.96], [3.762]])
    assert [table.shrink() for _ in range(30)] == [0] * 29 + [2]


@pytest.mark.parametrize(
    ("rule", "weights", "state"),
    [
        ({"type": "sgd"}, -0.1 * np.arange(1, 11), {}),
        (
            {"type": "paddle_adagrad", "initial_g2sum": 0.2},
            -0.1 * np.arange(1, 11),
            {"g2sum": 38.5},
        ),
        (
            {"type": "adam"},
            -0.1,
            {"exp_avg": 0.1 * np.arange(1, 11), "exp_avg_sq": 0.001 * np.arange(1, 11) ** 2},
        ),
    ],
)
def test_rules(client, name, rule, weights, state):
    optimizer = rule | {"lr": 0.1, "weight_bounds": [-10, 10]}
    table = client.sparse_table(name, dim=10, optimizer=optimizer, initializer=ZEROS)
    table.push([0], [np.arange(1, 11)])
    row = table.inspect([0])
    assert_allclose(row["values"][0], weights, rtol=1e-6)
    for slot, expected in state.items():
        assert_allclose(row[f"state_{slot}"][0], expected, rtol=1e-6)


def test_first_values_stay_within_the_bounds(client, name):
    config = {"optimizer": SGD | {"weight_bounds": [-0.1, 0.2]}, "initializer": UNIFORM}
    for values in (
        client.sparse_table(name, dim=100, **config).pull(IDS),
        client.dense_table(f"{name}.dense", size=100, **config).pull(),
    ):
        assert_allclose([values.min(), values.max()], [-0.1, 0.2])


@pytest.mark.parametrize(
    ("alias", "config"),
    [
        ("CommonDenseTable", {"kind": "dense", "size": 1, "optimizer": SGD}),
        ("CommonSparseTable", {"kind": "sparse", "dim": 1, "optimizer": SGD}),
        ("SparseGeoTable", {"kind": "geo", "dim": 1, "workers": 2}),
        ("BarrierTable", {"kind": "barrier", "workers": 2}),
        ("TensorTable", {"kind": "tensor"}),
        ("DenseTensorTable", {"kind": "tensor"}),
        (
            "GlobalStepTable",
            {"kind": "global_step", "schedule": {"type": "exponential", "gamma": 1}},
        ),
    ],
)
def test_class_names(http, name, alias, config):
    accessor = {"accessor": "CommMergeAccessor"} if "dim" in config or "size" in config else {}
    aliased = config | accessor | {"name": name, "kind": alias}
    assert http.post("/v1/tables", json=aliased).status_code == 201
    assert http.post("/v1/tables", json=config | {"name": name}).status_code == 200


def test_initializer_strings(client, name):
    text = "truncated_gaussian_random&7&0.5&2"
    table = client.dense_table(name, size=1, optimizer=SGD, initializer=text)
    assert table.config["initializer"] == {
        "type": "truncated_normal",
        "seed": 7,
        "mean": 0.5,
        "std": 2,
    }
    with pytest.raises(ps.InvalidInput, match="uniform_random&seed&low&high"):
        client.dense_table(name, size=1, optimizer=SGD, initializer="uniform_random&7")


def test_data_norm_scaling(client, name):
    names = ["fc.w", "dn.batch_size", "dn.batch_sum@GRAD", "dn.batch_square_sum"]
    shapes = [{"name": entry, "shape": [1]} for entry in names]
    table = client.dense_table(name, shapes=shapes, optimizer={"type": "sum"})
    grads = np.full(4, 10, np.float32)
    table.push(grads, batch_size=4, scale_data_norm=0.5)
    assert table.pull().tolist() == [10, 2.5, 2.5, (10 - 2) / 4 + 2]
    table.push(grads, batch_size=4)
    table.push([10], name="dn.batch_size", batch_size=2, scale_data_norm=0)
    assert table.pull().tolist() == [20, 17.5, 12.5, 14]
