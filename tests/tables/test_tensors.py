"""Tensor tables, and the named entries of dense ones."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import paramserver as ps

from ..helpers import SGD, refused

VALUES = {
    "float32": [[0.1, -3e38], [1e-40, 7.0], [0.0, 1.0]],
    "float64": [[0.1, 1e300], [5e-324, 7.0], [0.0, 1.0]],
    "int32": [[-(2**31), 2**31 - 1], [0, 1], [2, 3]],
    "int64": [[-(2**63), 2**63 - 1], [2**53 + 1, 1], [2, 3]],
    "bool": [[True, False], [False, False], [True, True]],
}
FORMS = [{}, {"lod": [[0, 1, 3], [0, 1, 1, 3]]}, {"rows": [7, 0, 7], "height": 8}]


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("dtype", VALUES)
def test_variables_come_back_as_sent_in_both_encodings(client, http, name, dtype, form):
    table, array = client.tensor_table(name), np.array(VALUES[dtype], dtype)
    sent = {"name": "text@GRAD", "values": VALUES[dtype], "dtype": dtype, **form}
    http.post(f"/v1/tables/{name}/send", json=sent).raise_for_status()
    table.send("binary", array, **form)
    for variable in ("text@GRAD", "binary"):
        reply = http.post(f"/v1/tables/{name}/recv", json={"name": variable}).json()
        assert reply == sent | {"name": variable, "epoch": reply["epoch"]}
        got = table.recv(variable)
        assert_array_equal(got.values, array, strict=True)
        assert (got.lod, got.height) == (form.get("lod"), form.get("height"))
        assert_array_equal(got.rows, form.get("rows"))


@pytest.mark.parametrize("shape", [(), (0,), (0, 3), (2, 0), (2, 1, 3)])
def test_odd_shapes(client, http, name, shape):
    table, array = client.tensor_table(name), np.full(shape, 2.5)
    table.send("x", array)
    assert_array_equal(table.recv("x").values, array, strict=True)
    assert (
        http.post(f"/v1/tables/{name}/recv", json={"name": "x"}).json()["values"] == array.tolist()
    )


@pytest.mark.parametrize(
    ("fields", "mention"),
    [
        ({"lod": [[0, 2, 1, 3]]}, "lod[0] must rise"),
        ({"lod": [[0, 2]]}, "end at 3"),
        ({"lod": [[0, 3], [0, 1, 3]]}, "lod[0] must start at 0 and end at 2"),
        ({"rows": [0, 1, 8], "height": 8}, "rows has 8, but the height is 8"),
        ({"rows": [0, 1, -1], "height": 8}, "rows has -1"),
        ({"rows": [0], "height": 8}, "each of the 1 rows"),
        ({"rows": [0, 1, 2]}, "height"),
        ({"dtype": "int16"}, "int64"),
        ({"dtype": "int32", "values": [2**31]}, "int32"),
        ({"dtype": "int64", "values": [1.5]}, "1.5 at [0]"),
        ({"values": [2**24 + 1]}, "int64"),
        ({"values": [1e39]}, "finite"),
    ],
)
def test_bad_variables(client, http, name, fields, mention):
    client.tensor_table(name)
    sent = {"name": "x", "values": [1, 2, 3]} | fields
    refused(http.post(f"/v1/tables/{name}/send", json=sent), 422, "invalid_input", mention)
    refused(http.post(f"/v1/tables/{name}/recv", json={"name": "x"}), 404, "variable_not_found")


def test_a_batch_reads_what_it_has_just_sent(client, http, name):
    client.tensor_table(name)
    about = {"table": name, "name": "x"}
    ops = [about | {"op": "send", "values": [1]}, about | {"op": "recv"}]
    assert http.post("/v1/batch", json={"ops": ops}).json()["results"][1]["values"] == [1]


def test_entries_of_a_dense_table(client, name):
    """The matrix is large enough to lie across two shards."""
    shapes = [{"name": "bias", "shape": [3]}, {"name": "weight", "shape": [50_000, 2]}]
    decaying = SGD | {"weight_decay": 0.5}
    table = client.dense_table(name, shapes=shapes, optimizer=decaying)
    weight = np.arange(100_000.0).reshape(-1, 2)
    table.assign(weight, name="weight")
    table.assign([2, 4, 6], name="bias")
    table.push([[1, 1], [5, 5], [2, 2]], name="weight", rows=[49_999, 1, 49_999])
    table.push([], name="weight", rows=[])
    table.push([1, 1, 1], name="bias")
    weight[[1, 49_999]] = weight[[1, 49_999]] / 2 - [[5], [3]]
    assert_allclose(table.pull("weight"), weight)
    assert_allclose(table.pull(), [0, 1, 2, *weight.flat])
    with pytest.raises(ps.InvalidInput, match="height is 50000"):
        table.push([[1, 1]], name="weight", rows=[50_000])
    with pytest.raises(ps.InvalidInput, match=r"send \[1, 2\]"):
        table.push([[1, 1, 1]], name="weight", rows=[0])
    with pytest.raises(ps.InvalidInput, match="bias"):
        table.pull("typo")
