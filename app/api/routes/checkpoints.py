"""Routes that save, list, verify, load, pin and delete checkpoints. None takes a path."""

from typing import Any

import orjson
from fastapi import FastAPI, Request, Response

from paramserver.protocol.retry_keys import RetryKey
from paramserver.protocol.wire import JSON, Message

from ...engine.save_requests import LoadOptions, Named, Pin, Save
from .. import openapi
from ..context import RequestContext
from ..handler import OperationHandler, retry_key


def add_routes(app: FastAPI, handler: OperationHandler) -> None:
    tags: list[Any] = ["checkpoints"]

    def accept(request: Request, name: str) -> tuple[str, RetryKey | None]:
        handler.service.engine.check_ready()
        return Named.parse({"name": name}).name, retry_key(RequestContext.of(request))

    def reply(message: Message, status: int = 200) -> Response:
        return Response(orjson.dumps(message), status, media_type=JSON)

    @app.post("/v1/checkpoints", tags=tags, status_code=201, openapi_extra=openapi.of_save(Save))
    async def save_checkpoint(request: Request) -> Response:
        """Save every table, or some. It holds them as they are now, while training goes on."""
        save = Save.parse(await handler.read_message(RequestContext.of(request)))
        _, key = accept(request, save.name)
        return reply(await handler.service.checkpoints.save(save, key), 201)

    @app.get("/v1/checkpoints", tags=tags)
    async def list_checkpoints() -> Response:
        """Every checkpoint, oldest first. One whose manifest is damaged has an `error`."""
        return reply({"checkpoints": await handler.service.checkpoints.listing()})

    @app.get("/v1/checkpointing", tags=tags)
    async def checkpointing() -> Response:
        """How far each server has got with a save, load or verify, and whether the timer works."""
        return reply(await handler.service.checkpointing())

    @app.post(
        "/v1/checkpoints/{name}/load", tags=tags, openapi_extra=openapi.of_body(LoadOptions, {})
    )
    async def load_checkpoint(request: Request, name: str) -> Response:
        """Verify it, then replace the saved tables with their saved state. Gives its `meta`."""
        options = LoadOptions.parse(await handler.read_message(RequestContext.of(request)))
        name, key = accept(request, name)
        return reply(await handler.service.checkpoints.load(name, options, key))

    @app.post("/v1/checkpoints/{name}/verify", tags=tags)
    async def verify_checkpoint(request: Request, name: str) -> Response:
        """Read all that a load would, and name the first file that is damaged or missing."""
        return reply(await handler.service.checkpoints.verify(accept(request, name)[0]))

    @app.patch(
        "/v1/checkpoints/{name}", tags=tags, openapi_extra=openapi.of_body(Pin, {"pin": True})
    )
    async def pin_checkpoint(request: Request, name: str) -> Response:
        """Keep `--keep-checkpoints` from deleting it, or allow that again."""
        pin = Pin.parse(await handler.read_message(RequestContext.of(request))).pin
        return reply(await handler.service.checkpoints.pin(accept(request, name)[0], pin))

    @app.delete("/v1/checkpoints/{name}", tags=tags, openapi_extra=openapi.of_bodiless_write())
    async def delete_checkpoint(request: Request, name: str) -> Response:
        """Remove a checkpoint that no other builds on."""
        return reply(await handler.service.checkpoints.delete(*accept(request, name)))
