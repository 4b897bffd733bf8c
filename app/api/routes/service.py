"""Routes about the server itself."""

from typing import Annotated, Any

from fastapi import FastAPI, Query, Response
from fastapi.responses import PlainTextResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from paramserver.protocol.layout import SPARE

from ...engine import Service
from ...settings import Limits, Settings
from ...standby import Pair
from ...tables.base import KINDS
from ...tables.optimizers import OPTIMIZERS
from ...tables.refusals import Refusal
from ..handler import OperationHandler
from ..metrics import Metrics

_SPARE = Query(description="With `false`, a spare is not ready, as a load balancer needs.")


def add_routes(
    app: FastAPI,
    handler: OperationHandler,
    served: Service | Pair,
    settings: Settings,
    metrics: Metrics,
) -> None:
    @app.get("/healthz", tags=["service"])
    async def alive() -> dict[str, str]:
        """The process answers."""
        return {"status": "ok"}

    @app.get("/readyz", tags=["service"])
    async def ready(spare: Annotated[str, _SPARE] = "true") -> dict[str, str]:
        """The server has its tables, recovered or copied from its source, and takes requests."""
        served.check_ready()
        if spare == "false" and handler.service.engine.share.rank == SPARE:
            raise Refusal("not_ready", "this server is a spare; `paramserver resize` adds it")
        return {"status": "ready"}

    @app.get("/v1/info", tags=["service"])
    async def info() -> dict[str, Any]:
        """The version, the role, the limits, and what tables can be made of."""
        service = handler.service
        layout, rank = service.layout(), service.engine.share.rank
        return {
            "version": app.version,
            **served.standing()._asdict(),
            "pair": served.describe() if isinstance(served, Pair) else None,
            "limits": settings.model_dump(include=set(Limits.model_fields)),
            "peers": layout.peers,
            "copies": layout.copies,
            "copy": settings.copy_ if settings.is_paired else None,
            "rank": None if rank == SPARE else rank,
            "placement": layout.share.placement,
            "layout": layout.digest,
            "durable": settings.data_dir is not None,
            "kinds": sorted(KINDS.classes),
            "optimizers": sorted(OPTIMIZERS.classes),
            # What a client may not assume of an older server.
            "features": [
                "groups",
                "keys",
                "held_sets",
                "layout",
                "load_options",
                "lr_scale",
                "reads_after_barrier",
                "skip",
            ],
        }

    @app.get("/metrics", tags=["service"], response_class=PlainTextResponse)
    async def scrape() -> Response:
        """This server's figures, for Prometheus."""
        return Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_LATEST)
