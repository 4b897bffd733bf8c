"""Exports are read here with other people's libraries, never with ours."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import safetensors.numpy
from numpy.testing import assert_array_equal

import paramserver as ps

from ..helpers import SUM, run

SUFFIXES = ["safetensors", "npz", "parquet"]
IDS = np.uint64([0, 5, 2**53 + 1, 2**64 - 1])


def read(path):
    if path.suffix == ".safetensors":
        return safetensors.numpy.load_file(path)
    if path.suffix == ".npz":
        with np.load(path) as archive:
            return dict(archive)
    columns = pq.read_table(path).to_pydict()
    gone = np.array(columns.get("deleted", [False] * len(columns["values"])), bool)
    ids = np.array(columns.get("ids", range(len(gone))), np.uint64)
    return {"ids": ids[~gone], "values": np.float32(columns["values"])[~gone], "deleted": ids[gone]}


def rows(ids, values, *_):
    return dict(zip(ids.tolist(), values.tolist(), strict=True))


@pytest.fixture
def command(url):
    def succeed(*arguments):
        result = run(*arguments, "--url", url)
        assert result.returncode == 0, result.stderr
        return result.stdout

    return succeed


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_whole_then_changes(client, command, name, tmp_path, suffix):
    whole, delta, quiet = (tmp_path / f"{stem}.{suffix}" for stem in ("whole", "delta", "quiet"))
    table = client.sparse_table(name, dim=3, optimizer={"type": "adam", "lr": 0.5})
    table.push(IDS, np.ones((4, 3)))
    command("export", whole, "--table", name)
    assert rows(read(whole)["ids"], read(whole)["values"]) == rows(*table.scan())

    table.push([5, 6], np.ones((2, 3)))
    table.delete([2**64 - 1])
    command("export", delta, "--table", name, "--since", whole)
    changed = read(delta)
    assert (sorted(changed["ids"]), changed["deleted"].tolist()) == ([5, 6], [2**64 - 1])
    assert "0 rows and 0 deletions" in command("export", quiet, "--table", name, "--since", delta)

    for file in (whole, delta, quiet):
        command("import", file, "--table", f"{name}.copy")
    copy = client.table(f"{name}.copy")
    assert rows(*copy.scan()) == rows(*table.scan())
    assert copy.config["optimizer"] == table.config["optimizer"]


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_a_dense_table(client, command, name, tmp_path, suffix):
    shapes, file = [{"name": "w", "shape": [2, 3]}], tmp_path / f"dense.{suffix}"
    table = client.dense_table(name, shapes=shapes, optimizer=SUM, initializer={"type": "normal"})
    command("export", file, "--table", name)
    assert_array_equal(read(file)["values"], table.pull())
    command("import", file, "--table", f"{name}.copy")
    assert_array_equal(client.table(f"{name}.copy").pull("w"), table.pull("w"))


def test_files_that_other_programs_wrote(client, command, name, tmp_path):
    ids, values = np.int32([-1, 7]), np.float64([[0.5, 1], [2, 3]])
    np.savez_compressed(tmp_path / "a.npz", ids=ids, values=np.asfortranarray(values))
    safetensors.numpy.save_file(
        {"ids": ids, "values": np.float16(values)}, tmp_path / "a.safetensors"
    )
    pq.write_table(pa.table({"ids": ids, "values": values.tolist()}), tmp_path / "a.parquet")
    for suffix in SUFFIXES:
        table = f"{name}.{suffix}"
        command(
            "import", tmp_path / f"a.{suffix}", "--table", table, "--optimizer", "adam", "--lr", 2
        )
        assert rows(*client.table(table).scan()) == {2**64 - 1: [0.5, 1], 7: [2, 3]}
        assert client.table(table).config["optimizer"]["lr"] == 2


@pytest.mark.parametrize(
    ("file", "write", "mention"),
    [
        ("a.npz", lambda p: np.savez(p, ids=[1, 9], values=[[1], [np.nan]]), "id 9"),
        ("a.npz", lambda p: np.savez(p, ids=[1.0], values=[[1]]), "integers"),
        ("a.npz", lambda p: np.savez(p, ids=[1, 2], values=[[1]]), "2 ids"),
        ("a.npz", lambda p: np.savez(p, weights=[[1]]), "['weights']"),
        ("a.npz", lambda p: np.savez(p, values=np.array([{}])), "allow_pickle"),
        ("a.npz", lambda p: p.write_text("text"), "zip"),
        (
            "a.safetensors",
            lambda p: p.write_bytes(safetensors.numpy.save({"values": np.ones(9)})[:-1]),
            "ends at",
        ),
        (
            "a.parquet",
            lambda p: pq.write_table(pa.table({"ids": [1, 2], "values": [[1.0], []]}), p),
            "row 1",
        ),
        ("a.parquet", lambda p: p.write_text("not really parquet"), "Parquet"),
        ("a.csv", lambda p: p.touch(), ".parquet"),
        ("a.npz", lambda p: None, "No such file"),
    ],
)
def test_a_bad_file_is_named_and_creates_no_table(
    client, url, name, tmp_path, file, write, mention
):
    write(tmp_path / file)
    result = run("import", tmp_path / file, "--table", name, "--url", url)
    assert (result.returncode, "Traceback" in result.stderr) == (1, False)
    assert file in result.stderr
    assert mention in result.stderr
    with pytest.raises(ps.NotFound):
        client.table(name)
