"""`skip` and `lr_scale`, on one server and on a cluster."""

import pytest
from numpy.testing import assert_allclose

from ..helpers import ZEROS, refused

SHAPES = [{"name": name, "shape": [2]} for name in "abc"]


@pytest.fixture(params=["one", "cluster"])
def doors(request):
    if request.param == "one":
        return request.getfixturevalue("client"), request.getfixturevalue("http")
    return request.getfixturevalue("cluster_client"), request.getfixturevalue("peer_http")[0]


@pytest.mark.parametrize("mode", ["async", "sync"])
def test_skipped_entries_keep_their_weights_and_state(doors, name, mode):
    client, http = doors
    rule = {"type": "sgd", "lr": 1, "momentum": 0.5}
    table = client.dense_table(name, shapes=SHAPES, optimizer=rule, mode=mode)
    path = f"/v1/tables/{name}/push_dense"
    for skip, expected in [([], [1, 1, 1]), (["b"], [2.5, 1, 2.5]), (["a", "c"], [2.5] * 3)]:
        http.post(path, json={"grads": [-1] * 6, "skip": skip}).raise_for_status()
        if mode == "sync":
            table.pour()
        assert table.pull().reshape(3, 2).T.tolist() == [expected] * 2
    refused(http.post(path, json={"grads": [1] * 6, "skip": ["d"]}), 422, "invalid_input", "'d'")
    assert http.post(path, json={"grads": [1] * 2, "name": "a", "skip": ["b"]}).status_code == 422


@pytest.mark.parametrize("mode", ["async", "sync"])
def test_lr_scale_multiplies_the_present_rate(doors, name, mode):
    client, http = doors
    config = {"optimizer": {"type": "sgd", "lr": 1}, "initializer": ZEROS, "mode": mode}
    dense = client.dense_table(name, size=1, **config)
    sparse = client.sparse_table(f"{name}.rows", dim=1, **config)
    ops = [
        {"table": dense.name, "op": "push_dense", "grads": [-1], "lr_scale": 0.5},
        {"table": sparse.name, "op": "push_sparse", "ids": [7], "grads": [[-1]], "lr_scale": 0.5},
    ]
    for lr in (1, 0.1):
        for table in (dense, sparse):
            table.update(optimizer={"lr": lr})
        http.post("/v1/batch", json={"ops": ops}).raise_for_status()
        for table in (dense, sparse) if mode == "sync" else ():
            table.pour()
    assert_allclose([dense.pull(), sparse.pull(7)], 0.55, rtol=1e-6)
