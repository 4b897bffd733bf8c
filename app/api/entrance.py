"""Where every request comes in."""

import time
from functools import partial

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ..tables.refusals import Refusal
from . import cluster, guard, operations
from .encoding import INCOMING, Incoming, PiecesResponse
from .exchange import Exchanges
from .guard import Guard
from .metrics import Metrics
from .problems import problem


class Entrance:
    """Checks access and limits, then answers operations itself and leaves all else to FastAPI.

    FastAPI's routing and dependency solving cost more than a small pull does.
    """

    def __init__(self, app: ASGIApp, guard: Guard, exchanges: Exchanges, metrics: Metrics) -> None:
        self._app = app
        self._guard = guard
        self._exchanges = exchanges
        self._gate = exchanges.gate
        self._metrics = metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or guard.is_open(scope["path"]):
            await self._app(scope, receive, send)
            return
        request, start = Incoming(scope, receive), time.perf_counter()
        status, size = 500, 0

        async def observed(event: Message) -> None:
            nonlocal status, size
            status, size = event.get("status", status), size + len(event.get("body", b""))
            await send(event)

        try:
            handler = await self._handler(scope, request)
            if isinstance(handler, PiecesResponse) and handler.sent_by(request.shortcuts):
                status, size = handler.status_code, handler.size
            else:
                await handler(scope, receive, observed)
        finally:
            self._gate.leave(request)
            self._metrics.observe(request, status, size, time.perf_counter() - start)

    async def _handler(self, scope: Scope, request: Incoming) -> ASGIApp:
        method, path = scope["method"], scope["path"]
        try:
            request.may_write = self._guard.may_write(method, path, request.headers)
            request.is_control = cluster.is_control(path)
            if path != "/metrics":  # which matters most when the server is overloaded
                self._gate.enter(request)
            if "prefer" in request.headers:
                cluster.note_patience(request)
            if method == "POST" and (answer := operations.dispatch(self._exchanges, request, path)):
                return await answer
        except Refusal as refusal:
            self._metrics.observe_refusal(refusal)
            return problem(refusal)
        return partial(self._to_fastapi, request)

    async def _to_fastapi(
        self, request: Incoming, scope: Scope, receive: Receive, send: Send
    ) -> None:
        # In a copy: `request` refers to the scope, and a cycle would keep its arrays in memory.
        await self._app({**scope, INCOMING: request}, receive, send)
