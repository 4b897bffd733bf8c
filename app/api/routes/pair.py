"""Routes about a rank's two copies."""

from typing import Annotated, Any

from fastapi import FastAPI, Request, Response
from pydantic import Field

from paramserver.protocol.wire import Message

from ...settings import Settings
from ...standby import Pair, link
from ...standby.other_copy import path_to
from ...tables.model import Index, Model
from ...tables.refusals import Refusal
from .. import openapi
from ..context import RequestContext
from ..handler import OperationHandler


class Switchover(Model):
    to: Annotated[Index, Field(le=1, description="The copy that is to be primary.")]


def add_routes(
    app: FastAPI, handler: OperationHandler, settings: Settings, pair: Pair | None
) -> None:
    tags: list[Any] = ["standbys"]

    def own_pair() -> Pair:
        if pair is None:
            raise Refusal(
                "no_standby", "this rank has no standby; its entry in --peers is not URL+URL"
            )
        return pair

    def with_full_access(request: Request) -> Pair:
        if not RequestContext.of(request).may_write:
            raise Refusal("read_only", "this route needs the token of --token")
        return own_pair()

    def addressed(request: Request) -> Pair:
        if not request.scope["path"].startswith(f"{path_to(settings, settings.copy_ or 0)}/"):
            place = (
                f"rank {settings.given_rank}, copy {settings.copy_} of {','.join(settings.peers)}"
            )
            remedy = "give both the same --peers and --rank, and each its own --copy"
            raise Refusal("wrong_server", f"it was started as {place}; {remedy}")
        return with_full_access(request)

    @app.post("/v1/switchover", tags=tags, openapi_extra=openapi.of_body(Switchover, {"to": 1}))
    async def switchover(request: Request) -> Message:
        """Make this copy of the rank its primary, if it is not already."""
        to = Switchover.parse(await handler.read_message(RequestContext.of(request))).to
        await own_pair().switch_over(to)
        return {"primary": to}

    @app.get("/v1/digests", tags=tags)
    async def digests(request: Request) -> Message:
        """A digest of each table on both copies of the rank. It reads all that they hold."""
        return await with_full_access(request).digests()

    @app.get("/v1/pair/{place}/state", include_in_schema=False)
    async def state(request: Request) -> Message:
        return (await addressed(request).state())._asdict()

    @app.get("/v1/pair/{place}/link", include_in_schema=False)
    async def open_link(request: Request) -> Response:
        own, connection = addressed(request), RequestContext.of(request).hooks.connection
        if connection is None:
            raise Refusal("no_standby", "only `paramserver serve` can have a standby")
        connection.upgrade(link.PROTOCOL, own.accept(request.query_params.get("job", "")))
        return Response()  # which is not sent
