"""One suite over every optimizer, on both kinds of table."""

import re
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import paramserver as ps

from ..helpers import ZEROS
from ..rules import ALL_RULES, FORMULA_RULES, TORCH_RULES, label, options

DIM, ROWS, STEPS = 6, 4, 12


def histories(client, name, config):
    """Train a dense table and some rows. Gives each one's start, gradients and end."""
    random = np.random.default_rng(1)
    start = random.normal(size=(ROWS, DIM)).astype(np.float32)
    grads = random.normal(size=(STEPS, ROWS, DIM)).astype(np.float32)
    # Rows are pushed at different steps, so each must keep a step count of its own.
    pushed = random.random((STEPS, ROWS)) < 0.7
    dense = client.dense_table(f"{name}.dense", size=DIM, optimizer=config)
    sparse = client.sparse_table(name, dim=DIM, optimizer=config)
    dense.assign(start[0])
    sparse.assign(np.arange(ROWS), start)
    for step in range(STEPS):
        dense.push(grads[step, 0])
        sparse.push(np.flatnonzero(pushed[step]), grads[step, pushed[step]])
    yield start[0], grads[:, 0], dense.pull()
    for row in range(ROWS):
        yield start[row], grads[pushed[:, row], row], sparse.pull(row)


@pytest.mark.parametrize("config", TORCH_RULES, ids=label)
def test_matches_torch(client, name, config, torch):
    classes = {cls.lower(): cls for cls in ["SGD", "Adagrad", "Adam", "AdamW"]}
    for start, grads, end in histories(client, name, config):
        weights = torch.nn.Parameter(torch.tensor(start, dtype=torch.float64))
        optimizer = getattr(torch.optim, classes[config["type"]])([weights], **options(config))
        for grad in grads:
            weights.grad = torch.tensor(grad, dtype=torch.float64)
            optimizer.step()
        assert_allclose(end, weights.detach().numpy(), rtol=2e-6, atol=1e-6)


@pytest.mark.parametrize(("config", "formula"), FORMULA_RULES, ids=label)
def test_matches_its_formula(client, name, config, formula):
    for start, grads, end in histories(client, name, config):
        expected = formula(start.tolist(), grads.tolist(), **options(config))
        assert_allclose(end, expected, rtol=1e-5, atol=1e-6)


def test_every_optimizer_is_in_the_suite(client):
    assert {config["type"] for config in ALL_RULES} == set(client.info()["optimizers"])


@pytest.mark.parametrize("config", ALL_RULES, ids=label)
def test_shards_and_blocks_do_not_change_the_bits(client, name, config):
    size, dim = 400_000, 16  # With one shard, the distinct rows fill two blocks.
    grads = np.random.default_rng(2).normal(size=(3, size)).astype(np.float32)
    ids = np.random.default_rng(3).integers(0, 20_000, size // dim)
    results = []
    for shards in (1, 3):
        common = {"optimizer": config, "shards": shards, "initializer": ZEROS}
        dense = client.dense_table(f"{name}.{shards}", size=size, **common)
        sparse = client.sparse_table(f"{name}.{shards}s", dim=dim, **common)
        for grad in grads:
            dense.push(grad)
            sparse.push(ids, grad.reshape(-1, dim))
        results.append(np.concatenate([dense.pull(), sparse.pull(ids).ravel()]))
        dense.drop()
        sparse.drop()
    assert_array_equal(*results)
    assert results[0].any()


@pytest.mark.parametrize("config", ALL_RULES, ids=label)
def test_overflow_saturates(client, name, config):
    table = client.sparse_table(name, dim=2, optimizer=config | {"lr": 1e15})
    huge = {"offsets": [0, 1000], "weights": np.full(1000, 1e15)}
    for sign in (1, 1, -1, 1, 0):
        table.push(np.zeros(1000, int), [[sign * 1e15, 0]], **huge)
        assert np.isfinite(table.pull(0)).all()
    assert np.isfinite(table.pull(np.zeros(1000, int), **huge)).all()


@pytest.mark.parametrize("rule", ["adagrad", "rowwise_adagrad", "adam"])
def test_a_zero_gradient_with_eps_zero_leaves_the_weight(client, name, rule):
    table = client.dense_table(name, size=1, optimizer={"type": rule, "eps": 0})
    table.assign([3])
    table.push([0])
    assert table.pull() == [3]


def test_assign_and_patch_keep_state(client, name):
    table = client.sparse_table(name, dim=1, optimizer={"type": "adagrad", "lr": 1})
    table.push([1], [[3]])
    table.assign([1], [[10]])
    table.update(optimizer={"lr": 5})
    table.push([1], [[4]])
    assert table.pull(1) == [10 - 5 * 4 / 5]
    # The create that every trainer makes still matches, and does not undo the patch.
    again = client.sparse_table(name, dim=1, optimizer={"type": "adagrad", "lr": 1})
    assert again.config["optimizer"]["lr"] == 5


def test_the_manuals_optimizer_works_as_a_plugin(tmp_path, monkeypatch):
    manual = (Path(__file__).parents[2] / "docs" / "architecture.md").read_text(encoding="utf-8")
    (tmp_path / "plugin.py").write_text(re.search(r"```python\n(.*?)```", manual, re.S)[1])
    info = tmp_path / "plugin-1.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Name: plugin\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[paramserver.optimizers]\nsign = plugin:SignMomentum\n")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    with ps.local(checkpoint_dir=tmp_path) as client:
        table = client.dense_table("w", size=1, optimizer={"type": "sign_momentum", "lr": 1})
        table.push([10])
        client.save_checkpoint("a")
        client.load_checkpoint("a")
        client.table("w").push([-1])
        assert client.table("w").pull() == [-2]
