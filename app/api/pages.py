"""The dashboard's files. They hold no data: its script asks the API, with the viewer's token."""

from pathlib import Path

from fastapi import FastAPI, Response
from fastapi.responses import FileResponse
from fastapi.staticfiles import StaticFiles

_FOLDER = Path(__file__).with_name("dashboard")
_POLICY = (
    "default-src 'self'; img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
)


def add_routes(app: FastAPI) -> None:
    @app.get("/", include_in_schema=False)
    async def dashboard() -> Response:
        return FileResponse(_FOLDER / "index.html", headers={"Content-Security-Policy": _POLICY})

    app.mount("/dashboard", StaticFiles(directory=_FOLDER))
