"""Text keys in place of ids, and tables that keep them."""

import asyncio

import httpx
import numpy as np
import pytest
import safetensors.numpy
import xxhash

import paramserver as ps
from paramserver.app.tables.rows import records
from paramserver.app.tables.rows.keyed import KeyedStore
from paramserver.app.tables.rows.view import RowsView
from paramserver.protocol.text_keys import Keys

from ..helpers import BINARY, SUM, ZEROS, document, refused

PLAIN = {"dim": 1, "optimizer": SUM, "initializer": ZEROS, "namespace": "shop"}
KEPT = PLAIN | {"keep_keys": True}
ODD = ["", "7", "a\0b", "é", "e\u0301", "🍎" * 256, "<script>", 'a"\n\\', "x" * 1024]


def id_of(key, namespace="shop"):
    return xxhash.xxh64_intdigest(key.encode(), xxhash.xxh64_intdigest(namespace.encode()))


def ones(keys):
    return np.ones((len(keys), 1))


def listed(table, limit=None):
    """Each row's value, by its key or else its id."""
    rows, cursor = {}, None
    while True:
        ids, values, cursor = page = table.scan(cursor, limit)
        for id_, key, value in zip(ids.tolist(), page.keys, values[:, 0].tolist(), strict=True):
            assert key is None or id_of(key) == id_
            rows[id_ if key is None else key] = value
        if cursor is None:
            return rows


@pytest.fixture(params=["one server", "cluster", "forwarded"])
def anywhere(request):
    lone = request.param == "one server"
    url = request.getfixturevalue("url") if lone else request.getfixturevalue("peers")[1]
    with ps.Client(url, direct=request.param != "forwarded") as client:
        yield client


def test_the_server_hashes_keys_of_every_length_as_xxhash_does(client, http, name):
    table = client.sparse_table(name, **PLAIN)
    keys = ["".join(chr(33 + (n * 7 + k) % 90) for k in range(n)) for n in range(1, 130)] + ODD
    values = [[n] for n in range(len(keys))]
    http.post(f"/v1/tables/{name}/push_sparse", json={"keys": keys, "grads": values})
    assert table.pull([id_of(key) for key in keys]).tolist() == values
    assert table.pull(keys=keys).tolist() == values
    assert table.scan().keys is None
    assert "keys" not in table.inspect(keys=keys)


def test_every_operation_takes_keys_and_gives_them_back(anywhere, name):
    table = anywhere.sparse_table(name, **KEPT)
    table.push(keys=ODD + ODD[:2], grads=ones(ODD + ODD[:2]))
    table.assign(keys=["set", "set"], values=[[4], [5]])
    table.push([3, id_of("late")], [[3], [1]])
    expected = dict.fromkeys(ODD, 1) | {"": 2, "7": 2, "set": 5, 3: 3}
    assert listed(table, 4) == expected | {id_of("late"): 1}

    cursor = table.changes("latest").cursor
    table.push(keys=["late", "é"], offsets=[0, 2], weights=[2, 3], grads=[[1]])
    table.push([id_of("set")], [[1]])
    assert table.delete(keys=["7", "absent"]) == 1
    ids, _, deleted, _, _ = changes = table.changes(cursor)
    assert dict(zip(changes.keys, ids, strict=True)) == {k: id_of(k) for k in ("late", "é", "set")}
    assert deleted.tolist() == [id_of("7")]

    assert table.pull(keys=[["late", "é"], ["set", "7"]]).tolist() == [[[3], [4]], [[6], [0]]]
    bags = table.pull(keys=["late", "é", "set"], offsets=[0, 2, 3], combiner="mean")
    assert bags.tolist() == [[3.5], [6]]
    assert table.inspect(keys=[*ODD[:1:-1], "absent"])["keys"] == ODD[:1:-1]
    assert table.inspect([3, id_of("set")])["keys"] == [None, "set"]
    assert table.inspect([4])["keys"] == []

    page, twin = table.scan(), anywhere.sparse_table(f"{name}.twin", **KEPT)
    twin.assign(page.ids, page.values, keys=page.keys)
    assert listed(twin) == listed(table)


def test_a_group_hashes_each_table_in_its_own_namespace(anywhere, name):
    configs = KEPT, KEPT | {"namespace": "other", "keep_keys": False}, KEPT
    tables = [anywhere.sparse_table(f"{name}.{n}", **config) for n, config in enumerate(configs)]
    with anywhere.batch() as batch:
        for table in tables:
            batch.push(table, keys=["a", "b"], grads=[[1], [2]])
    group = {"tables": [table.name for table in tables], "lengths": [1, 2, 1]}
    body = group | {"keys": ["c", "a", "d", "e"], "offsets": [0, 1, 3, 4], "grads": [[3], [4], [5]]}
    url = f"{anywhere.url}/v1/tables/{name}.0"
    assert httpx.post(f"{url}/push_sparse", json=body, trust_env=False).status_code == 200
    assert listed(tables[0]) == {"a": 1, "b": 2, "c": 3}
    assert tables[1].pull([id_of(key, "other") for key in "abd"]).tolist() == [[5], [2], [4]]
    assert listed(tables[2]) == {"a": 1, "b": 2, "e": 5}
    assert sorted(httpx.post(f"{url}/scan", json={}, trust_env=False).json()["keys"]) == [*"abc"]


def test_the_async_client_and_a_geo_table_take_keys(url, name):
    async def main():
        async with ps.AsyncClient(url) as client:
            table = await client.sparse_table(name, **KEPT)
            await table.push(keys=["a"], grads=[[2]])
            return (await table.pull(keys="a")).tolist(), (await table.scan()).keys

    assert asyncio.run(main()) == ([2], ["a"])
    with ps.Client(url) as client:
        table = client.geo_table(f"{name}.geo", dim=1, workers=1, namespace="shop", keep_keys=True)
        table.push(keys=["a"], grads=[[2]])
        assert [*listed(table)] == ["a"]


def test_keys_travel_as_two_tensors(client, http, name):
    client.sparse_table(name, **KEPT)

    def push(data, lengths):
        tensors = {
            "key_bytes": np.frombuffer(data, np.uint8),
            "key_lengths": np.array(lengths, np.int32),
            "grads": np.ones((len(lengths), 1), np.float32),
        }
        return http.post(
            f"/v1/tables/{name}/push_sparse", content=document(tensors), headers=BINARY
        )

    assert push("é".encode() * 2, [2, 2]).status_code == 200
    for data, lengths in ("é".encode(), [1, 1]), (b"\xff", [1]), (b"ab", [1]), (b"a", [3, -2]):
        assert push(data, lengths).status_code in (400, 422)
    accept = {"accept": BINARY["content-type"]}
    page = safetensors.numpy.load(
        http.post(f"/v1/tables/{name}/scan", json={}, headers=accept).content
    )
    assert (page["key_bytes"].tobytes(), page["key_lengths"].tolist()) == ("é".encode(), [2])
    assert page["values"].tolist() == [[2]]


@pytest.mark.parametrize(
    ("fields", "mention"),
    [
        ({"keys": ["é" * 513]}, "1,024"),
        ({"keys": [7]}, "send a string"),
        ({"keys": "apple"}, "list of strings"),
        ({"keys": [None]}, "null"),
        ({"keys": ["a", "b"]}, "1 rows for 2"),
        ({"keys": ["a"], "ids": [1, 2]}, "1 keys for 2 ids"),
        ({"keys": ["a"], "ids": [1]}, "does not hash"),
        ({}, "`keys`"),
    ],
)
def test_bad_keys_are_refused(client, http, name, fields, mention):
    table = client.sparse_table(name, **KEPT)
    reply = http.post(f"/v1/tables/{name}/push_sparse", json={"grads": [[1]], **fields})
    refused(reply, 422, "invalid_input", mention)
    assert table.stats()["version"] == 0


@pytest.mark.parametrize("keys", [["x" * 1025], [7], [b"a"], [None], ["\ud800"]])
def test_the_client_refuses_what_is_not_a_key(client, name, keys):
    with pytest.raises(ps.InvalidInput, match="key 0"):
        client.sparse_table(name, **KEPT).pull(keys=keys)


def test_a_key_comes_with_admission_and_goes_with_eviction(client, name):
    policies = {"admission": {"type": "count", "threshold": 2}, "eviction": {"max_rows": 2}}
    table = client.sparse_table(name, **KEPT, **policies)
    for keys in "abc", "a", "b", "c":
        table.push(keys=[*keys], grads=ones(keys))
    assert listed(table).keys() == {"b", "c"}
    table.assign([id_of("a")], [[1]])  # in a record that had a key
    table.assign([5], [[1]])
    assert listed(table).keys() == {id_of("a"), 5}


def test_patch_and_copy_keep_or_drop_keys(anywhere, name):
    table = anywhere.sparse_table(name, **PLAIN)
    table.push(keys=["early"], grads=[[1]])
    table.update(keep_keys=True)
    table.push(keys=ODD, grads=ones(ODD))
    table.update(dtype="bfloat16", shards=3)
    expected = dict.fromkeys([id_of("early"), *ODD], 1)
    assert listed(table) == listed(table.copy(f"{name}.wide", dim=2)) == expected
    with pytest.raises(ps.InvalidInput, match="namespace"):
        table.copy(f"{name}.other", namespace="other")
    with pytest.raises(ps.Error, match="namespace"):
        table.update(namespace="other")
    table.update(keep_keys=False)
    assert table.scan().keys is None
    table.update(keep_keys=True)
    assert listed(table) == dict.fromkeys(map(id_of, ["early", *ODD]), 1)


def test_a_key_costs_at_most_its_bytes_and_24(client, name):
    plain, kept = client.sparse_table(name, **PLAIN), client.sparse_table(f"{name}.kept", **KEPT)
    keys = []
    for length in 9, 201, 17:  # None fits the place of an earlier one.
        old, keys = keys, [f"{n:0{length}}" for n in range(5000)]
        for table in plain, kept:
            table.delete(keys=old)
            table.push(keys=keys, grads=ones(keys))
        assert length < (kept.stats()["bytes"] - plain.stats()["bytes"]) / len(keys) <= length + 24
    assert listed(kept) == dict.fromkeys(keys, 1)


def test_keys_count_against_max_memory():
    with ps.local(max_memory=2_000_000) as client:
        table, keys = client.sparse_table("kept", **KEPT), [f"{n:01000}" for n in range(3000)]
        client.sparse_table("plain", **PLAIN).push(keys=keys, grads=ones(keys))
        table.push([id_of(key) for key in keys], ones(keys))
        table.push(keys=keys[:1000], grads=ones(keys[:1000]))
        with pytest.raises(ps.Error, match="max-memory"):
            table.push(keys=keys, grads=ones(keys))
        table.push(keys=keys[:1000], grads=ones(keys[:1000]))  # These add nothing.
        table.delete(keys=keys[:1000])
        table.push(keys=keys[1000:2000], grads=ones(keys[:1000]))
        assert listed(table) == dict.fromkeys(keys[1000:2000], 2) | {
            id_of(k): 1 for k in keys[2000:]
        }


def test_long_keys_fit_the_limits_of_requests_and_replies():
    with ps.local(max_reply_size=100_000, max_body_size=100_000) as client:
        table, keys = client.sparse_table("kept", **KEPT), [f"{n:01000}" for n in range(300)]
        table.assign(keys=keys, values=ones(keys))
        assert table.pull(keys=keys).sum() == 300
        assert len(table.scan(limit=300).ids) < 100
        assert listed(table, 300) == dict.fromkeys(keys, 1)


@pytest.mark.parametrize("seed", range(3))
def test_a_store_and_its_view_agree_with_dicts(seed, monkeypatch):
    monkeypatch.setattr(records, "_BLOCK_BYTES", 1024)  # so that keys lie across blocks
    random, store, model = np.random.default_rng(seed), KeyedStore({}), {}
    for step in range(60):
        if step == 30:
            view = RowsView(store, "rows", {"id": "ids", "stamp": "stamps"}, 0)
            at_cut = dict(model)
        ids = np.unique(random.integers(0, 300, 60)).astype(np.uint64)
        rows, _, new = store.find(ids)
        if step % 3 == 2:
            store.remove(rows[rows >= 0])
            model = {id_: key for id_, key in model.items() if id_ not in ids}
            assert store._heap.unused <= 4096
            continue
        rows[new] = store.add(ids[new], stamp=1)
        lengths = random.integers(-20, 20 + 8 * step, len(ids))
        keys = [None if n < 0 else (f"{step}.{n}," * n)[:n] for n in lengths]
        store.set_keys(rows, Keys.of(keys))
        for id_, key in zip(ids.tolist(), keys, strict=True):
            model[id_] = key if model.get(id_) is None else model[id_]
        rows = store.find(np.array([*model], np.uint64))[0]
        assert store.keys(rows).tolist() == [*model.values()]
        assert store.key_bytes == sum(-(-len(key or "") // 8) * 8 for key in model.values())
    seen = {}
    while (part := view.next_part()) is not None:
        seen |= zip(part["ids"].tolist(), part["keys"].tolist(), strict=True)
    assert seen == at_cut
