"""Who may call: checked for every request, before its body is read."""

import hmac
from collections.abc import Mapping, Sequence
from hashlib import sha256
from typing import Any
from urllib.parse import urlsplit

from pydantic import SecretStr

from ..engine import Call
from ..settings import Settings, is_loopback
from ..tables.operation import OPERATIONS, Operation
from ..tables.refusals import Refusal

_OPEN_PATHS = frozenset({"/", "/healthz", "/readyz", "/docs", "/openapi.json"})
_OPEN_FOLDERS = ("/static/", "/dashboard/")


def is_open(path: str) -> bool:
    return path in _OPEN_PATHS or path.startswith(_OPEN_FOLDERS)


class Authenticator:
    def __init__(self, settings: Settings) -> None:
        self._follows = settings.follow
        self._token, self._read_token = _digest(settings.token), _digest(settings.read_token)
        self._on_loopback = is_loopback(settings.host)
        self._last_local_host = "localhost"

    def may_write(self, method: str, path: str, headers: Mapping[str, str]) -> bool:
        """False for the read token and on a replica. Then the body must not write either."""
        may_write = self._has_full_access(headers) and self._follows is None
        if not may_write and not _may_be_a_read(method, path):
            raise _read_only(self._follows)
        return may_write

    def _has_full_access(self, headers: Mapping[str, str]) -> bool:
        """Refuses a wrong token."""
        if not self._token:
            self._check_is_no_foreign_page(headers)
            return True
        scheme, _, text = headers.get("authorization", "").partition(" ")
        # Digests have one length, so the time taken tells nothing of a token's either.
        given = sha256(text.strip().encode("latin-1")).digest()
        is_full, is_read = (hmac.compare_digest(given, t) for t in (self._token, self._read_token))
        if scheme.lower() != "bearer" or not (is_full or is_read):
            raise Refusal(
                "unauthorized",
                "the token is missing or wrong; send 'Authorization: Bearer <token>', "
                "or from Python pass token= or set PARAMSERVER_TOKEN",
            )
        return is_full

    def _check_is_no_foreign_page(self, headers: Mapping[str, str]) -> None:
        """Refuse requests that another site's page made a browser send, even by DNS rebinding."""
        host, origin = headers.get("host", "localhost"), headers.get("origin")
        if (
            (origin is not None and origin.partition("://")[2] != host)
            or headers.get("sec-fetch-site", "none") not in ("none", "same-origin")
            or (self._on_loopback and not self._is_local(host))
        ):
            raise Refusal(
                "foreign_origin",
                "without a token, this server answers only to a loopback Host and to its own "
                "pages; call it as 127.0.0.1 or localhost, or start it with --token",
            )

    def _is_local(self, host: str) -> bool:
        if host != self._last_local_host:
            try:
                if not is_loopback(urlsplit(f"//{host}").hostname or ""):
                    return False
            except ValueError:
                return False
            self._last_local_host = host
        return True


def check_only_reads(calls: Sequence[Call], follows: str | None) -> None:
    if not all(_only_reads(type(call.operation)) for call in calls):
        raise _read_only(follows)


def _only_reads(operation: type[Operation[Any]]) -> bool:
    return not (operation.writes or operation.syncs_log)


def _may_be_a_read(method: str, path: str) -> bool:
    match path.split("/")[2:]:
        case ["tables", _, op] if method == "POST":
            return op in OPERATIONS and _only_reads(OPERATIONS[op])
        case ["batch"] | ["cluster", _, _, "parts"]:
            return True
    return method in ("GET", "HEAD")


def _read_only(follows: str | None) -> Refusal:
    if follows is not None:
        detail = f"this is a read-only replica; open tables with table(), and write to {follows}"
        return Refusal("read_only", detail)
    return Refusal("read_only", "this token is for pulls and stats; send the one of --token")


def _digest(token: SecretStr | None) -> bytes:
    return b"" if token is None else sha256(token.get_secret_value().encode()).digest()
