"""Errors as RFC 9457 problem documents."""

from http import HTTPStatus
from typing import Any

import orjson
from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.routing import Route

from ..tables.refusals import Refusal, quoted

MEDIA_TYPE = "application/problem+json"
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}


def problem(refusal: Refusal, headers: dict[str, str] | None = None) -> Response:
    document = {
        "type": "about:blank",
        "title": HTTPStatus(refusal.status).phrase,
        **refusal.document(),
    }
    headers = _HEADERS.get(refusal.status, headers)
    return Response(orjson.dumps(document), refusal.status, headers, MEDIA_TYPE)


def _methods(app: FastAPI, path: str) -> list[str]:
    routes = [
        each for each in app.routes if isinstance(each, Route) and each.path_regex.match(path)
    ]
    return sorted({method for route in routes for method in route.methods or ()})


def add_handlers(app: FastAPI) -> None:
    @app.exception_handler(Refusal)
    async def refused(request: Request, refusal: Refusal) -> Response:
        return problem(refusal)

    @app.exception_handler(HTTPException)
    async def no_route(request: Request, error: HTTPException) -> Response:
        code = "method_not_allowed" if error.status_code == 405 else "not_found"
        detail = f"there is no route {request.method} {quoted(request.scope['path'])}; see /docs"
        headers = dict(error.headers or {})
        if error.status_code == 405:  # Starlette lists only the methods of the path's first route.
            headers["Allow"] = ", ".join(_methods(app, request.scope["path"]) or ["GET", "HEAD"])
        return problem(Refusal(code, detail), headers)

    @app.exception_handler(Exception)
    async def crashed(request: Request, error: Any) -> Response:
        return problem(Refusal("internal_error", "a fault in the server; its log has the cause"))
