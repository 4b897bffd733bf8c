"""Routes that save, list, verify, load and delete checkpoints. None takes a path."""

from typing import Any

import orjson
from fastapi import FastAPI, Request, Response

from paramserver._wire import JSON, Message

from ..engine import RetryKey
from ..engine.checkpoint_fields import Named, Save
from . import encoding, schema
from .encoding import Incoming
from .exchange import Exchanges, retry_key


def add_routes(app: FastAPI, exchanges: Exchanges) -> None:
    checkpointing = exchanges.service.checkpoints
    tags: list[Any] = ["checkpoints"]

    def accept(request: Request, name: str) -> tuple[str, RetryKey | None]:
        exchanges.engine.check_ready()
        return Named.parse({"name": name}).name, retry_key(Incoming.of(request))

    def reply(message: Message, status: int = 200) -> Response:
        return Response(orjson.dumps(message), status, media_type=JSON)

    @app.post("/v1/checkpoints", tags=tags, status_code=201, openapi_extra=schema.of_save(Save))
    async def save_checkpoint(request: Request) -> Response:
        """Save every table. Writes wait meanwhile, and reads go on."""
        incoming = Incoming.of(request)
        sent = encoding.request_type(incoming)
        body = await exchanges.gate.read_body(incoming, sent)
        save = Save.parse(exchanges.gate.decode(body, sent))
        name, key = accept(request, save.name)
        return reply(await checkpointing.save(name, save.base, save.meta, key), 201)

    @app.get("/v1/checkpoints", tags=tags)
    async def list_checkpoints() -> Response:
        """Every checkpoint, oldest first. One whose manifest is damaged has an `error`."""
        return reply({"checkpoints": await checkpointing.listing()})

    @app.post("/v1/checkpoints/{name}/load", tags=tags, openapi_extra=schema.of_bodiless_write())
    async def load_checkpoint(request: Request, name: str) -> Response:
        """Verify it, then replace the saved tables with their saved state. Gives its `meta`."""
        return reply(await checkpointing.load(*accept(request, name)))

    @app.post("/v1/checkpoints/{name}/verify", tags=tags)
    async def verify_checkpoint(request: Request, name: str) -> Response:
        """Read all that a load would, and name the first file that is damaged or missing."""
        return reply(await checkpointing.verify(accept(request, name)[0]))

    @app.delete("/v1/checkpoints/{name}", tags=tags, openapi_extra=schema.of_bodiless_write())
    async def delete_checkpoint(request: Request, name: str) -> Response:
        """Remove a checkpoint that no other builds on."""
        return reply(await checkpointing.delete(*accept(request, name)))
