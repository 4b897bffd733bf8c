"""JSON and safetensors mean the same. The safetensors package is the reference."""

import json
import re
import socket

import numpy as np
import pytest
import safetensors.numpy
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

import paramserver as ps
from paramserver.protocol import wire

from ..helpers import BINARY, JSON, SUM, ZEROS, document, refused


def bits(values):
    return np.array(values, np.float32).view(np.uint32)


def fields_of(body):
    header = json.loads(body[8 : 8 + int.from_bytes(body[:8], "little")])
    return json.loads(header["__metadata__"]["fields"])


def test_both_encodings_carry_the_same_bits(client, http, name):
    patterns = np.random.default_rng(0).integers(0, 2**32, 40_000, dtype=np.uint32)
    # Negative zero, a denormal, and the float whose shortest decimal rounds wrongly via a double.
    patterns[:4] = [0x80000000, 1, 0x15AE43FD, 0x95AE43FD]
    values = patterns.view(np.float32)
    values = values[np.abs(values) <= 1e15]
    for part in (values, values[4:]):
        table = client.dense_table(f"{name}.{len(part)}", size=len(part), optimizer=SUM)
        path = f"/v1/tables/{table.name}"
        http.post(f"{path}/push_dense_param", json={"values": part.tolist()}).raise_for_status()
        assert_array_equal(bits(table.pull()), bits(part))
        assert_array_equal(bits(http.post(f"{path}/pull_dense").json()["values"]), bits(part))


def test_training_gives_the_same_bits_either_way(client, http, name):
    config = {"dim": 5, "optimizer": {"type": "adam"}, "initializer": {"type": "normal", "seed": 1}}
    binary, text = (client.sparse_table(f"{name}.{n}", **config) for n in range(2))
    random = np.random.default_rng(0)
    for _ in range(5):
        ids, grads = random.integers(-20, 20, 30), random.normal(size=(30, 5))
        binary.push(ids, grads)
        body = {"ids": ids.tolist(), "grads": grads.tolist()}
        http.post(f"/v1/tables/{text.name}/push_sparse", json=body).raise_for_status()
    assert_array_equal(bits(binary.pull(range(-20, 20))), bits(text.pull(range(-20, 20))))


@pytest.mark.parametrize("padding", [0, 1, 3])
def test_the_reference_package_writes_and_reads_a_batch(client, http, name, padding):
    client.sparse_table(name, dim=2, optimizer=SUM, initializer=ZEROS)
    tensors = {"0.ids": np.int64([-1]), "0.grads": np.float32([[1, 2]])}
    tensors["1.ids"] = np.uint64([5, 2**64 - 1])
    ops = [{"table": name, "op": "push_sparse"}, {"table": name, "op": "pull_sparse"}]
    body = document(tensors, ops=ops)
    size = int.from_bytes(body[:8], "little")
    misaligned = (size + padding).to_bytes(8, "little") + body[8 : 8 + size] + b" " * padding
    reply = http.post("/v1/batch", content=misaligned + body[8 + size :], headers=BINARY).content
    assert safetensors.numpy.load(reply)["1.values"].tolist() == [[0, 0], [1, 2]]
    assert len(fields_of(reply)["results"]) == 2
    assert (8 + int.from_bytes(reply[:8], "little")) % 64 == 0


@pytest.mark.parametrize(
    ("sent", "accept", "expected"),
    [
        (JSON, "*/*", JSON),
        (BINARY, "*/*", BINARY),
        (BINARY, "application/json", JSON),
        (BINARY, "application/json, text/plain, */*", JSON),
        (JSON, "application/json;q=0.5, application/x-safetensors", BINARY),
    ],
)
def test_the_reply_follows_accept(client, http, name, sent, accept, expected):
    client.dense_table(name, size=1, optimizer=SUM)
    body = b"{}" if sent is JSON else document({})
    headers = sent | {"accept": accept}
    reply = http.post(f"/v1/tables/{name}/pull_dense", content=body, headers=headers)
    assert reply.headers["content-type"] == expected["content-type"]


def test_chunked_and_large_bodies_share_a_connection(client, http, name):
    table = client.dense_table(name, size=300_000, optimizer=SUM)
    body, path = document({"grads": np.ones(300_000, np.float32)}), f"/v1/tables/{name}/push_dense"
    for content in (body, iter([body[:5], body[5:]]), body):
        http.post(path, content=content, headers=BINARY).raise_for_status()
        refused(http.post(path, content=body), 415, "unsupported_media_type", "Content-Type")
    assert (table.pull() == 3).all()


GOOD = document({"ids": np.uint64([1, 2]), "0.grads": np.ones((2, 2), np.float32)}, ops=[{}])
json_values = st.recursive(
    st.none() | st.booleans() | st.integers(-1, 2**64) | st.sampled_from(["F32", "U64", "{}"]),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(st.sampled_from(["dtype", "shape", "data_offsets", "fields"]), inner)
    ),
)


def decodes_or_explains(body):
    try:
        return isinstance(wire.decode(body), dict)
    except wire.WireError as error:
        return bool(str(error))


@given(st.integers(0, len(GOOD) - 1), st.integers(0, 255))
def test_a_damaged_document_never_crashes_the_decoder(position, byte):
    assert decodes_or_explains(GOOD[:position] + bytes([byte]) + GOOD[position + 1 :])
    with pytest.raises(wire.WireError):
        wire.decode(GOOD[:position])


@given(st.dictionaries(st.sampled_from(["ids", "0.x", "².x", "__metadata__"]), json_values))
def test_a_strange_header_never_crashes_the_decoder(header):
    text = json.dumps(header).encode()
    assert decodes_or_explains(len(text).to_bytes(8, "little") + text)


def rounded(values, bits):
    """To the nearest number with so many bits of significand, ties to even."""
    fractions, exponents = np.frexp(np.float64(values))
    return np.ldexp(np.rint(fractions * 2**bits), exponents - bits)


@pytest.mark.parametrize(("precision", "bits"), [("float16", 11), ("bfloat16", 8)])
@pytest.mark.parametrize("route", ["alone", "direct", "forwarded"])
def test_half_precision_rounds_only_what_travels(url, peers, name, precision, bits, route):
    target, ids = url if route == "alone" else peers[0], np.arange(50)
    grads = np.random.default_rng(0).uniform(0.1, 100, (2, 50, 3)).astype(np.float32)
    config = {"optimizer": {"type": "sum"}, "initializer": {"type": "constant"}}
    with ps.Client(target, precision=precision, direct=route != "forwarded") as client:
        rows, tower = (
            client.sparse_table(name, dim=3, **config),
            client.dense_table(f"{name}.w", size=3, **config),
        )
        rows.push(ids, grads[0])
        with client.batch() as batch:
            batch.push(rows, ids, grads[1])
            pulled = batch.pull(rows, ids)
        stored = rounded(grads, bits).sum(axis=0).astype(np.float32)
        assert pulled.result().dtype == np.float32
        np.testing.assert_array_equal(pulled.result(), rounded(stored, bits))
        np.testing.assert_array_equal(rows.inspect(ids)["values"], stored)
        tower.push([2**20] * 3)  # beyond float16
        assert tower.pull().tolist() == [2**20] * 3
        with pytest.raises(ps.InvalidInput, match="nan"):
            tower.push([0, 0, np.nan])


def test_pipelined_requests_are_answered_in_order(client, url, name):
    client.dense_table(name, size=1, optimizer={"type": "sum"})
    head = f"POST /v1/tables/{name}/{{}} HTTP/1.1\r\nhost: localhost\r\n"
    push = (
        head.format("push_dense") + "content-type: application/json\r\ncontent-length: 14\r\n\r\n"
    )
    pair = push + '{"grads": [1]}' + head.format("pull_dense")
    with socket.create_connection(("127.0.0.1", int(url.rpartition(":")[2])), 20) as connection:
        connection.sendall(f"{pair}\r\n{pair}connection: close\r\n\r\n".encode())
        replies = b"".join(iter(lambda: connection.recv(4096), b""))
    assert replies.count(b"HTTP/1.1 200") == 4
    assert re.findall(rb'"values":\[(.*?)\]', replies) == [b"1.0", b"2.0"]
