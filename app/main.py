"""Puts the application together."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial
from importlib.metadata import version

from fastapi import FastAPI
from fastapi.routing import APIRoute
from fastapi_offline import FastAPIOffline

from .api import openapi, problems
from .api.authentication import Authenticator
from .api.handler import OperationHandler
from .api.limiter import RequestLimiter
from .api.metrics import Metrics
from .api.middleware import Middleware
from .api.routes import (
    checkpoints,
    cluster,
    copies,
    keys,
    operations,
    pages,
    resize,
    service,
    tables,
)
from .api.routes import pair as pair_routes
from .cluster import ClusterService
from .engine import Service
from .replica import ReplicaService
from .settings import Settings
from .standby import Pair
from .tables.optimizers import load_plugins


def create_app(settings: Settings | None = None) -> FastAPI:
    settings = settings or Settings()
    load_plugins()
    pair = Pair(settings, partial(_service, settings)) if settings.is_paired else None
    served = pair or _service(settings)

    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        # uvicorn listens only after this yields, so recovery runs beside it, with /readyz at 503.
        app.state.running = asyncio.create_task(served.run())
        yield
        await served.stop(app.state.running)

    app = FastAPIOffline(
        lifespan=lifespan,
        title="paramserver",
        summary="A parameter server that speaks plain HTTP.",
        version=version("paramserver"),
        docs_url=None,
        redoc_url=None,
        static_url="/static",
        redirect_slashes=False,
        # /metrics is the way to watch, and FastAPI would look for a tracer at every request.
        telemetry={"tracing": False, "metrics": False, "logs": False},
        # Relative to the document, so that it holds behind a proxy's path prefix.
        servers=[{"url": "."}],
    )
    app.state.service = served
    handler = OperationHandler(served, RequestLimiter(settings))
    metrics = Metrics(handler, pair)
    operations.add_routes(app, handler)
    tables.add_routes(app, handler)
    checkpoints.add_routes(app, handler)
    cluster.add_routes(app, handler)
    resize.add_routes(app, handler)
    pair_routes.add_routes(app, handler, settings, pair)
    copies.add_routes(app, handler, settings)
    service.add_routes(app, handler, served, settings, metrics)
    keys.add_routes(app)
    pages.add_routes(app)
    _add_head_routes(app)
    problems.add_handlers(app)
    openapi.add_components(app)
    app.add_middleware(
        Middleware,
        authenticator=Authenticator(settings),
        handler=handler,
        metrics=metrics,
        pair=pair,
    )
    return app


def _service(settings: Settings) -> Service:
    if settings.follow is not None:
        return ReplicaService(settings.follow, settings)
    return ClusterService(settings)


def _add_head_routes(app: FastAPI) -> None:
    """HTTP requires HEAD wherever there is GET, and FastAPI leaves it out."""
    for route in list(app.routes):
        if isinstance(route, APIRoute) and route.methods == {"GET"}:
            app.head(route.path, include_in_schema=False)(route.endpoint)
