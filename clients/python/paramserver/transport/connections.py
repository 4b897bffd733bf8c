"""Connection setup and error translation, shared by both transports."""

import socket
import ssl
from pathlib import Path

import httptools
import httpx

from ..protocol.errors import InvalidInput

# Well under the server's keep-alive, so that it never closes a connection we are about to use.
KEEP_ALIVE_SECONDS = 30.0


def probing(seconds: float) -> list[tuple[int, int, int]]:
    """TCP keep-alive options that fail a connection whose peer is silent for this long."""
    wanted = {"TCP_KEEPIDLE": 5, "TCP_KEEPINTVL": 2, "TCP_USER_TIMEOUT": int(1000 * seconds)}
    known = [
        (getattr(socket, name), value) for name, value in wanted.items() if hasattr(socket, name)
    ]
    return [
        (socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1),
        *((socket.IPPROTO_TCP, *each) for each in known),
    ]


SOCKET_OPTIONS = [(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1), *probing(15)]


def tls_context(ca: str | Path | None) -> ssl.SSLContext:
    try:
        return httpx.create_ssl_context() if ca is None else ssl.create_default_context(cafile=ca)
    except OSError as error:
        raise InvalidInput(f"{ca} is not a readable file of PEM certificates: {error}") from None


class Addresses:
    """A URL's host, port and TLS context. The default CAs are loaded only when needed."""

    def __init__(self, ca: str | Path | None) -> None:
        self._tls = None if ca is None else tls_context(ca)

    def of(self, url: httpx.URL) -> tuple[str, int, ssl.SSLContext | None]:
        if url.scheme != "https":
            return url.host, url.port or 80, None
        self._tls = self._tls or tls_context(None)
        return url.host, url.port or 443, self._tls


def raise_as_httpx(error: BaseException) -> None:
    """Raise a connection error as httpx's equivalent. For any other error, just return."""
    if isinstance(error, TimeoutError):
        raise httpx.ReadTimeout("timed out") from error
    if isinstance(error, OSError | httptools.HttpParserError):
        raise httpx.ReadError(str(error)) from error
