"""The client's declared types are true of real servers."""

import inspect
import subprocess
import sys
from typing import get_type_hints

import pytest
from pydantic import ConfigDict, TypeAdapter

import paramserver as ps
from paramserver._tables import options

from ..helpers import ROOT, SGD, forked_local


def check(value, declared):
    """Fails on a missing key, an undeclared key, or a value of another type."""
    hints = get_type_hints(declared)
    assert type(value) is dict
    assert declared.__required_keys__ <= value.keys() <= hints.keys()
    for key, item in value.items():
        if hasattr(hints[key], "__required_keys__"):
            check(item, hints[key])
        elif nested := NESTED.get(key) if isinstance(item, list) else None:
            for each in item:
                check(each, nested)
        elif item is not None or key != "shapes":
            TypeAdapter(hints[key], config=ConfigDict(strict=True)).validate_python(item)


NESTED = {"shapes": ps.Shape, "servers": ps.ServerStats, "hot_ids": ps.HotId}


@pytest.mark.parametrize("servers", [1, 2])
def test_the_typed_dicts_match_what_servers_send(servers, tmp_path):
    with forked_local(servers=servers, worker=0, checkpoint_dir=tmp_path) as client:
        barrier = client.barrier("barrier", workers=1)
        step = client.global_step("step", schedule={"type": "exponential", "gamma": 0.5})
        sync = {"optimizer": SGD, "mode": "sync", "barrier": "barrier"}
        shapes = [{"name": "w", "shape": [2]}]
        sparse = client.sparse_table("sparse", dim=1, optimizer=SGD, padding_id=0)
        dense_types = ps.DenseConfig, ps.DenseStats
        sparse_types = ps.SparseConfig, ps.SparseStats
        tables = {
            barrier: (ps.BarrierConfig, ps.BarrierStats),
            step: (ps.GlobalStepConfig, ps.GlobalStepStats),
            client.tensor_table("tensor"): (ps.TableConfig, ps.TensorStats),
            client.dense_table("dense", size=2, optimizer=SGD): dense_types,
            client.dense_table("sync_dense", shapes=shapes, **sync): dense_types,
            sparse: sparse_types,
            client.sparse_table("sync_sparse", dim=1, **sync): sparse_types,
            client.geo_table("geo", dim=1, workers=1): sparse_types,
        }
        for table, (config, stats) in tables.items():
            check(table.config, config)
            check(table.stats(), stats)
        for description in client.describe():
            declared = ps.TableDescription
            assert declared.__required_keys__ <= description.keys() <= {*get_type_hints(declared)}

        sparse.push([5, 5, 5], [[1], [1], [1]])
        activity = sparse.activity()
        assert activity["hot_ids"]
        check(activity, ps.Activity)
        check(client.info(), ps.ServerInfo)

        check(client.save_checkpoint("a"), ps.CheckpointInfo)
        check(client.verify_checkpoint("a"), ps.CheckpointInfo)
        check(client.checkpoints()[0], ps.CheckpointInfo)
        (tmp_path / "a" / "manifest.json").write_text("{")
        check(client.checkpoints()[0], ps.DamagedCheckpoint)


@pytest.mark.parametrize(
    ("declared", "method"),
    [
        (options.SparsePullOptions, ps.SparseTable.pull),
        (options.SparsePushOptions, ps.SparseTable.push),
        (options.DensePushOptions, ps.DenseTable.push),
    ],
)
def test_batches_and_communicators_declare_the_tables_keywords(declared, method):
    parameters = inspect.signature(method).parameters.values()
    keywords = {each.name: each.annotation for each in parameters if each.kind is each.KEYWORD_ONLY}
    assert declared.__annotations__ == keywords


def test_a_table_of_another_kind_than_asked_for_is_refused(client, name):
    client.tensor_table(name)
    assert type(client.table(name, "tensor")) is ps.TensorTable
    with pytest.raises(ps.InvalidInput, match="kind 'tensor', not 'dense'"):
        client.table(name, kind="dense")


def test_every_public_class_and_method_has_a_docstring():
    bare = []
    for name in set(ps.__all__) - {"AnyTable"}:
        public = getattr(ps, name)
        bare += [] if public.__doc__ else [name]
        for member, value in inspect.getmembers(public):
            is_code = inspect.isfunction(value) or isinstance(value, property)
            if is_code and not member.startswith("_") and not value.__doc__:
                bare.append(f"{name}.{member}")
    assert bare == []


def test_the_typed_example_runs():
    printed = subprocess.check_output([sys.executable, ROOT / "examples/typed_api.py"], text=True)
    assert printed.splitlines() == [
        "[4.5 4. ] [[-2. -2.]]",
        "[[-3. -3.]]",
        "[[-4. -4.]]",
        "[-1. -2.]",
    ]
