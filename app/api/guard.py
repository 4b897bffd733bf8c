"""Who may call: checked for every request, before its body is read."""

import hmac
import ipaddress
from collections.abc import Mapping
from urllib.parse import urlsplit

from ..settings import Settings
from ..tables.refusals import Refusal

_OPEN_PATHS = frozenset({"/healthz", "/readyz", "/docs", "/openapi.json"})


def is_loopback(host: str) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


class Guard:
    def __init__(self, settings: Settings) -> None:
        self._token = settings.token.get_secret_value().encode() if settings.token else None
        self._local_only = self._token is None and is_loopback(settings.host)
        self._last_local_host = "localhost"

    def check(self, path: str, headers: Mapping[str, str]) -> None:
        if path in _OPEN_PATHS or path.startswith("/static/"):
            return
        if self._token is not None:
            scheme, _, offered = headers.get("authorization", "").partition(" ")
            matches = hmac.compare_digest(offered.strip().encode("latin-1"), self._token)
            if scheme.lower() != "bearer" or not matches:
                raise Refusal(
                    "unauthorized",
                    "the token is missing or wrong; send 'Authorization: Bearer <token>', "
                    "or from Python pass token= or set PARAMSERVER_TOKEN",
                )
        elif self._local_only and not self._is_local(headers):
            raise Refusal(
                "foreign_origin",
                "without a token, this server answers only to a loopback Host and to its own "
                "pages; call it as 127.0.0.1 or localhost, or start it with --token",
            )

    def _is_local(self, headers: Mapping[str, str]) -> bool:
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
