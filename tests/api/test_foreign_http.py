"""The README's round trip from other people's HTTP clients, and our clients through nginx.

Each program in `programs/` takes four arguments for each request: a URL, a type, "sized" or
"chunked", and a file. It posts the file, writes the answer to FILE.reply, and prints the status.
"""

import asyncio
import itertools
import json
import os
import subprocess

import numpy as np
import pytest
import safetensors.numpy

import paramserver as ps

from ..helpers import BINARY, JSON, ROOT, SUM, ZEROS, document, needs_program
from ..nginx import behind_nginx

PROGRAMS = ROOT / "tests" / "api" / "programs"
# Small enough to arrive with the headers, and large enough for curl's `Expect: 100-continue`.
ROWS = (1, 70_000)
ANY_SIZE = "client_max_body_size 0;"
STREAMING = "proxy_http_version 1.1; proxy_buffering off; proxy_request_buffering off;"


def output(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, timeout=250, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module", params=["java", "go", "node", "curl"])
def program(request, tmp_path_factory):
    path = needs_program(request.param)
    if request.param == "go":
        built = tmp_path_factory.mktemp("go") / "post"
        env = os.environ | {"CGO_ENABLED": "0", "GOTOOLCHAIN": "local", "GOGC": "400"}
        # A first build compiles the standard library, which is quicker without optimizing.
        quickly = ["-gcflags=all=-N -l -dwarf=false", "-ldflags=-w"]
        output(path, "build", *quickly, "-o", built, PROGRAMS / "post.go", env=env)
        return [built]
    return {
        "java": [path, PROGRAMS / "Post.java"],
        "node": [path, PROGRAMS / "post.mjs"],
        "curl": ["bash", PROGRAMS / "post.sh"],
    }[request.param]


def round_trips(program, url, name, folder):
    arguments, pulls = [], []

    def post(path, framing, message, binary=False):
        file = folder / f"request{len(arguments)}"
        text = None if binary else json.dumps(message, default=np.ndarray.tolist)
        file.write_bytes(document(message) if binary else text.encode())
        media_type = (BINARY if binary else JSON)["content-type"]
        arguments.extend([f"{url}/v1/tables{path}", media_type, framing, file])
        return file.with_suffix(".reply")

    ways = list(itertools.product(ROWS, ("sized", "chunked"), (False, True)))
    for number, (rows, framing, binary) in enumerate(ways, 1):
        # Each has its own gradient, so that one left over from another request would show.
        ids, grads = 7 + np.arange(rows), np.tile(np.float32([number, -number]), (rows, 1))
        config = {"name": f"{name}.{number}", "kind": "sparse", "dim": 2, "initializer": ZEROS}
        post("", framing, config | {"optimizer": {"type": "sgd", "lr": 0.5}})
        post(f"/{name}.{number}/push_sparse", framing, {"ids": ids, "grads": grads}, binary)
        reply = post(f"/{name}.{number}/pull_sparse", framing, {"ids": ids}, binary)
        pulls.append((reply, safetensors.numpy.load if binary else json.loads, -0.5 * grads))

    assert output(*program, *arguments).split() == ["201", "200", "200"] * len(ways)
    for reply, load, expected in pulls:
        np.testing.assert_array_equal(load(reply.read_bytes())["values"], expected)


def test_the_round_trip(program, url, name, tmp_path):
    round_trips(program, url, name, tmp_path)


def test_the_round_trip_through_nginx(program, url, name, tmp_path):
    with behind_nginx(url, tmp_path, ANY_SIZE) as proxied:
        round_trips(program, proxied, name, tmp_path)


@pytest.mark.parametrize(
    "directives",
    [
        "",
        STREAMING,
        "charset utf-8; charset_types *;",
        # A filter takes the length away, so that a reply is chunked, or else ended by closing.
        "sub_filter_types *; sub_filter absent-text other-text;",
        "sub_filter_types *; sub_filter absent-text other-text; chunked_transfer_encoding off;",
    ],
    ids=["defaults", "streaming", "charset", "chunked", "closing"],
)
def test_our_clients_through_nginx(url, name, tmp_path, directives):
    ids, grads = np.arange(20_000), np.arange(40_000, dtype=np.float32).reshape(-1, 2)

    async def step(proxied):
        async with ps.AsyncClient(proxied) as client:
            table = await client.table(name)
            await table.push(ids, grads)
            return await table.pull(ids)

    with behind_nginx(url, tmp_path, directives) as proxied, ps.Client(proxied) as client:
        table = client.sparse_table(name, dim=2, optimizer=SUM, initializer=ZEROS)
        table.push(ids, grads)
        np.testing.assert_array_equal(table.pull(ids), grads)
        np.testing.assert_array_equal(asyncio.run(step(proxied)), 2 * grads)
        with pytest.raises(ps.Error) as caught:
            client.table("nowhere")
        assert caught.value.code == "table_not_found"
        with pytest.raises(ps.Error, match="413"):  # nginx takes 1 MB by default
            table.push(np.arange(200_000), np.ones((200_000, 2)))
        assert table.pull(1).tolist() == [4, 6]


@pytest.mark.parametrize("status", [301, 302, 303, 307, 308])
def test_a_redirect_is_named_and_not_followed(url, tmp_path, status):
    with (
        behind_nginx(url, tmp_path, f"return {status} {url}/v1/info;") as proxied,
        pytest.raises(ps.Error, match=f"{status}.*{url}/v1/info"),
        ps.Client(proxied) as client,
    ):
        client.info()
