"""Exports are read here with other people's libraries, never with ours."""

import json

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
def test_changes_over_a_whole_export_get_a_warning(client, command, url, name, tmp_path, suffix):
    whole, delta = tmp_path / f"whole.{suffix}", tmp_path / f"delta.{suffix}"
    table = client.sparse_table(name, dim=1, optimizer=SUM)
    table.push([1, 2], [[1], [2]])
    command("export", whole, "--table", name)
    command("export", delta, "--table", name, "--since", whole)
    table.push([3], [[3]])
    for file in (whole, delta):
        done = run("export", file, "--table", name, "--since", file, "--url", url)
        assert ("held the whole table" in done.stderr) == (file is whole)
        assert read(file)["ids"].tolist() == [3]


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
        ("a.npz", lambda p: np.savez(p, weights=[[1]], b=[1.0]), "--tensor"),
        ("a.npz", lambda p: np.savez(p, values=np.array([{}])), "allow_pickle"),
        ("a.npz", lambda p: p.write_text("text"), "zip"),
        (
            "a.safetensors",
            lambda p: p.write_bytes(safetensors.numpy.save({"values": np.ones(9)})[:-1]),
            "cut short",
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


def test_options_choose_the_part_and_the_choice_is_reported(client, command, name, tmp_path):
    tensors = {"w": np.float16([[1, 2], [3, 4], [5, 6]]), "keys": np.int64([8, 9, 8])}
    safetensors.numpy.save_file(tensors | {"bias": np.ones(2)}, file := tmp_path / "a.safetensors")
    said = command("import", file, "--table", name, "--tensor", "w", "--id-tensor", "keys")
    assert rows(*client.table(name).scan()) == {8: [5, 6], 9: [3, 4]}
    assert "Repeated ids kept their last row" in said

    pq.write_table(pa.table({"sku": [9], "x": [7], "y": [0.5]}), file := tmp_path / "a.parquet")
    said = command(
        "import", file, "--table", name, "--id-column=sku", "--value-column=y", "--value-column=x"
    )
    assert rows(*client.table(name).scan()) == {8: [5, 6], 9: [0.5, 7]}
    assert "The ids are column 'sku'" in said


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_the_whole_config_reaches_another_server(client, command, name, tmp_path, suffix):
    named = [client.barrier(f"{name}.{n}", workers=n, timeout=7) for n in (2, 3)]
    schedule = {"type": "exponential", "gamma": 0.5}
    named.append(client.global_step(f"{name}.step", schedule=schedule, barrier=named[1].name))
    table = client.sparse_table(
        name,
        dim=2,
        optimizer={"type": "adam", "lr": 0.5},
        padding_id=2**63,
        shards=3,
        admission={"type": "count", "threshold": 5},
        eviction={"max_rows": 100},
        mode="sync",
        reduce="sum",
        barrier=named[0].name,
        global_step=named[2].name,
    )
    table.assign(IDS, np.ones((4, 2)))
    command("export", file := tmp_path / f"a.{suffix}", "--table", name)
    with ps.local() as other:
        assert run("import", file, "--table", name, "--url", other.url).returncode == 0
        configs = {each.name: each.config for each in other.tables()}
        assert configs == {each.name: each.config for each in [table, *named]}
        assert rows(*other.table(name).scan()) == rows(*table.scan())


def test_a_geo_table_stays_one(client, command, name, tmp_path):
    table = client.geo_table(name, dim=2, workers=3)
    table.assign([1], [[2, 3]])
    command("export", tmp_path / "a.npz", "--table", name)
    command("import", tmp_path / "a.npz", "--table", f"{name}.copy")
    copy = client.table(f"{name}.copy")
    assert (copy.config | {"name": name}, rows(*copy.scan())) == (table.config, {1: [2, 3]})


def test_an_export_without_its_barriers_config_becomes_async(client, command, name, tmp_path):
    about = {"format": 1, "config": {"mode": "sync", "barrier": f"{name}.gone", "shards": 3}}
    np.savez(tmp_path / "a.npz", ids=[1], values=[[2.0]], paramserver=json.dumps(about))
    assert "left out: barrier, mode" in command("import", tmp_path / "a.npz", "--table", name)
    assert [client.table(name).config[field] for field in ("mode", "shards")] == ["async", 3]


def test_an_import_that_stops_halfway_says_how_far_it_got(tmp_path):
    np.save(file := tmp_path / "a.npy", np.ones((16_000, 1024), np.float16))
    with ps.local(max_memory="48MiB") as client:
        kept = client.sparse_table("kept", dim=1024, optimizer=SUM)
        new, old = (run("import", file, "--table", n, "--url", client.url) for n in ("new", "kept"))
        assert (new.returncode, old.returncode) == (1, 1)
        assert "of 16,000 rows" in new.stderr
        assert "'new' was dropped again" in new.stderr
        assert [table.name for table in client.tables()] == ["kept"]
        assert 0 < kept.stats()["rows"] < 16_000
        assert f"stopped after {kept.stats()['rows']:,} of 16,000 rows" in old.stderr
