"""openapi-python-client turns the OpenAPI document into a complete client that works."""

import importlib
import io
import json
import re
import subprocess

import httpx
import numpy as np
import pytest

import paramserver as ps
from paramserver.app.tables.operation import OPERATIONS
from paramserver.app.tables.optimizers import OPTIMIZERS

from ..helpers import document, needs_program

JSON = "application/json"
# The generator knows no binary type but this one.
OVERRIDES = {"application/x-safetensors": "application/octet-stream"}


class Generated:
    def __init__(self, package, url):
        self.package, self.models = package, importlib.import_module(f"{package}.models")
        self.client = importlib.import_module(package).Client(url, httpx_args={"trust_env": False})
        self.document = self.client.get_httpx_client().get("/openapi.json").json()

    def endpoint(self, tag, operation_id):
        name = re.sub("_+", "_", operation_id)
        return importlib.import_module(f"{self.package}.api.{tag}.{name}")

    def call(self, tag, operation_id, *path, **arguments):
        endpoint = self.endpoint(tag, operation_id)
        return endpoint.sync_detailed(*path, client=self.client, **arguments)

    def config(self, fields):
        kind = fields["kind"].title().replace("_", "")
        return getattr(self.models, f"{kind}Config").from_dict(fields)

    def create(self, config):
        return self.call("tables", "create_table_v1_tables_post", body=config)


@pytest.fixture(params=["plain", "with_binary"])
def generated(request, tmp_path, monkeypatch):
    package = f"generated_{request.param}"
    overrides = OVERRIDES if request.param == "with_binary" else {}
    config = {"post_hooks": [], "content_type_overrides": overrides}
    (tmp_path / "config.json").write_text(json.dumps(config))
    command = [needs_program("openapi-python-client"), "generate", "--meta=none"]
    command += ["--path=openapi.json", "--config=config.json", f"--output-path={package}"]
    command += ["--fail-on-warning"] if overrides else []
    with ps.local(checkpoint_dir=tmp_path / "checkpoints") as server:
        text = httpx.get(f"{server.url}/openapi.json", trust_env=False).text
        (tmp_path / "openapi.json").write_text(text)
        done = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
        assert done.returncode == 0, done.stdout + done.stderr
        monkeypatch.syspath_prepend(tmp_path)
        made = Generated(package, server.url)
        yield made
        made.client.get_httpx_client().close()


def test_the_generated_client(generated):
    round_trip(generated)
    every_route(generated)
    every_optimizer(generated)


def round_trip(generated):
    models, call = generated.models, generated.call
    fields = {"optimizer": models.SGD(lr=0.5), "initializer": models.Constant(value=0)}
    for config in (
        models.SparseConfig(name="rows", dim=2, **fields),
        models.DenseConfig(name="weights", size=2, **fields),
    ):
        first, again = generated.create(config), generated.create(config)
        assert (first.status_code, again.status_code) == (201, 200)
        assert first.parsed["config"] == again.parsed["config"]
    assert generated.create(models.TensorConfig(name="rows")).parsed.code == "config_conflict"

    for _ in range(2):
        push = models.PushSparse(ids=[7], grads=[[1, -1]])
        call("operations", "push_sparse", "rows", body=push, idempotency_key="generated:1")
    pulled = call("operations", "pull_sparse", "rows", body=models.PullSparse(ids=[7]))
    assert pulled.parsed.values == [[-0.5, 0.5]]
    call("operations", "push_dense", "weights", body=models.PushDense(grads=[2, 4]))
    assert call("operations", "pull_dense", "weights").parsed.values == [-1, -2]

    if generated.package.endswith("binary"):
        file = importlib.import_module(f"{generated.package}.types").File
        generated.client.get_httpx_client().headers["accept"] = JSON  # It parses nothing else.
        body = file(io.BytesIO(document({"grads": np.float32([2, 4])})))
        pushed = call("operations", "push_dense", "weights", body=body)
        assert pushed.status_code == 200
        assert call("operations", "pull_dense", "weights").parsed.values == [-2, -4]


def every_optimizer(generated):
    """The generated classes spell their defaults out, and those must be the server's own."""
    http, models = generated.client.get_httpx_client(), generated.models
    for name, optimizer in OPTIMIZERS.classes.items():
        if optimizer.__name__ not in generated.document["components"]["schemas"]:
            continue  # Another test has registered it, in this process only.
        bare = {"name": name, "kind": "sparse", "dim": 3, "optimizer": {"type": name}}
        http.post("/v1/tables", json=bare).raise_for_status()
        config = models.SparseConfig(
            name=name, dim=3, optimizer=getattr(models, optimizer.__name__)()
        )
        assert generated.create(config).status_code == 200


def every_route(generated):
    """With the document's examples, each as the generated class of its body."""
    paths = generated.document["paths"]
    examples = paths["/v1/tables"]["post"]["requestBody"]["content"][JSON]["examples"]
    for example in examples.values():
        assert generated.create(generated.config(example["value"])).status_code == 201

    routes = [(method, route) for path in paths for method, route in paths[path].items()]
    called = set()
    for _, route in sorted(routes, key=lambda each: each[0] == "delete"):
        tag, operation_id = route["tags"][0], route["operationId"]
        if operation_id.startswith("create_table"):
            continue
        required = [each for each in route.get("parameters", ()) if each.get("required")]
        names = [each["example"] for each in required if each["in"] == "path"]
        arguments = {each["name"]: each["example"] for each in required if each["in"] == "query"}
        if "requestBody" in route:
            hint = generated.endpoint(tag, operation_id).sync_detailed.__annotations__["body"]
            example = route["requestBody"]["content"][JSON]["example"]
            if tag == "resizing":  # The server calls these URLs, so name only its own.
                example = {"peers": [str(generated.client.get_httpx_client().base_url)]}
            # A config is one of several classes, among which the caller chooses.
            is_config = "kind" in example
            body = (generated.config if is_config else hint.__args__[0].from_dict)(example)
            assert type(body) in hint.__args__, operation_id
            arguments["body"] = body
        response = generated.call(tag, operation_id, *names, **arguments)
        if operation_id.startswith(("switchover", "digests")):
            assert response.parsed.code == "no_standby"
            continue
        assert response.status_code in (200, 201), (operation_id, response.content)
        assert not isinstance(response.parsed, generated.models.Problem | None), operation_id
        called.add(operation_id)
    assert called > set(OPERATIONS)
