"""Routes that add servers to a cluster and take them away."""

from typing import Any

from fastapi import FastAPI, Request
from pydantic import Field, field_validator

from paramserver.protocol.wire import Message

from ...cluster import ClusterService
from ...settings import MAX_SERVERS, checked_peers
from ...tables.model import Model
from ...tables.refusals import Refusal
from .. import openapi
from ..context import RequestContext
from ..handler import OperationHandler


class Resize(Model):
    peers: list[str] = Field(
        min_length=1, max_length=MAX_SERVERS, description="The new --peers. Rank 0 stays first."
    )

    _are_urls = field_validator("peers")(checked_peers)


def add_routes(app: FastAPI, handler: OperationHandler) -> None:
    tags: list[Any] = ["resizing"]
    example = {"peers": ["http://127.0.0.1:8000", "http://127.0.0.1:8001"]}

    async def ask(target: list[str] | None) -> Message:
        service = handler.service
        service.engine.check_ready()  # While it recovers, a member may take itself for a spare.
        if not isinstance(service, ClusterService) or not (
            service.peers.is_lead or service.layout().servers
        ):
            raise Refusal("cannot_resize", "this server is in no cluster; ask one that is")
        return await service.resizer.request(target)

    @app.post("/v1/resize", tags=tags, openapi_extra=openapi.of_body(Resize, example))
    async def resize(request: Request) -> Message:
        """Start to move the data to these servers, unless that has begun. Training goes on."""
        return await ask(Resize.parse(await handler.read_message(RequestContext.of(request))).peers)

    @app.get("/v1/resize", tags=tags)
    async def resizing() -> Message:
        """The present `peers`; and of an unfinished resize, its `target` and the share `left`."""
        return await ask(None)
