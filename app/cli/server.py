"""The server's process: its socket, uvicorn, and how it stops."""

import gc
import os
import signal
import socket
import threading
from types import FrameType

import uvicorn

from ..api.guard import is_loopback
from ..api.protocol import ArrayProtocol
from ..engine import Engine
from ..main import create_app
from ..settings import Settings
from .failure import Failure

# Longer than any client's, so that the server never closes a connection that is about to be used.
_KEEP_ALIVE_SECONDS = 120
_DRAIN_SECONDS = 10


class _Server(uvicorn.Server):
    def __init__(self, config: uvicorn.Config, engine: Engine, announcement: str) -> None:
        super().__init__(config)
        self._engine = engine
        self._announcement = announcement

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        # numba leaves a million objects behind, which would make each full collection a stall.
        gc.freeze()
        print(self._announcement, flush=True)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._engine.stop_waiting()
        await super().shutdown(sockets)

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        # uvicorn's own raises the signal again after draining, and so exits with 143.
        self.force_exit = self.should_exit and sig == signal.SIGINT
        self.should_exit = True


def run(settings: Settings, until_stdin_closes: bool) -> None:
    app = create_app(settings)
    config = uvicorn.Config(
        app,
        http=ArrayProtocol,
        ws="none",
        log_level="warning",
        access_log=False,
        proxy_headers=False,
        server_header=False,
        date_header=False,
        timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=_DRAIN_SECONDS,
    )
    with _listen(settings) as listener:
        announcement = _announcement(settings, listener.getsockname()[1])
        server = _Server(config, app.state.engine, announcement)
        if until_stdin_closes:
            threading.Thread(target=_stop_with_parent, args=[server], daemon=True).start()
        server.run([listener])


def _listen(settings: Settings) -> socket.socket:
    family = socket.AF_INET6 if ":" in settings.host else socket.AF_INET
    try:
        return socket.create_server((settings.host, settings.port), family=family)
    except OSError as error:
        raise Failure(
            f"cannot listen on {settings.host} port {settings.port}: {error.strerror}. "
            "Choose another --host or --port."
        ) from None


def _announcement(settings: Settings, port: int) -> str:
    host = f"[{settings.host}]" if ":" in settings.host else settings.host
    line = f"paramserver is listening on http://{host}:{port} (state is in memory only)"
    if settings.token is None and not is_loopback(settings.host):
        line += "\nwarning: there is no --token, so whoever reaches this port has full access"
    return line


def _stop_with_parent(server: uvicorn.Server) -> None:
    """The parent holds the other end of stdin, which closes however the parent ends."""
    while os.read(0, 4096):
        pass
    server.should_exit = True
