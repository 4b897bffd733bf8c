"""Reading checkpoints with no server, from Python and with `export --checkpoint`."""

import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
from safetensors.numpy import load_file

import paramserver as ps
from paramserver.transport.processes import free_port

from ..helpers import ROOT, SUM, forked_local, needs_module, run
from .file_servers import PASSWORD
from .test_checkpoint_locations import serving, url_of

FIXTURES = ROOT / "tests/compatibility/fixtures"
DIM, SIZE = 3, 300_000


def as_dict(ids, values):
    assert len(set(ids.tolist())) == len(ids)
    return dict(zip(ids.tolist(), values.tolist(), strict=True))


@pytest.fixture(scope="module", params=[1, 3], ids=["one server", "three servers"])
def chain(request, tmp_path_factory):
    """Four checkpoints, each built on the one before, and what each should hold."""
    folder, random = tmp_path_factory.mktemp("saved"), np.random.default_rng(0)
    pool, rows, expected = random.integers(0, 2**64, 300, np.uint64), {}, []
    with forked_local(servers=request.param, checkpoint_dir=folder) as client:
        client.global_step("steps", schedule={"type": "exponential", "gamma": 0.5})
        adam = {"optimizer": {"type": "adam"}, "global_step": "steps"}
        items = client.sparse_table("items", dim=DIM, **adam)
        tower = client.dense_table("tower", size=SIZE, **adam)
        client.sparse_table("empty", dim=2, optimizer=SUM)
        for number in range(4):
            gone, ids = (random.choice(pool, count, replace=False) for count in (80, 150))
            values = random.normal(size=(len(ids), DIM)).astype(np.float32)
            items.delete(gone)
            items.assign(ids, values)
            items.delete(ids[:10])
            rows = {id_: row for id_, row in rows.items() if id_ not in {*gone, *ids}}
            rows |= as_dict(ids[10:], values[10:])
            if number % 2 == 0:  # So every other delta has no files for these.
                tower.assign(weights := random.normal(size=SIZE).astype(np.float32))
                client.tensor_table("notes").send(f"n{number}", [number])
            base = f"c{number - 1}" if number else None
            client.save_checkpoint(f"c{number}", base=base, meta={"number": number})
            expected.append((rows, weights))
        configs = {each.name: each.config for each in client.tables()}
    return folder, expected, configs


def test_it_follows_deltas_and_joins_shares(chain):
    folder, expected, configs = chain
    for number, (rows, weights) in enumerate(expected):
        saved = ps.read_checkpoint(folder / f"c{number}")
        assert saved.meta == {"number": number}
        assert {name: table.config for name, table in saved.items()} == configs
        assert saved["items"].ids.tolist() == sorted(rows)
        assert as_dict(saved["items"].ids, saved["items"].values) == rows
        assert saved["items"].keys is None
        assert np.array_equal(saved["tower"].values, weights)
        assert (saved["tower"].ids, saved["steps"].values) == (None, None)
        assert saved["empty"].values.shape == (0, 2)
        notes = {name: values.tolist() for name, values in saved["notes"].values.items()}
        assert notes == {f"n{n}": [n] for n in range(0, number + 1, 2)}
        assert "other" not in saved


def test_an_export_has_the_same_and_can_be_imported(chain, tmp_path):
    folder, expected, configs = chain
    rows, weights = expected[-1]
    for table, suffix in [("items", "safetensors"), ("tower", "npz"), ("empty", "npz")]:
        file = tmp_path / f"{table}.{suffix}"
        done = run("export", file, "--table", table, "--checkpoint", folder / "c3")
        assert done.returncode == 0, done.stderr
    assert as_dict(**load_file(tmp_path / "items.safetensors")) == rows
    with np.load(tmp_path / "tower.npz") as tower, np.load(tmp_path / "empty.npz") as empty:
        assert np.array_equal(tower["values"], weights)
        assert empty["values"].shape == (0, 2)
    with ps.local() as client:
        run("import", tmp_path / "items.safetensors", "--table", "items", "--url", client.url)
        assert client.table("items").config == configs["items"]
        assert client.table("steps").config == configs["steps"]
        assert client.table("items").pull(np.uint64(list(rows))).tolist() == list(rows.values())


@pytest.mark.parametrize("servers", [1, 2])
def test_a_delta_after_tables_were_changed(tmp_path, servers):
    first, second = {"name": "first", "shape": [3]}, {"name": "second", "shape": [2]}
    with forked_local(servers=servers, checkpoint_dir=tmp_path) as client:
        items = client.sparse_table("items", dim=1, optimizer=SUM)
        tower = client.dense_table("tower", shapes=[first], optimizer=SUM)
        items.assign([1, 2, 3], [[1], [2], [3]])
        tower.assign([1, 2, 3])
        client.save_checkpoint("before")
        items.delete([2])
        items.update(optimizer={"type": "adam"})
        tower.update(shapes=[second, first])
        client.save_checkpoint("after", base="before")
    saved = ps.read_checkpoint(tmp_path / "after")
    assert saved["items"].config["optimizer"]["type"] == "adam"
    assert as_dict(saved["items"].ids, saved["items"].values) == {1: [1], 3: [3]}
    assert saved["tower"].values.tolist() == [0, 0, 1, 2, 3]


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize(
    ("path", "key"),
    [
        ("data/checkpoints/full", "full"),
        ("data/checkpoints/delta", "delta"),
        ("cluster/checkpoints/delta", "resharded"),
    ],
)
def test_stored_formats(version, path, key):
    folder = FIXTURES / f"format{version}"
    expected = json.loads((folder / "expected.json").read_text())[key]
    saved = ps.read_checkpoint(folder / path)
    assert saved.keys() == expected.keys()
    for name in ("clicks", "geo", "plain", "rows", "tower"):
        assert saved[name].values.tolist() == expected[name]["values"]
        assert name == "tower" or saved[name].ids.tolist() == expected[name]["ids"]
    assert saved["variables"].values["v1"].tolist() == expected["variables"]["v1"]


DAMAGE = {
    "gone": lambda path: path.unlink(),
    "emptied": lambda path: path.write_bytes(b""),
    "cut short": lambda path: path.write_bytes(path.read_bytes()[:-9]),
    "one bit": lambda path: path.write_bytes(flipped(path.read_bytes())),
    "line ends": lambda path: path.write_bytes(path.read_bytes().replace(b"\n", b"\r\n") + b"\r\n"),
}


def flipped(content):
    return content[:-40] + bytes([content[-40] ^ 1]) + content[-39:]


@pytest.mark.parametrize("damage", DAMAGE)
def test_damage_to_a_base_is_named_and_spares_other_tables(chain, tmp_path, damage):
    folder = shutil.copytree(chain[0], tmp_path / "copy")
    manifest = max((folder / "c0").rglob("manifest.json"))
    part = manifest.with_name(
        json.loads(manifest.read_text())["tables"]["items"]["files"][0]["name"]
    )
    DAMAGE[damage](part)
    saved = ps.read_checkpoint(folder / "c2")
    assert np.array_equal(saved["tower"].values, chain[1][2][1])
    with pytest.raises(ps.Error, match=str(part.relative_to(folder))) as caught:
        saved["items"].values  # noqa: B018
    assert caught.value.code == "damaged_checkpoint"
    done = run("export", tmp_path / "x.npz", "--table", "items", "--checkpoint", folder / "c2")
    assert (done.returncode, done.stderr.strip()) == (1, f"error: {caught.value}")
    assert list(tmp_path.iterdir()) == [folder]

    DAMAGE[damage](manifest)
    with pytest.raises(ps.Error, match=str(manifest.relative_to(folder))):
        ps.read_checkpoint(folder / "c2")["tower"].values  # noqa: B018


def test_wrong_paths_and_options_say_what_to_give(tmp_path):
    folder = FIXTURES / "format2/cluster/checkpoints"
    with pytest.raises(ps.NotFound, match="checkpoints in it are full, delta"):
        ps.read_checkpoint(folder)
    with pytest.raises(ps.NotFound, match="checkpoints beside it are full, delta"):
        ps.read_checkpoint(folder / "ful")
    with pytest.raises(ps.NotFound, match="is not a checkpoint"):
        ps.read_checkpoint(folder / "full/manifest.json")
    with pytest.raises(ps.InvalidInput, match="one server's share"):
        ps.read_checkpoint(folder / "full/server-0")
    with pytest.raises(ps.InvalidInput, match="end the URL with a checkpoint's name"):
        ps.read_checkpoint("memory://bucket/")
    for options, message in [
        (["--table", "row"], "has no table 'row'; it has clicks, geo"),
        (["--table", "round"], "is a barrier table"),
        (["--table", "rows", "--since", "earlier.npz"], "cannot go with --checkpoint"),
    ]:
        done = run("export", tmp_path / "x.npz", "--checkpoint", folder / "full", *options)
        assert done.returncode == 1
        assert message in done.stderr


def test_a_url_is_read_and_its_password_is_never_shown(tmp_path):
    shutil.copytree(FIXTURES / "format2/cluster/checkpoints", tmp_path / "jobs/ctr")
    on_disk, url = (
        ps.read_checkpoint(tmp_path / "jobs/ctr/delta"),
        url_of("ftp", port := free_port()),
    )
    script = "import sys, paramserver as ps; print(ps.read_checkpoint(sys.argv[1])['rows'].values)"

    def read(name):
        command = [sys.executable, "-c", script, f"{url}/{name}"]
        return subprocess.run(command, capture_output=True, text=True)

    with serving("ftp", port, tmp_path):
        assert read("delta/").stdout == f"{on_disk['rows'].values}\n"
        missing = read("other").stderr
    assert "'other' is not a checkpoint" in missing
    assert PASSWORD not in missing


def test_importing_the_client_does_not_import_the_server():
    script = "import sys, paramserver; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert "paramserver._offline" in loaded
    assert not {"paramserver.app", "fsspec", "numba", "pydantic"} & set(loaded)


PEAK = """
import atexit, pathlib
from paramserver.app.cli import main
atexit.register(lambda: print(pathlib.Path("/proc/self/status").read_text().split("VmHWM:")[1]))
main()
"""


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    folder = tmp_path_factory.mktemp("large")
    with ps.local(checkpoint_dir=folder) as client:
        for name, chunks in [("small", 4), ("large", 12)]:
            table = client.sparse_table(name, dim=1024, optimizer=SUM)
            for ids in np.arange(chunks * 8192).reshape(chunks, -1):  # of 32 MiB each
                table.assign(ids, np.repeat(np.float32(ids)[:, None], 1024, 1))
        client.save_checkpoint("saved")
    yield folder / "saved"
    shutil.rmtree(folder)


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
@pytest.mark.parametrize("suffix", ["safetensors", "npz", "parquet"])
def test_an_exports_memory_does_not_grow_with_the_table(large, tmp_path, suffix):
    if suffix == "parquet":
        needs_module("pyarrow")
    file, peaks = tmp_path / f"out.{suffix}", []
    for table in ("small", "large"):
        command = [sys.executable, "-c", PEAK, "export", file, "--table", table]
        output = subprocess.check_output([*command, "--checkpoint", large], text=True)
        peaks.append(int(output.splitlines()[1].split()[0]) * 1024)
    assert "wrote 98,304 rows" in output
    file.unlink()
    assert peaks[1] - peaks[0] < 100 << 20  # The table is larger by 256 MiB.
