"""Text keys and narrow rows in files, which are read here with other people's libraries."""

import json
import os

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import safetensors.numpy
import xxhash

import paramserver as ps
from paramserver.app.interchange import keys as key_files
from paramserver.app.interchange.spill import spill_file

from ..helpers import SUM, forked_local, run

SUFFIXES = ["safetensors", "npz", "parquet"]
KEYS = ["", "007", "a b", 'line\n"two",', "[x],", "nul\0", "\ufeff🍐", "\x1b[2J\x9b", "é" * 512]


def exported(path):
    """Each row's weights by its key, or by its id if it has none."""
    if path.suffix == ".parquet":
        table = pq.read_table(path)
        assert table.schema.field("values").type.value_type == pa.float32()
        rows = [row for row in table.to_pylist() if not row.get("deleted")]
        return by_key(*([row[name] for row in rows] for name in ("ids", "keys", "values")))
    arrays = dict(np.load(path)) if path.suffix == ".npz" else safetensors.numpy.load_file(path)
    assert arrays["values"].dtype == np.float32
    return by_key(arrays["ids"], json.loads(arrays["keys"].tobytes()), arrays["values"])


def by_key(ids, keys, values):
    rows = zip(ids, keys, np.asarray(values).tolist(), strict=True)
    return {int(id_) if key is None else key: row for id_, key, row in rows}


def held(table):
    page = table.scan()
    return by_key(page.ids, page.keys, page.values)


@pytest.fixture
def command(url):
    def command(*arguments, fails=False):
        result = run(*arguments, "--url", url)
        assert result.returncode == fails, result.stderr
        assert "Traceback" not in result.stderr
        return result.stderr if fails else result.stdout

    return command


@pytest.fixture
def keyed(client, name):
    return client.sparse_table(name, dim=2, optimizer=SUM, keep_keys=True, namespace="shop")


@pytest.mark.parametrize(
    ("suffix", "dtype"), list(zip(SUFFIXES, ["int8", "bfloat16", "float16"], strict=True))
)
def test_an_export_and_its_changes_come_back(client, command, name, tmp_path, suffix, dtype):
    whole, delta, quiet = (tmp_path / f"{stem}.{suffix}" for stem in ("whole", "delta", "quiet"))
    config = {"keep_keys": True, "namespace": "shop", "dtype": dtype}
    table = client.sparse_table(name, dim=2, optimizer=SUM, **config)
    expected = {key: [127, n] for n, key in enumerate(KEYS)}  # which every type holds exactly
    table.assign(keys=KEYS, values=list(expected.values()))
    table.assign([7], [[127, -1]])
    command("export", whole, "--table", name)
    assert exported(whole) == expected | {7: [127, -1]}

    table.delete(keys=["007"])
    table.assign(keys=["new"], values=[[3, 127]])
    command("export", delta, "--table", name, "--since", whole)
    assert exported(delta) == {"new": [3, 127]}
    command("export", quiet, "--table", name, "--since", delta)
    assert exported(quiet) == {}

    for file in (whole, delta, quiet):
        command("import", file, "--table", f"{name}.copy")
    copy = client.table(f"{name}.copy")
    assert held(copy) == held(table)
    assert config.items() <= copy.config.items()


def test_keys_from_a_clusters_checkpoint_and_its_delta(name, tmp_path):
    with forked_local(servers=2, checkpoint_dir=tmp_path) as client:
        table = client.sparse_table(name, dim=1, optimizer=SUM, keep_keys=True, dtype="bfloat16")
        client.sparse_table("plain", dim=1, optimizer=SUM).assign(keys=["a"], values=[[1]])
        expected = {key: [n] for n, key in enumerate(KEYS)}
        table.assign(keys=KEYS, values=list(expected.values()))
        table.assign([7, ps.hash_ids("late")], [[70], [80]])
        client.save_checkpoint("whole")
        table.delete(keys=["007"])
        table.push(keys=["late"], grads=[[1]])
        client.save_checkpoint("delta", base="whole")
    del expected["007"]
    expected |= {7: [70], "late": [81]}
    checkpoint = ps.read_checkpoint(tmp_path / "delta")
    saved = checkpoint[name]
    assert by_key(saved.ids, saved.keys, saved.values) == expected
    assert checkpoint["plain"].keys is None
    for file in (tmp_path / f"saved.{suffix}" for suffix in SUFFIXES):
        done = run("export", file, "--table", name, "--checkpoint", tmp_path / "delta")
        assert done.returncode == 0, done.stderr
        assert exported(file) == expected


def test_keys_that_straddle_the_blocks_of_a_file(monkeypatch):
    monkeypatch.setattr(key_files, "_BLOCK_BYTES", 7)
    with spill_file() as gathered:
        writer = key_files.KeyWriter(gathered)
        for some in ([], KEYS, [None], KEYS[::-1]):
            writer.append(some)
        writer.close()
        assert list(key_files.stream(gathered.arrays()["keys"])) == [*KEYS, None, *KEYS[::-1]]


def test_a_key_column(client, command, name, tmp_path):
    keys, values = ["007", "7", " 7", "007"], np.float32([[1, 2], [3, 4], [5, 6], [7, 8]])
    pq.write_table(pa.table({"sku": keys, "v": values.tolist()}), tmp_path / "a.parquet")
    np.savez(tmp_path / "a.npz", sku=keys, v=values)
    text = np.frombuffer(json.dumps(keys).encode(), np.uint8)
    safetensors.numpy.save_file({"sku": text, "v": values}, tmp_path / "a.safetensors")
    for suffix in SUFFIXES:
        arguments = "import", tmp_path / f"a.{suffix}", "--table", f"{name}.{suffix}"
        assert "Repeated keys" in command(*arguments, "--key-column", "sku", "--dtype", "float16")
        table = client.table(f"{name}.{suffix}")
        assert held(table) == {"007": [7, 8], "7": [3, 4], " 7": [5, 6]}
        assert table.pull([xxhash.xxh64_intdigest(b"7")]).tolist() == [[3, 4]]
        assert table.config["dtype"] == "float16"
    again = *arguments, "--key-column", "sku", "--dtype"
    command(*again, "float16")
    assert "exists with the dtype 'float16'" in command(*again, "int8", fails=True)
    assert "--key-column" in command(*arguments, fails=True)


@pytest.mark.parametrize(
    "text",
    [
        'sku,d0,d1\n007,1,2\nNA,3,4\n"a,""b""\r\n",5,6\n',
        '\ufeff\r\n;d0;d1;sku\r\n0;1;2;007\r\n;;;\r\n1;3;4;NA\r\n2;5;6;"a,""b""\r\n"',
        'd, sku\n"[1, 2]", 007\n[3. 4.], NA\n"[5,6]", "a,""b""\r\n"\n',
    ],
)
def test_keys_in_csv_stay_text(command, keyed, tmp_path, text):
    (file := tmp_path / "a.csv").write_bytes(text.encode())
    command("import", file, "--table", keyed.name, "--key-column=sku", "--value-column=d*")
    assert held(keyed) == {"007": [1, 2], "NA": [3, 4], 'a,"b"\r\n': [5, 6]}


@pytest.mark.parametrize(
    ("text", "mention"),
    [
        ("a,1,2\n", "no column 'k'"),
        ("k,x,y\na,1,2\nb,c,3,4\n", "line 3 has 4 cells"),
        ("k;x;y\na;1,5;2\n", "'1,5'"),
        ("k,x,y\n,1,2\n", "line 2 has no key"),
        ('k,x,y\na,1,2\n"b,3,4\n', "not valid CSV after line 2"),
        (",k,x\n0,a,1\n", "'' does not name one column"),
        ("k,x\na,[1 2]\nb,[3]\n", "line 3 has 1 weights"),
    ],
)
def test_bad_csv_changes_nothing(command, keyed, tmp_path, text, mention):
    (file := tmp_path / "a.csv").write_text(text)
    chosen = "--key-column=k", "--value-column=*"
    assert mention in command("import", file, "--table", keyed.name, *chosen, fails=True)
    assert held(keyed) == {}


@pytest.mark.parametrize(
    ("keys", "mention"),
    [
        (["a", None], "is empty in row 1"),
        (["a", "x" * 1025], "over 1,024 bytes in row 1"),
        ([b"a", b"\xff"], "not UTF-8 in row 1"),
        ([1.0, 2.0], "1.0, which is not text"),
    ],
)
def test_a_bad_key_changes_nothing(command, keyed, tmp_path, keys, mention):
    pq.write_table(pa.table({"k": keys, "v": [[1, 2], [3, 4]]}), file := tmp_path / "a.parquet")
    assert mention in command("import", file, "--table", keyed.name, "--key-column=k", fails=True)
    assert held(keyed) == {}


def test_keys_are_hashed_in_the_namespace_of_their_new_table(client, command, keyed, tmp_path):
    file, other = tmp_path / "a.npz", client.sparse_table(f"{keyed.name}.b", dim=2, optimizer=SUM)
    keyed.assign(keys=["pear"], values=[[1, 2]])
    command("export", file, "--table", keyed.name)
    assert "has no `keep_keys`" in command("import", file, "--table", other.name)
    assert other.scan().ids.tolist() == [xxhash.xxh64_intdigest(b"pear")]

    keyed.assign([5], [[3, 4]])
    command("export", file, "--table", keyed.name)
    assert "cannot be hashed again" in command("import", file, "--table", other.name, fails=True)


def test_word_vectors_come_back_with_the_same_bits(client, command, keyed, tmp_path):
    words = ["007", "1e5", "naïve", "no\xa0break", "a\u2028b", "%s", "🍐"]
    keyed.assign(keys=words, values=np.random.default_rng(0).normal(size=(len(words), 2)))
    command("export", file := tmp_path / "words.vec", "--table", keyed.name)
    header, *lines = (line.split(b" ") for line in file.read_bytes().splitlines())
    assert header == [b"7", b"2"]
    assert {word.decode(): np.float32(row).tolist() for word, *row in lines} == held(keyed)
    command("import", file, "--table", f"{keyed.name}.copy")
    assert held(client.table(f"{keyed.name}.copy")) == held(keyed)


@pytest.mark.parametrize("key", ["a b", "a 1 2\nforged", "", None])
def test_word_vectors_refuse_what_would_be_read_as_another_key(command, keyed, tmp_path, key):
    keyed.assign(**({"ids": [7]} if key is None else {"keys": [key]}), values=[[1, 2]])
    told = command("export", tmp_path / "words.txt", "--table", keyed.name, fails=True)
    assert ("id 7 has no key" if key is None else repr(key)) in told
    assert list(tmp_path.iterdir()) == []


def test_the_terminal_gets_keys_as_text(command, keyed):
    keyed.assign(keys=KEYS, values=np.ones((len(KEYS), 2)))
    for key in ("\x1b[2J\x9b", "[x],", ""):
        asked = "inspect", keyed.name, "--key", key
        plain, as_json = command(*asked), command(*asked, "--json")
        assert repr(key) in plain
        assert json.loads(as_json)["key"] == key
        assert not {"\x1b", "\x9b"} & set(plain + as_json)


def test_inspect_hashes_in_the_tables_namespace_unless_one_is_given(command, keyed):
    ids = [ps.hash_ids("pear", namespace).item() for namespace in ("shop", "", "other")]
    keyed.assign(np.uint64(ids), np.ones((3, 2)))
    for id_, flags in zip(ids, [[], ["--namespace="], ["--namespace=other"]], strict=True):
        row = command("inspect", keyed.name, "--key=pear", "--json", *flags)
        assert json.loads(row)["id"] == str(id_)


def test_a_key_that_the_terminal_cannot_encode(url, keyed):
    keyed.assign(keys=["🍐"], values=[[1, 2]])
    env = os.environ | {"PYTHONIOENCODING": "cp1252"}
    assert r"'\U0001f350'" in run("inspect", keyed.name, "--key=🍐", "--url", url, env=env).stdout


def test_copy_and_tables_know_the_type_and_the_keys(client, command, keyed):
    keyed.assign(keys=["pear"], values=[[127, 2]])
    command("copy", keyed.name, narrow := f"{keyed.name}.narrow", "--dtype", "int8")
    command("copy", keyed.name, bare := f"{keyed.name}.bare", "--no-keep-keys")
    assert held(client.table(narrow)) == {"pear": [127, 2]}
    assert client.table(bare).scan().keys is None
    lines = {line.split()[0]: line for line in command("tables").splitlines() if line.strip()}
    assert "int8, keeps keys" in lines[narrow]
    assert "keeps keys" not in lines[bare]


def test_an_export_from_a_replica(client, command, url, keyed, tmp_path):
    keyed.assign(keys=["pear"], values=[[127, 2]])
    with ps.local(follow=url, follow_tables=keyed.name, follow_dtype="int8") as replica:
        assert f"a replica of {url}, up to" in run("tables", "--url", replica.url).stdout
        done = run(
            "export", file := tmp_path / "a.npz", "--table", keyed.name, "--url", replica.url
        )
        assert done.returncode == 0, done.stderr
    command("import", file, "--table", f"{keyed.name}.copy")
    copy = client.table(f"{keyed.name}.copy")
    assert held(copy) == {"pear": [127, 2]}
    assert copy.config["optimizer"]["type"] == "sgd"
