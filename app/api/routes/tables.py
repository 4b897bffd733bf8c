"""Routes that create, list, describe, change, copy and drop tables."""

from collections.abc import Callable
from functools import partial

from fastapi import FastAPI, Request, Response

from paramserver.protocol.wire import Message

from ...engine import Call
from ...engine.calls import with_location
from ...engine.catalog import Create, Drop, parse_config
from ...engine.changes import Copy, Declare, Patch
from ...tables.refusals import Refusal
from .. import openapi
from ..context import RequestContext
from ..handler import Endpoint, OperationHandler


def _parse_create(message: Message) -> list[Call]:
    try:
        config = parse_config(message)
    except Refusal as refusal:
        name = message.get("name")
        raise (
            with_location(refusal, name, "create") if isinstance(name, str) else refusal
        ) from None
    return [Call(config.name, Create.model_construct(config=config))]


def _parse_declare(name: str, message: Message) -> list[Call]:
    try:
        config = parse_config({"name": name} | message)
    except Refusal as refusal:
        raise with_location(refusal, name, "declare") from None
    return [Call(name, Declare.model_construct(declared=config))]


def _parse_copy(source: str, changes: Message) -> list[Call]:
    named = {"name": changes.pop("name")} if "name" in changes else {}
    try:
        return [Call(source, Copy.parse({"source": source, "changes": changes, **named}))]
    except Refusal as refusal:
        raise with_location(refusal, source, "copy") from None


def add_routes(app: FastAPI, handler: OperationHandler) -> None:
    async def run(request: Request, parse: Callable[[Message], list[Call]]) -> Response:
        return await handler.handle(RequestContext.of(request), Endpoint(parse))

    @app.post("/v1/tables", tags=["tables"], status_code=201, openapi_extra=openapi.of_create())
    async def create_table(request: Request) -> Response:
        """Create a table. If it was created with the same config, the answer is 200."""
        return await run(request, _parse_create)

    @app.get("/v1/tables", tags=["tables"])
    async def list_tables() -> Message:
        """Every table's config and stats."""
        return {"tables": await handler.service.executor.listing()}

    @app.get("/v1/tables/{name}", tags=["tables"])
    async def describe_table(name: str) -> Message:
        """A table's config, with the defaults filled in, and its stats."""
        return await handler.service.executor.describe(name)

    @app.patch("/v1/tables/{name}", tags=["tables"], openapi_extra=openapi.of_patch())
    async def patch_table(request: Request, name: str) -> Response:
        """Change any field but name, kind, dim and initializer. The weights are kept."""
        return await run(request, lambda changes: [Call(name, Patch(changes=changes))])

    @app.post("/v1/tables/{name}/declare", tags=["tables"], openapi_extra=openapi.of_declare())
    async def declare_table(request: Request, name: str) -> Response:
        """Give a whole config. The fields that differ from the last one given are patched."""
        return await run(request, partial(_parse_declare, name))

    @app.post(
        "/v1/tables/{name}/copy", tags=["tables"], status_code=201, openapi_extra=openapi.of_copy()
    )
    async def copy_table(request: Request, name: str) -> Response:
        """Make a table with this one's rows and state. Give its `name`, and any changes."""
        return await run(request, partial(_parse_copy, name))

    @app.delete("/v1/tables/{name}", tags=["tables"], openapi_extra=openapi.of_bodiless_write())
    async def drop_table(request: Request, name: str) -> Response:
        """Remove a table and all that it holds."""
        return await run(request, lambda _: [Call(name, Drop(name=name))])
