"""What release 825f151 pickled loads, and works against today's server."""

import asyncio
import io
import json
import pickle  # noqa: TID251 (only this project's own fixtures)
import subprocess
import sys
import zipfile

import numpy as np
import pytest

import paramserver as ps

from ..helpers import needs_module
from .write_pickles import ERRORS, FOLDER, objects, volatile


@pytest.fixture(scope="module")
def redirect(peers):
    """Points a pickle at servers that have the same tables as those it was made with."""
    with ps.local(worker=0) as client:
        objects(client, peers)
        written = json.loads((FOLDER / "volatile.json").read_text())
        pairs = list(zip(written, volatile(client, peers), strict=True))
        assert all(len(old) == len(new) for old, new in pairs)

        def redirected(data):
            for old, new in pairs:
                data = data.replace(old.encode(), new.encode())
            return data

        yield redirected
    with ps.Client(peers[0]) as cluster:
        cluster.table("old.spread").drop()


@pytest.fixture
def old(redirect):
    loaded = pickle.loads(redirect((FOLDER / "objects.pickle").read_bytes()))
    with loaded["client"]:
        yield loaded


def test_they_load_before_paramserver_is_imported():
    script = "import pickle, sys; print(pickle.load(sys.stdin.buffer)['results'][0])"
    with (FOLDER / "objects.pickle").open("rb") as file:
        printed = subprocess.check_output([sys.executable, "-c", script], stdin=file, text=True)
    assert printed == "Round(round=0, workers=[0])\n"


def test_clients_and_tables(old):
    old["sparse"].push([7], [[1, 1]])
    assert old["client"].table("old.sparse").pull([7]).tolist() == [[0, 1]]
    with old["batch"] as batch:
        batch.push(old["dense"], [1, 2])
    assert old["dense"].pull().tolist() == [-1, -2]
    assert old["tensors"].recv("x").values.tolist() == [1, 2]
    assert old["step"].advance(2).step == 3
    assert (old["barrier"].round, old["barrier"].wait()) == (1, ps.Round(1, [0]))
    old["spread"].push(np.arange(50), np.ones((50, 2)))
    assert (old["spread"].pull(np.arange(50)) == -1).all()

    async def pull():
        async with old["async_client"] as client:
            return await (await client.table("old.dense")).pull()

    assert asyncio.run(pull()).tolist() == [-1, -2]


def test_geo_parameters_keep_their_local_rows(old):
    old["geo"].push([3, 4], np.ones((2, 2)))
    assert old["geo"].pull([3, 4]).tolist() == [[-2, -2], [-1, -1]]


def test_results_and_errors(old):
    types = [ps.Round, ps.Progress, ps.Page, ps.Changes, ps.Variable]
    assert [type(result) for result in old["results"]] == types
    assert old["results"][2].values.tolist() == old["pending"].result().tolist() == [[1, 2]]
    for error, name in zip(old["errors"], [*ERRORS.split(), "BarrierTimeout"], strict=True):
        assert (type(error), error.detail, error.code) == (getattr(ps, name), "why", "a_code")
    assert type(old["warning"]) is ps.EpochWarning


def test_a_saved_torch_model_trains(redirect, torch):
    copy = io.BytesIO()
    with zipfile.ZipFile(FOLDER / "model.pt") as saved, zipfile.ZipFile(copy, "w") as archive:
        for name in saved.namelist():
            archive.writestr(name, redirect(saved.read(name)))
    model = torch.load(io.BytesIO(copy.getvalue()), weights_only=False)
    outputs = model({"one": torch.tensor([1]), "bag": torch.tensor([[1, 2]])})
    (outputs["one"] + outputs["bag"]).sum().backward()
    model.step()
    assert model["one"].table.pull([1, 2]).tolist() == [[-2, -2], [-1, -1]]


def test_a_ray_cluster():
    needs_module("ray")
    with pickle.loads((FOLDER / "ray.pickle").read_bytes()) as cluster:
        assert (cluster.client().url, cluster.token) == ("http://127.0.0.1:8000", "a token")
