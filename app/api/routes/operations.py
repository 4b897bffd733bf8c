"""A route for each operation, and one for batches."""

import re
from typing import Any

from fastapi import FastAPI, Request, Response

from ...engine import Service
from ...engine.calls import parse_batch, parse_call
from ...tables.operation import OPERATIONS
from .. import openapi
from ..context import RequestContext
from ..handler import Endpoint, OperationHandler
from . import cluster

_OPERATION_PATH = re.compile(r"/v1/tables/([^/]+)/([^/]+)")


def find_endpoint(service: Service, request: RequestContext, path: str) -> Endpoint | None:
    """For a POST, if `path` is one of these routes or a cluster's."""
    if path == "/v1/batch":
        request.route = "batch"
        return Endpoint(
            lambda message: parse_batch(message, service.engine.settings), is_batch=True
        )
    match = _OPERATION_PATH.fullmatch(path)
    if match and match[2] not in ("copy", "declare"):  # Those are FastAPI's.
        request.route = match[2] if match[2] in OPERATIONS else "other"
        return Endpoint(lambda fields: [parse_call(match[1], match[2], fields)])
    if part := cluster.PATH.fullmatch(path):
        return cluster.find_endpoint(service, request, part)
    return None


def add_routes(app: FastAPI, handler: OperationHandler) -> None:
    """Declare the routes for OpenAPI. The middleware answers them before FastAPI sees them."""

    async def answer(request: Request) -> Response:
        context = RequestContext.of(request)
        endpoint = find_endpoint(handler.service, context, request.url.path)
        assert endpoint is not None
        return await handler.handle(context, endpoint)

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
