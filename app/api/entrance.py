"""Where every request comes in."""

from starlette.types import ASGIApp, Receive, Scope, Send

from ..tables.refusals import Refusal
from . import cluster, operations
from .encoding import Incoming
from .exchange import Exchanges
from .guard import Guard
from .problems import problem


class Entrance:
    """Checks access, then answers operations itself and leaves all else to FastAPI.

    FastAPI's routing and dependency solving cost more than a small pull does.
    """

    def __init__(self, app: ASGIApp, guard: Guard, exchanges: Exchanges) -> None:
        self._app = app
        self._guard = guard
        self._exchanges = exchanges

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        handler = self._app
        if scope["type"] == "http":
            request, path = Incoming(scope, receive), scope["path"]
            try:
                self._guard.check(path, request.headers)
                if "prefer" in request.headers:
                    cluster.note_patience(request)
                if scope["method"] == "POST" and (
                    answer := operations.dispatch(self._exchanges, request, path)
                ):
                    handler = await answer
            except Refusal as refusal:
                handler = problem(refusal)
        await handler(scope, receive, send)
