"""A route for each operation, and one for batches."""

import re
from collections.abc import Awaitable
from typing import Any

from fastapi import FastAPI, Request, Response

from ...engine.calls import parse_batch, parse_call
from ...tables.operation import OPERATIONS
from .. import openapi
from ..context import RequestContext
from ..handler import OperationHandler
from . import cluster

_OPERATION_PATH = re.compile(r"/v1/tables/([^/]+)/([^/]+)")


def dispatch(
    handler: OperationHandler, request: RequestContext, path: str
) -> Awaitable[Response] | None:
    """The answer to a POST, if `path` is one of these routes."""
    if path == "/v1/batch":
        request.route = "batch"
        return handler.run(
            request,
            lambda message: parse_batch(message, handler.limiter.limits),
            lambda results: {"results": results},
        )
    if match := _OPERATION_PATH.fullmatch(path):
        request.route = match[2] if match[2] in OPERATIONS else "other"
        return handler.run(request, lambda fields: [parse_call(match[1], match[2], fields)])
    if errand := cluster.PATH.fullmatch(path):
        return cluster.answer(handler, request, errand)
    return None


def add_routes(app: FastAPI, handler: OperationHandler) -> None:
    """Declare the routes to FastAPI. `Middleware` normally dispatches them before it sees them."""

    async def answer(request: Request) -> Response:
        pending = dispatch(handler, RequestContext.of(request), request.url.path)
        assert pending is not None
        return await pending

    tags: list[Any] = ["operations"]
    app.post(
        "/v1/batch",
        tags=tags,
        operation_id="batch",
        summary="batch",
        description="Run operations in order, over any tables. If one is refused, none is applied.",
        openapi_extra=openapi.of_batch(),
    )(answer)
    for op, operation in OPERATIONS.items():
        app.post(
            f"/v1/tables/{{name}}/{op}",
            tags=tags,
            operation_id=op,
            summary=op,
            description=operation.__doc__,
            openapi_extra=openapi.of_operation(operation),
        )(answer)
