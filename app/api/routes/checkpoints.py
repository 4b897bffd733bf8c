"""Routes that save, list, verify, load and delete checkpoints. None takes a path."""

from typing import Any

import orjson
from fastapi import FastAPI, Request, Response

from paramserver.protocol.keys import RetryKey
from paramserver.protocol.wire import JSON, Message

from ...engine.save_requests import Named, Save
from .. import openapi
from ..context import RequestContext
from ..handler import OperationHandler, retry_key


def add_routes(app: FastAPI, handler: OperationHandler) -> None:
    checkpoint_manager = handler.service.checkpoints
    tags: list[Any] = ["checkpoints"]

    def accept(request: Request, name: str) -> tuple[str, RetryKey | None]:
        handler.service.engine.check_ready()
        return Named.parse({"name": name}).name, retry_key(RequestContext.of(request))

    def reply(message: Message, status: int = 200) -> Response:
        return Response(orjson.dumps(message), status, media_type=JSON)

    @app.post("/v1/checkpoints", tags=tags, status_code=201, openapi_extra=openapi.of_save(Save))
    async def save_checkpoint(request: Request) -> Response:
        """Save every table. It holds them as they are now, while training goes on."""
        save = Save.parse(await handler.read_message(RequestContext.of(request)))
        _, key = accept(request, save.name)
        return reply(await checkpoint_manager.save(save, key), 201)

    @app.get("/v1/checkpoints", tags=tags)
    async def list_checkpoints() -> Response:
        """Every checkpoint, oldest first. One whose manifest is damaged has an `error`."""
        return reply({"checkpoints": await checkpoint_manager.listing()})

    @app.post("/v1/checkpoints/{name}/load", tags=tags, openapi_extra=openapi.of_bodiless_write())
    async def load_checkpoint(request: Request, name: str) -> Response:
        """Verify it, then replace the saved tables with their saved state. Gives its `meta`."""
        return reply(await checkpoint_manager.load(*accept(request, name)))

    @app.post("/v1/checkpoints/{name}/verify", tags=tags)
    async def verify_checkpoint(request: Request, name: str) -> Response:
        """Read all that a load would, and name the first file that is damaged or missing."""
        return reply(await checkpoint_manager.verify(accept(request, name)[0]))

    @app.delete("/v1/checkpoints/{name}", tags=tags, openapi_extra=openapi.of_bodiless_write())
    async def delete_checkpoint(request: Request, name: str) -> Response:
        """Remove a checkpoint that no other builds on."""
        return reply(await checkpoint_manager.delete(*accept(request, name)))
