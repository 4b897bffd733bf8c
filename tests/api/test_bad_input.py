"""Bad input gets a problem document that says what to change, and changes nothing."""

import json

import numpy as np
import pytest

from ..helpers import BINARY, JSON, SGD, document, refused

NAN, INF = float("nan"), float("inf")
ROW = [[1, 2]]


@pytest.fixture(autouse=True)
def nothing_changes(client, http):
    client.sparse_table("sparse", dim=2, optimizer=SGD)
    client.dense_table("dense", size=3, optimizer=SGD)

    def state():
        """Other tests' tables change by the clock, so of those only the names are compared."""
        names = [table.name for table in client.tables()]
        return names, [http.get(f"/v1/tables/{name}").json() for name in ("sparse", "dense")]

    before = state()
    yield
    assert state() == before


def post(http, path, body):
    return http.post(path, content=json.dumps(body), headers=JSON)


@pytest.mark.parametrize(
    ("path", "body", "mentions"),
    [
        ("sparse/push_sparse", {"ids": [1], "grads": [[1, 2, 3]]}, ["3 values", "dim is 2"]),
        ("sparse/push_sparse", {"ids": [1, 2], "grads": ROW}, ["1 rows for 2 ids"]),
        ("sparse/push_sparse", {"ids": [1, 2], "grads": [[1, 2], [3]]}, ["grads", "ragged"]),
        ("sparse/push_sparse", {"ids": [1], "grads": [1, 2]}, ["grads", "list of rows"]),
        ("sparse/push_sparse", {"ids": [77], "grads": [[1, NAN]]}, ["id 77", "nan"]),
        ("sparse/push_sparse", {"ids": [77], "grads": [[-INF, 1]]}, ["id 77", "inf"]),
        ("sparse/push_sparse", {"ids": [77], "grads": [[2e15, 1]]}, ["id 77", "1e+15"]),
        ("sparse/push_sparse", {"ids": [77], "grads": [[1e300, 1]]}, ["id 77"]),
        ("sparse/push_sparse", {"ids": [1], "grads": [[10**400, 1]]}, ["grads"]),
        ("sparse/push_sparse", {"ids": [1], "grads": [["1", 2]]}, ["grads", "'1' at [0, 0]"]),
        ("sparse/push_sparse", {"ids": [1], "grads": [[1, None]]}, ["grads", "None"]),
        ("sparse/push_sparse", {"ids": [1], "grads": [[1, True]]}, ["grads", "True"]),
        ("sparse/push_sparse", {"ids": [1]}, ["grads", "required"]),
        ("sparse/push_sparse", {"ids": [1], "grad": ROW}, ["'grad'", "grads"]),
        ("sparse/push_sparse_param", {"ids": [1], "values": [[1]]}, ["values", "dim is 2"]),
        ("sparse/push_sparse_param", {"ids": [9], "values": [[NAN, 1]]}, ["id 9"]),
        *[
            ("sparse/pull_sparse", {"ids": [id_]}, ["ids", "not an id"])
            for id_ in [1.0, 1e3, 2**64, -(2**63) - 1, "1.5", "1e3", "apple", "١", True, None, [1]]  # noqa: RUF001
        ],
        ("sparse/pull_sparse", {"ids": 1}, ["ids", "list"]),
        ("sparse/pull_sparse", {"ids": [1, 2], "offsets": [0, 1]}, ["offsets", "end at 2"]),
        ("sparse/pull_sparse", {"ids": [1, 2], "offsets": []}, ["offsets"]),
        ("sparse/pull_sparse", {"ids": [1, 2], "offsets": [0, 2, 1, 2]}, ["offsets", "rise"]),
        ("sparse/pull_sparse", {"ids": [1], "offsets": [0, 1], "weights": []}, ["weights"]),
        ("sparse/pull_sparse", {"ids": [1], "offsets": [0, 1], "combiner": "max"}, ["sqrtn"]),
        ("sparse/pull_sparse", {"ids": [1], "combiner": "mean"}, ["offsets"]),
        ("sparse/scan", {"limit": 0}, ["limit"]),
        ("dense/push_dense", {"grads": [1, 2]}, ["2 values", "size is 3"]),
        ("dense/push_dense", {"grads": [1, 2, NAN]}, ["grads[2]"]),
        ("dense/push_dense_param", {"values": [1, 2, 3, 4]}, ["4 values", "size is 3"]),
        ("dense/push_dense_param", {"values": [1, 2], "start": 2}, ["past the table's size"]),
        ("dense/pull_dense", {"start": 4}, ["past the table's size"]),
    ],
)
def test_bad_fields(http, path, body, mentions):
    table = repr(path.split("/")[0])
    refused(post(http, f"/v1/tables/{path}", body), 422, "invalid_input", table, *mentions)


@pytest.mark.parametrize(
    ("changes", "mentions"),
    [
        ({"kind": "graph"}, ["'graph'", "dense", "sparse"]),
        ({"kind": ["sparse"]}, ["kind"]),
        ({"optimizer": {"type": "lion"}}, ["'lion'", "adagrad", "ftrl"]),
        ({"optimizer": "sgd"}, ["optimizer", '"type"']),
        ({"optimizer": {"type": "sgd", "learning_rate": 1}}, ["'learning_rate'", "lr"]),
        ({"optimizer": {"type": "sgd", "lr": -1}}, ["optimizer.lr"]),
        ({"optimizer": {"type": "sgd", "lr": NAN}}, ["optimizer.lr"]),
        ({"optimizer": {"type": "adam", "betas": [0.9, 1]}}, ["optimizer.betas"]),
        ({"initializer": {"type": "xavier"}}, ["'xavier'", "truncated_normal"]),
        ({"initializer": {"type": "uniform", "low": 1, "high": 0}}, ["low"]),
        ({"dimension": 3}, ["'dimension'", "dim"]),
        *[({"dim": dim}, ["dim"]) for dim in [0, 10**12, 10**30, "2", True]],
        *[
            ({"name": name}, ["name"])
            for name in ["", ".", "..", "../up", "a/b", "a\\b", "a\n", "a\0", "a" * 200, "-rf", 5]
        ],
    ],
)
def test_bad_configs(http, changes, mentions):
    config = {"name": "new", "kind": "sparse", "dim": 2, "optimizer": SGD} | changes
    refused(post(http, "/v1/tables", config), 422, "invalid_input", *mentions)


@pytest.mark.parametrize(
    "size", [{"size": 10**13}, {"shapes": [{"name": "w", "shape": [2**50] * 9}]}]
)
def test_a_table_too_large_for_memory(http, size):
    config = {"name": "new", "kind": "dense", "optimizer": SGD} | size
    refused(post(http, "/v1/tables", config), 422, "table_too_large", "'new'", "memory")


def test_another_config_under_the_same_name(http):
    config = {"name": "sparse", "kind": "sparse", "dim": 2, "optimizer": SGD | {"lr": 0.5}}
    refused(post(http, "/v1/tables", config), 409, "config_conflict", "optimizer.lr")


def test_things_that_are_not_there(http):
    refused(http.post("/v1/tables/nope/pull_dense"), 404, "table_not_found", "'nope'")
    refused(http.get("/v1/tables/nope"), 404, "table_not_found")
    refused(http.delete("/v1/tables/nope"), 404, "table_not_found")
    refused(http.post("/v1/tables/dense/pull"), 404, "unknown_operation", "pull_dense")
    refused(http.post("/v1/tables/dense/scan"), 422, "unsupported_operation", "push_dense")
    refused(http.get("/v2"), 404, "not_found")
    refused(http.get("/v1/batch"), 405, "method_not_allowed")


@pytest.mark.parametrize(
    ("second", "status", "code"),
    [
        ({"table": "nope", "op": "pull_dense"}, 404, "table_not_found"),
        ({"table": "dense", "op": "push_dense", "grads": [1]}, 422, "invalid_input"),
        ({"table": "dense", "op": "drop"}, 422, "invalid_input"),
        ({"op": "pull_dense"}, 422, "invalid_input"),
        (None, 422, "invalid_input"),
    ],
)
def test_one_bad_op_stops_the_whole_batch(http, second, status, code):
    first = {"table": "dense", "op": "push_dense", "grads": [1, 2, 3]}
    refused(post(http, "/v1/batch", {"ops": [first, second]}), status, code, "ops[1]")


@pytest.mark.parametrize("body", [b"{", b"\xff", b'{"ids": ["\\ud800"]}'], ids=len)
def test_broken_json(http, body):
    reply = http.post("/v1/tables/sparse/pull_sparse", content=body, headers=JSON)
    refused(reply, 400, "malformed_body", "JSON")


def lying(**entry):
    header = {"grads": {"dtype": "F32", "shape": [3], "data_offsets": [0, 12]} | entry}
    text = json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + bytes(12)


@pytest.mark.parametrize(
    "body",
    [
        b"",
        lying()[:-1],
        lying()[:20],
        lying() + b"extra",
        (2**60).to_bytes(8, "little") + lying()[8:],
        lying(shape=[4]),
        lying(shape=[-3]),
        lying(shape=[2**40], data_offsets=[0, 2**42]),
        lying(shape=[0, 2**63], data_offsets=[0, 0]),
        lying(shape=[2], data_offsets=[4, 12]),
        lying(dtype="F8"),
        document({"grads": np.ones(3, np.float32)}, grads=[1, 2, 3]),
    ],
    ids=len,
)
def test_broken_safetensors(http, body):
    reply = http.post("/v1/tables/dense/push_dense", content=body, headers=BINARY)
    refused(reply, 400, "malformed_body", "safetensors")


def test_tensors_of_the_wrong_type(http):
    for path, tensors, wanted in [
        ("dense/push_dense", {"grads": np.ones(3)}, "F32"),
        ("sparse/pull_sparse", {"ids": np.ones(3, np.float32)}, "U64"),
        ("sparse/pull_sparse", {"ids": np.int64([1]), "training": np.ones(3)}, "training"),
    ]:
        reply = http.post(f"/v1/tables/{path}", content=document(tensors), headers=BINARY)
        refused(reply, 422, "invalid_input", wanted)


def test_curl_without_a_content_type(http):
    reply = http.post("/v1/tables/dense/push_dense", data={'{"grads": [1, 2, 3]}': ""})
    refused(reply, 415, "unsupported_media_type", "Content-Type: application/json")
