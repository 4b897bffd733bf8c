"""The one middleware: access, limits and metrics for every request."""

import re
import time
from functools import partial

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ..cluster.peers import WAIT_SECONDS
from ..standby import Pair
from ..tables.refusals import Refusal
from . import authentication
from .authentication import Authenticator
from .context import CONTEXT, RequestContext
from .encoding import PiecesResponse
from .handler import OperationHandler
from .metrics import Metrics
from .problems import problem
from .relay import Relay, is_about_this_copy
from .routes import cluster, operations

_WAIT = re.compile(r"\bwait=([0-9]{1,8})\b")


class Middleware:
    """Checks access and limits, then answers operations itself and leaves all else to FastAPI.

    FastAPI's routing and dependency solving cost more than a small pull does.
    """

    def __init__(
        self,
        app: ASGIApp,
        authenticator: Authenticator,
        handler: OperationHandler,
        metrics: Metrics,
        pair: Pair | None,
    ) -> None:
        self._app = app
        self._authenticator = authenticator
        self._handler = handler
        self._limiter = handler.limiter
        self._metrics = metrics
        self._relay = Relay(pair, handler.limiter) if pair else None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or authentication.is_open(scope["path"]):
            await self._app(scope, receive, send)
            return
        request, start = RequestContext(scope, receive), time.perf_counter()
        status, size = 500, 0

        async def observed(event: Message) -> None:
            nonlocal status, size
            status, size = event.get("status", status), size + len(event.get("body", b""))
            await send(event)

        try:
            response = await self._respond(scope, request)
            if isinstance(response, PiecesResponse) and response.send_at_once(request.hooks):
                status, size = response.status_code, response.size
            else:
                await response(scope, receive, observed)
        finally:
            self._limiter.leave(request)
            self._metrics.observe(request, status, size, time.perf_counter() - start)

    async def _respond(self, scope: Scope, request: RequestContext) -> ASGIApp:
        method, path = scope["method"], scope["path"]
        try:
            request.may_write = self._authenticator.may_write(method, path, request.headers)
            request.is_control = cluster.is_control(path)
            if path != "/metrics":  # which matters most when the server is overloaded
                self._limiter.enter(request)
            if "prefer" in request.headers and (wait := _WAIT.search(request.headers["prefer"])):
                WAIT_SECONDS.set(int(wait[1]))
            if self._relay is None or is_about_this_copy(path):
                return await self._answer(method, path, request)
            return await self._relay.respond(
                scope, request, partial(self._answer, method, path, request)
            )
        except Refusal as refusal:
            self._metrics.observe_refusal(refusal)
            return problem(refusal)

    async def _answer(self, method: str, path: str, request: RequestContext) -> ASGIApp:
        service = self._handler.service
        if method == "POST" and (endpoint := operations.find_endpoint(service, request, path)):
            return await self._handler.handle(request, endpoint)
        return partial(self._to_fastapi, request)

    async def _to_fastapi(
        self, request: RequestContext, scope: Scope, receive: Receive, send: Send
    ) -> None:
        # In a copy: `request` refers to the scope, and a cycle would keep its arrays in memory.
        await self._app({**scope, CONTEXT: request}, receive, send)
