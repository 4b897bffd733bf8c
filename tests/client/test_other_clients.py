"""The TypeScript client, curl, the test vectors, and the Python client installed by itself."""

import copy
import json
import os
import shutil
import subprocess
import sys
import tomllib

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import paramserver as ps
from paramserver.protocol import layout, wire

from ..helpers import ROOT, missing, needs_program

TYPESCRIPT = ROOT / "clients" / "typescript"
VECTORS = json.loads((ROOT / "clients" / "vectors.json").read_text())


def output(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, timeout=150, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def node():
    if not (TYPESCRIPT / "node_modules").exists():
        missing("`npm ci` in clients/typescript")
    output(needs_program("npx"), "--no-install", "tsc", cwd=TYPESCRIPT)
    return needs_program("node")


def test_the_typescript_client(node, url, peers):
    files = sorted(TYPESCRIPT.glob("dist/test/*.test.js"))
    for server in (url, peers[1]):
        report = output(node, "--test", *files, env=os.environ | {"PARAMSERVER_URL": server})
        assert "pass 20" in report


def test_typescript_reads_from_a_replica(node, client, url, name):
    table = client.sparse_table(name, dim=1, optimizer={"type": "sgd"})
    table.assign(keys=["pear"], values=[[127]])
    script = """
        import { Client } from "./dist/src/index.js";
        const [url, name] = process.argv.slice(1), pear = { keys: ["pear"] };
        const client = new Client(url), table = await client.openSparse(name);
        const { role, lag_seconds } = await client.info();
        const refusal = await table.push(pear, [1]).catch((error) => error.code);
        const rows = [...(await table.pull(pear))];
        console.log(JSON.stringify([role, lag_seconds > 0, table.config.dtype, refusal, rows]));
    """
    with ps.local(follow=url, follow_tables=name, follow_dtype="int8") as replica:
        told = output(node, "--input-type=module", "-e", script, replica.url, name, cwd=TYPESCRIPT)
    assert json.loads(told) == ["replica", True, "int8", "read_only", [127]]


def test_typescript_prefetches_from_disk(node, tmp_path):
    script = """
        import { Client } from "./dist/src/index.js";
        const client = new Client(process.argv[1]), storage = { type: "disk", memory: "64KiB" };
        const config = { dim: 16, optimizer: { type: "sum" }, storage };
        const table = await client.sparseTable("items", config);
        const keys = Array.from({ length: 10_000 }, (_, n) => `key ${n}`);
        for (let n = 0; n < keys.length; n += 500) {
            await table.assign({ keys: keys.slice(n, n + 500) }, new Float32Array(500 * 16));
        }
        const hitRate = async () => (await client.describe("items")).stats.hit_rate;
        await table.pull({ keys: ["key 999"] });
        const rates = [await hitRate()];
        await table.prefetch({ keys: keys.slice(0, 50) });
        await client.batch(table.prefetchCall({ keys: keys.slice(50, 100) }));
        for (const first of [0, 50]) {
            const before = await hitRate();
            for (let n = first; n < first + 50 && (await hitRate()) <= before; n++) {
                await new Promise((resolve) => setTimeout(resolve, 5 * (n - first)));
                await table.pull({ keys: [keys[n]] });
            }
            rates.push(await hitRate());
        }
        console.log(JSON.stringify(rates));
    """
    with ps.local(data_dir=tmp_path) as client:
        told = output(node, "--input-type=module", "-e", script, client.url, cwd=TYPESCRIPT)
    cold, after_the_call, after_the_batch = json.loads(told)
    assert 0 == cold < after_the_call < after_the_batch


def test_python_typescript_and_curl_give_the_same_rows(node, client, url, name):
    random = np.random.default_rng(0)
    ids = np.append(ps.hash_ids(["a", "é", "a"], "k"), np.uint64([0, 2**64 - 1]))
    steps = random.normal(size=(3, 5, 2)).astype(np.float32).tolist()
    config = {"dim": 2, "optimizer": {"type": "adam"}, "initializer": {"type": "normal", "seed": 1}}
    tables = {
        way: client.sparse_table(f"{name}.{way}", **config)
        for way in ("py", "curl", "binary", "json")
    }
    for grads in steps:
        tables["py"].push(ids, grads)
        body = json.dumps({"ids": ids.tolist(), "grads": grads})
        path = f"{url}/v1/tables/{name}.curl/push_sparse"
        output(needs_program("curl"), "--fail", "--noproxy", "*", "--json", body, path)
    script = f"""
        import {{ Client, hashIds }} from "./dist/src/index.js";
        const ids = [...hashIds(["a", "é", "a"], "k"), 0, -1n];
        for (const encoding of ["binary", "json"]) {{
            const client = new Client("{url}", {{ encoding }});
            const table = await client.sparseTable(`{name}.${{encoding}}`, {json.dumps(config)});
            for (const grads of {steps}) await table.push(ids, grads.flat());
        }}"""
    output(node, "--input-type=module", "--eval", script, cwd=TYPESCRIPT)
    for table in tables.values():
        assert table.stats()["rows"] == 4
        assert_array_equal(table.pull(ids), tables["py"].pull(ids))


def test_the_vectors_of_ids():
    assert VECTORS["hashes"][0]["id"] == str(0xEF46DB3751D8E999)  # XXH64's own, of no bytes
    for vector in VECTORS["hashes"]:
        assert ps.hash_ids(vector["key"], vector["namespace"]) == int(vector["id"])
    for vector in VECTORS["slots"]:
        assert layout.owners(np.uint64([vector["id"]]), 3) == vector["rank_of_3"]


@pytest.mark.parametrize("vector", VECTORS["documents"], ids=lambda vector: vector["about"])
def test_the_vectors_of_documents(vector):
    message = copy.deepcopy(vector["fields"])
    for tensor in vector["tensors"]:
        number, _, field = tensor["name"].rpartition(".")
        array = np.array(tensor["values"], wire.DTYPES[tensor["dtype"]]).reshape(tensor["shape"])
        (message["ops"][int(number)] if number else message)[field] = array
    assert b"".join(wire.encode(message)).hex() == vector["aligned"]
    for written in (vector["aligned"], vector["reference"]):
        np.testing.assert_equal(wire.decode(bytes.fromhex(written)), message)


def test_the_python_client_installs_by_itself(url, name, tmp_path):
    uv = os.environ.get("UV") or needs_program("uv")
    source = shutil.copytree(ROOT / "clients" / "python", tmp_path / "source")
    output(uv, "venv", "--python", sys.executable, tmp_path / "env")
    python = tmp_path / "env" / "bin" / "python"
    output(uv, "pip", "install", "--python", python, source, cwd=tmp_path)
    script = f"""if True:
        import importlib.util, paramserver as ps
        assert not any(map(importlib.util.find_spec, ["fastapi", "numba", "pydantic", "app"]))
        assert importlib.util.find_spec("paramserver.torch")
        table = ps.Client("{url}").dense_table("{name}", size=1, optimizer={{"type": "sum"}})
        table.push([2])
        print(table.pull())
        try:
            ps.local().__enter__()
        except ps.Error as error:
            print(error)"""
    assert output(python, "-c", script, cwd=tmp_path).startswith(
        "[2.]\nonly the client is installed"
    )

    whole, alone = (
        tomllib.loads((folder / "pyproject.toml").read_text())["project"]
        for folder in (ROOT, source)
    )
    assert alone["version"] == whole["version"]
    assert set(alone["dependencies"]) <= set(whole["dependencies"])
