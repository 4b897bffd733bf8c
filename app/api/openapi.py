"""The OpenAPI document's bodies, derived from the operations and configs themselves."""

import json
from typing import Any, NotRequired, get_args, get_origin

from fastapi import FastAPI
from pydantic import BaseModel, TypeAdapter, create_model
from pydantic.json_schema import models_json_schema

from paramserver.protocol.wire import JSON, SAFETENSORS

from ..tables.base import KINDS
from ..tables.model import Name
from ..tables.operation import OPERATIONS, Operation
from . import problems

Schema = dict[str, Any]

_REF = "#/components/schemas/{model}"
_BINARY = {"schema": {"type": "string", "format": "binary", "contentMediaType": SAFETENSORS}}
_RETRY_KEY = {
    "name": "Idempotency-Key",
    "in": "header",
    "description": "`<client>:<n>`. A write resent with the same key is applied once.",
    "schema": {"type": "string", "pattern": "^[A-Za-z0-9]{1,128}:[0-9]{1,18}$"},
}
_INTRODUCTION = """\
paramserver keeps a model's weights in **tables**. Trainers **pull** weights and **push** gradients,
and the server applies the optimizer. A sparse table holds embeddings: a row for each 64-bit id.

### First steps

Open a route, press **Try it out**, then **Execute**. Each is filled in with an example.

1. `POST /v1/tables` creates the sparse table `items`.
2. `push_sparse` sends a gradient for id 7.
3. `pull_sparse` reads that row back. The [dashboard](.) now shows the table.

The examples work from the top of this page to the bottom. Those that need a table other than
`items` say so. If the server has a token, press **Authorize** first.

### Good to know

- In JSON, send an id above 2^53 as a string.
- For speed, send and accept `application/x-safetensors` in place of JSON.
- A refused request changes nothing. Its reply has a `code`, and a `detail` that says what to do.
"""
_SECTIONS = {
    "tables": "Start here: create a table, then list, change or drop it.",
    "operations": "Read and train the tables.",
    "checkpoints": "Save and load every table. Start the server with `--checkpoint-dir` for these.",
    "standbys": "See each rank's copies. To switch or compare them, the rank needs a standby.",
    "resizing": "Add or remove servers. Start new ones with `--spare`, and list their real URLs.",
    "service": "Health, limits, metrics, and ids for text keys.",
}
_FIRST_TABLE = "items"
_FIRST_OPERATIONS = ("push_sparse", "pull_sparse", "batch")
# The route that drops a table comes before the operations, which need all the others.
_SPARE_TABLE = "spare"


class Problem(BaseModel):
    title: str
    status: int
    code: str
    detail: str


def of_operation(operation: type[Operation[Any]]) -> Schema:
    reply = _ref(f"{operation.__name__}Reply")
    extra = _body(_ref(operation.__name__), operation.example, operation.writes)
    extra["parameters"].append(_name(operation.example_table))
    return extra | {
        "responses": {"200": {"content": {JSON: {"schema": reply}, SAFETENSORS: _BINARY}}}
    }


def of_batch() -> Schema:
    entry = {
        "type": "object",
        "description": "A table, an operation, and that operation's fields.",
        "required": ["table", "op"],
        "properties": {"table": {"type": "string"}, "op": {"enum": list(OPERATIONS)}},
    }
    ops = {"type": "array", "items": entry}
    example = {"ops": [{"table": "items", "op": "pull_sparse", "ids": [7]}]}
    return _body({"type": "object", "required": ["ops"], "properties": {"ops": ops}}, example)


def of_create() -> Schema:
    extra = _body({"anyOf": [_ref(config.__name__) for config in KINDS.classes.values()]}, {})
    content = extra["requestBody"]["content"][JSON]
    del content["example"]
    configs = {
        name: {"name": name, "kind": kind, **fields}
        for kind, config in KINDS.classes.items()
        for name, fields in config.examples.items()
    }
    configs[_SPARE_TABLE] = configs[_FIRST_TABLE] | {"name": _SPARE_TABLE}
    content["examples"] = {
        name: {"summary": f"{name}: a {configs[name]['kind']} table", "value": configs[name]}
        for name in sorted(configs, key=lambda name: name != _FIRST_TABLE)
    }
    existing = {"description": "It exists, with this config", "content": {JSON: {"schema": {}}}}
    return extra | {"responses": {"200": existing}}


def of_bodiless_write() -> Schema:
    return {"parameters": [_RETRY_KEY]}


def of_patch() -> Schema:
    return _body({"type": "object"}, {"optimizer": {"lr": 0.01}})


def of_declare() -> Schema:
    configs = {"anyOf": [_ref(config.__name__) for config in KINDS.classes.values()]}
    example = KINDS.classes["sparse"].examples[_FIRST_TABLE]
    return _body(configs, {"name": _FIRST_TABLE, "kind": "sparse", **example})


def of_copy() -> Schema:
    name = TypeAdapter(Name).json_schema()
    schema = {"type": "object", "properties": {"name": name}, "required": ["name"]}
    return _body(schema, {"name": "items_v2", "optimizer": {"type": "adam"}})


def of_body(model: type[BaseModel], example: Schema) -> Schema:
    return _body(model.model_json_schema(), example)


def of_save(model: type[BaseModel]) -> Schema:
    return _body(model.model_json_schema(), {"name": "epoch-3", "meta": {"line": 120_000}})


def add_components(app: FastAPI) -> None:
    """Have the document define what the routes refer to. It is built when first asked for."""
    generate = app.openapi

    def openapi() -> Schema:
        if app.openapi_schema is None:
            app.openapi_schema = _completed(generate())
        return app.openapi_schema

    app.openapi = openapi  # type: ignore[method-assign]


def _reply_field(kind: Any) -> Any:
    return (get_args(kind)[0], None) if get_origin(kind) is NotRequired else (kind, ...)


def _completed(document: Schema) -> Schema:
    replies = [
        create_model(
            f"{operation.__name__}Reply",
            **{name: _reply_field(kind) for name, kind in operation.reply.items()},
            epoch=(str, ...),
        )
        for operation in OPERATIONS.values()
    ]
    models: list[Any] = [Problem, *KINDS.classes.values(), *OPERATIONS.values(), *replies]
    _, definitions = models_json_schema([(cls, "validation") for cls in models], ref_template=_REF)
    for definition in definitions["$defs"].values():
        _suit_generators(definition)
    document["components"] = {
        "schemas": definitions["$defs"],
        "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}},
    }
    document["security"] = [{"token": []}, {}]
    refused = {
        "description": "Refused",
        "content": {problems.MEDIA_TYPE: {"schema": _ref("Problem")}},
    }
    document["info"]["description"] = _INTRODUCTION
    document["tags"] = [{"name": name, "description": text} for name, text in _SECTIONS.items()]
    document["paths"] = dict(sorted(document["paths"].items(), key=lambda each: _place(each[0])))
    for path, methods in document["paths"].items():
        for method, route in methods.items():
            _name_example(path, method, route)
            route["responses"].pop("422", None)
            route["responses"]["default"] = refused
    return document


def _place(path: str) -> tuple[int, bool]:
    """Within a section: the first steps, then whatever else needs only the first table."""
    op = path.rpartition("/")[2]
    if op in _FIRST_OPERATIONS:
        return _FIRST_OPERATIONS.index(op), False
    return len(_FIRST_OPERATIONS), op in OPERATIONS and OPERATIONS[op].example_table != _FIRST_TABLE


def _name_example(path: str, method: str, route: Schema) -> None:
    for parameter in route.get("parameters", ()):
        if parameter["in"] != "path":
            continue
        if not path.startswith("/v1/tables"):
            parameter["example"] = "epoch-3"
            continue
        table = parameter.setdefault(
            "example", _SPARE_TABLE if method == "delete" else _FIRST_TABLE
        )
        if table != _FIRST_TABLE:
            parameter["description"] = (
                f"To try this, first create `{table}`: choose that example at `POST /v1/tables`."
            )


def _suit_generators(model: Schema) -> None:
    for name, field in model.get("properties", {}).items():
        # openapi-python-client would send such a default as the text of a Python dict.
        if isinstance(field.get("default"), dict):
            default = f"The default is `{json.dumps(field.pop('default'))}`."
            field["description"] = f"{field.get('description', '')} {default}".lstrip()
        # A `type` or `kind` has a default in its class, but the server needs it to find the class.
        if "const" in field and name in ("type", "kind"):
            model["required"] = sorted({name, *model.get("required", ())})


def _name(example: str) -> Schema:
    schema = {"type": "string"}
    return {"name": "name", "in": "path", "required": True, "schema": schema, "example": example}


def _ref(name: str) -> Schema:
    return {"$ref": _REF.format(model=name)}


def _body(schema: Schema, example: Schema, writes: bool = True) -> Schema:
    content = {JSON: {"schema": schema, "example": example}, SAFETENSORS: _BINARY}
    return {"requestBody": {"content": content}, "parameters": [_RETRY_KEY] if writes else []}
