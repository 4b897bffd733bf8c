"""A route for each operation, and one for batches."""

from collections.abc import Awaitable, Callable
from typing import Any

from fastapi import FastAPI, Request, Response

from ..engine.calls import parse_batch, parse_call
from ..tables.base import OPERATIONS
from . import schema
from .exchange import DirectRoute, Exchanges


def add_routes(app: FastAPI, exchanges: Exchanges) -> None:
    def post(path: str, endpoint: Callable[..., Awaitable[Response]], **docs: Any) -> None:
        app.router.add_api_route(
            path,
            endpoint,
            methods=["POST"],
            route_class_override=DirectRoute,
            tags=["operations"],
            **docs,
        )

    async def batch(request: Request) -> Response:
        """Run operations in order, over any tables. All are checked before any is applied."""
        return await exchanges.run(
            request,
            lambda message: parse_batch(message, exchanges.limits["max_batch_ops"]),
            lambda results: {"results": results},
        )

    async def any_operation(request: Request, name: str, op: str) -> Response:
        return await exchanges.run(request, lambda fields: [parse_call(name, op, fields)])

    def endpoint_for(op: str) -> Callable[..., Awaitable[Response]]:
        async def endpoint(request: Request, name: str) -> Response:
            return await any_operation(request, name, op)

        return endpoint

    post("/v1/batch", batch, operation_id="batch", openapi_extra=schema.of_batch())
    # This one serves them all, with one match, and can list the known ones when it is none of them.
    post("/v1/tables/{name}/{op}", any_operation, include_in_schema=False)
    for op, operation in OPERATIONS.items():
        post(
            f"/v1/tables/{{name}}/{op}",
            endpoint_for(op),
            operation_id=op,
            summary=op,
            description=operation.__doc__,
            openapi_extra=schema.of_operation(operation),
        )
