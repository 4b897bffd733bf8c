"""Who may call: checked for every request, before its body is read."""

import hmac
import ipaddress
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from ..settings import Settings
from ..tables.refusals import Refusal
from .problems import problem

_OPEN_PATHS = frozenset({"/healthz", "/readyz", "/docs", "/openapi.json"})


def is_loopback(host: str) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


class Guard:
    def __init__(self, app: ASGIApp, settings: Settings) -> None:
        self._app = app
        self._token = settings.token.get_secret_value().encode() if settings.token else None
        self._local_only = self._token is None and is_loopback(settings.host)
        self._last_local_host = "localhost"

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refusal = None
        if scope["type"] == "http" and not _is_open(scope["path"]):
            refusal = self._refusal(Headers(scope=scope))
        if refusal is None:
            await self._app(scope, receive, send)
        else:
            challenge = {"WWW-Authenticate": "Bearer"} if refusal.status == 401 else None
            await problem(refusal, challenge)(scope, receive, send)

    def _refusal(self, headers: Headers) -> Refusal | None:
        if self._token is not None:
            scheme, _, offered = headers.get("authorization", "").partition(" ")
            matches = hmac.compare_digest(offered.strip().encode("latin-1"), self._token)
            if scheme.lower() != "bearer" or not matches:
                return Refusal(
                    "unauthorized",
                    "the token is missing or wrong; send 'Authorization: Bearer <token>', "
                    "or from Python pass token= or set PARAMSERVER_TOKEN",
                )
        elif self._local_only and not self._is_local(headers):
            return Refusal(
                "foreign_origin",
                "without a token, this server answers only to a loopback Host and to its own "
                "pages; call it as 127.0.0.1 or localhost, or start it with --token",
            )
        return None

    def _is_local(self, headers: Headers) -> bool:
        """False for what a web page can make a browser send, DNS rebinding included."""
        host, origin = headers.get("host", "localhost"), headers.get("origin")
        if origin is not None and origin.partition("://")[2] != host:
            return False
        if host != self._last_local_host:
            try:
                if not is_loopback(urlsplit(f"//{host}").hostname or ""):
                    return False
            except ValueError:
                return False
            self._last_local_host = host
        return True


def _is_open(path: str) -> bool:
    return path in _OPEN_PATHS or path.startswith("/static/")
