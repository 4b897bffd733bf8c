"""What every copy of every rank says of itself. A browser may ask only the server of its page."""

from typing import Any

from fastapi import FastAPI

from paramserver.protocol.errors import Error
from paramserver.protocol.wire import Message
from paramserver.transport.io import Awaiting
from paramserver.transport.sender import PreparedRequest, RetryingSender
from paramserver.transport.tokens import credentials

from ...settings import Settings
from ..handler import OperationHandler

_ANSWER_SECONDS = 1.0
_FIELDS = ("version", "role", "lag_seconds", "pair")


def add_routes(app: FastAPI, handler: OperationHandler, settings: Settings) -> None:
    io = Awaiting(None, settings.tls_ca)
    sender = RetryingSender(io, credentials(settings.token_text), _ANSWER_SECONDS)

    @app.get("/v1/pair/copies", tags=["standbys"])
    async def copies() -> dict[str, Any]:
        """By rank, each copy's role and state, or why it is silent. Empty without standbys."""
        ranks = handler.service.layout().copies
        if all(len(copies) == 1 for copies in ranks):
            return {"ranks": []}
        urls = [url for copies in ranks for url in copies]
        requests = [PreparedRequest(url, "GET", "/v1/info") for url in urls]
        answers = dict(zip(urls, await sender.send(requests, [], _ANSWER_SECONDS), strict=True))
        return {"ranks": [[_summary(url, answers[url]) for url in copies] for copies in ranks]}


def _summary(url: str, info: Message | Error) -> Message:
    if isinstance(info, Error):
        return {"url": url, "error": info.problem.get("detail", info.detail)}
    return {"url": url} | {field: info.get(field) for field in _FIELDS}
