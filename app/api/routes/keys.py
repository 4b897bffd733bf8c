"""The route that turns a text key into an id, for callers that have no XXH64 at hand."""

from fastapi import FastAPI, Request

from paramserver.protocol.hashing import hash_keys

from ...tables.model import Model

_TEXT = {"in": "query", "schema": {"type": "string"}}
_PARAMETERS = [
    _TEXT | {"name": "key", "required": True, "example": "blue shoes"},
    _TEXT | {"name": "namespace"},
]


class TextKey(Model):
    key: str
    namespace: str = ""


def add_routes(app: FastAPI) -> None:
    @app.get("/v1/hash", tags=["service"], openapi_extra={"parameters": _PARAMETERS})
    async def hash_key(request: Request) -> dict[str, str]:
        """The `id` of a text key, as the Python client's `hash_ids` gives it."""
        asked = TextKey.parse(dict(request.query_params))
        return {"id": str(next(hash_keys([asked.key.encode()], asked.namespace)))}
