"""Puts the application together."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from importlib.metadata import version

from fastapi import FastAPI
from fastapi_offline import FastAPIOffline

from .api import operations, problems, schema, service, tables
from .api.entrance import Entrance
from .api.exchange import Exchanges
from .api.guard import Guard
from .engine import Engine
from .settings import Settings, usable_memory


def create_app(settings: Settings | None = None) -> FastAPI:
    settings = settings or Settings()
    engine = Engine(usable_memory())

    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        clock = asyncio.create_task(engine.keep_time())
        yield
        clock.cancel()

    app = FastAPIOffline(
        lifespan=lifespan,
        title="paramserver",
        summary="A parameter server that speaks plain HTTP.",
        version=version("paramserver"),
        redoc_url=None,
        static_url="/static",
        redirect_slashes=False,
        # Otherwise the page sends this server's address to a validator on the internet.
        swagger_ui_parameters={"validatorUrl": None},
    )
    app.state.engine = engine
    exchanges = Exchanges(engine, settings.limits)
    operations.add_routes(app, exchanges)
    tables.add_routes(app, exchanges)
    service.add_routes(app, settings)
    problems.add_handlers(app)
    schema.add_components(app)
    app.add_middleware(Entrance, guard=Guard(settings), exchanges=exchanges)
    return app
