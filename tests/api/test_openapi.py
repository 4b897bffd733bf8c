"""The OpenAPI document is complete, its examples work, and what it allows breaks nothing."""

import os
import re
import subprocess
import sys

import httpx
import pytest

import paramserver as ps
from paramserver.app.tables.operation import OPERATIONS

from ..helpers import refused

NEED_A_STANDBY = ("/v1/switchover", "/v1/digests")
RESIZE = "/v1/resize"  # The server calls the URLs in its body, so a test may name only its own.

JSON = "application/json"
# A made-up name would get no further than a 404.
AIMED_AT_REAL_TABLES = "".join(
    f'[[operations]]\ninclude-operation-id = "{op}"\n'
    f'parameters."path.name" = "{each.example_table}"\n'
    for op, each in OPERATIONS.items()
)


def test_docs_need_no_other_host(http):
    page = http.get("/docs").text
    assets = re.findall(r'(?:src|href)="([^"]+)"', page)
    assert len(assets) >= 2
    assert all("//" not in asset and http.get(asset).status_code == 200 for asset in assets)


def test_openapi_has_each_operation_and_no_loose_reference(http):
    reply = http.get("/openapi.json")
    schemas = reply.json()["components"]["schemas"]
    assert set(re.findall(r'"#/components/schemas/([^"]+)"', reply.text)) <= set(schemas)
    assert "/v1/tables/{name}/push_sparse" in reply.json()["paths"]
    assert schemas["PushSparse"]["required"] == ["grads"]
    assert {"ids", "keys"} <= schemas["PushSparse"]["properties"].keys()
    assert not any(
        {"done", "counted"} & each.get("properties", {}).keys() for each in schemas.values()
    )


@pytest.fixture
def fresh(tmp_path):
    with (
        ps.local(data_dir=tmp_path / "data", max_memory="256MiB") as client,
        httpx.Client(base_url=client.url, trust_env=False) as http,
    ):
        yield http


def send_examples(http):
    """In the order of /docs. Of the creates, the first, then those that a route asks for."""
    document, sent = http.get("/openapi.json").json(), []
    paths, sections = document["paths"], [tag["name"] for tag in document["tags"]]
    routes = [(method, path, route) for path in paths for method, route in paths[path].items()]
    routes.sort(key=lambda each: sections.index(each[2]["tags"][0]))
    creates = paths["/v1/tables"]["post"]["requestBody"]["content"][JSON]["examples"]
    unused = set(list(creates)[1:])
    for method, path, route in routes:
        query = {}
        for parameter in route.get("parameters", ()):
            if parameter["in"] == "path":
                path = path.format(name=parameter["example"])
            elif parameter.get("required"):
                query[parameter["name"]] = parameter["example"]
            for table in re.findall(r"first create `(\w+)`", parameter.get("description", "")):
                http.post("/v1/tables", json=creates[table]["value"]).raise_for_status()
                unused.discard(table)
        content = route.get("requestBody", {}).get("content", {}).get(JSON, {})
        body = first(content["examples"]) if "examples" in content else content.get("example")
        if path == RESIZE and body:
            body = {"peers": [str(http.base_url)]}
        reply = http.request(method, path, json=body, params=query)
        if path in NEED_A_STANDBY:
            refused(reply, 409, "no_standby")
        else:
            assert reply.is_success, (method, path, reply.text)
        sent.append(route["operationId"])
    assert not unused
    return sent


def first(examples):
    return next(iter(examples.values()))["value"]


def test_every_example_works_and_schemathesis_finds_no_fault(fresh, tmp_path):
    """For a long run, set SCHEMATHESIS_EXAMPLES."""
    assert set(send_examples(fresh)) > set(OPERATIONS)
    fresh.post("/v1/checkpoints", json={"name": "epoch-3"}).raise_for_status()
    fresh.patch("/v1/tables/round", json={"timeout": 0.05}).raise_for_status()
    (tmp_path / "schemathesis.toml").write_text(AIMED_AT_REAL_TABLES)
    options = [
        f"--max-examples={os.environ.get('SCHEMATHESIS_EXAMPLES', 8)}",
        "--checks=not_a_server_error,response_schema_conformance",
        "--phases=examples,fuzzing",
        f"--exclude-path={RESIZE}",
        "--seed=1",
        "--request-timeout=20",
        "--suppress-health-check=all",
    ]
    command = [sys.executable, "-m", "schemathesis.cli", "run", f"{fresh.base_url}/openapi.json"]
    done = subprocess.run([*command, *options], capture_output=True, text=True, cwd=tmp_path)
    print(done.stdout)
    assert done.returncode == 0, done.stdout + done.stderr
    answered = re.findall(r'_count{route="(\w+)",status="200"} (\S+)', fresh.get("/metrics").text)
    print(answered)
    assert len([op for op, count in answered if op in OPERATIONS and float(count) > 2]) > 10
