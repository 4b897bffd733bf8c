"""The OpenAPI document's bodies, derived from the operations and configs themselves."""

import json
from typing import Any

from fastapi import FastAPI
from pydantic import BaseModel, create_model
from pydantic.json_schema import models_json_schema

from paramserver.protocol.wire import JSON, SAFETENSORS

from ..tables.base import KINDS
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
    content["examples"] = {
        name: {"value": {"name": name, "kind": kind, **fields}}
        for kind, config in KINDS.classes.items()
        for name, fields in config.examples.items()
    }
    existing = {"description": "It exists, with this config", "content": {JSON: {"schema": {}}}}
    return extra | {"responses": {"200": existing}}


def of_bodiless_write() -> Schema:
    return {"parameters": [_RETRY_KEY]}


def of_patch() -> Schema:
    return _body({"type": "object"}, {"optimizer": {"lr": 0.01}})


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


def _completed(document: Schema) -> Schema:
    replies = [
        create_model(
            f"{operation.__name__}Reply",
            **{name: (kind, ...) for name, kind in (operation.reply | {"epoch": str}).items()},  # type: ignore[call-overload]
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
    for path, methods in document["paths"].items():
        for route in methods.values():
            for parameter in route.get("parameters", ()):
                if parameter["in"] == "path":
                    parameter.setdefault("example", "items" if "tables" in path else "epoch-3")
            route["responses"].pop("422", None)
            route["responses"]["default"] = refused
    return document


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
