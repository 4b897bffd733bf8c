"""The server's process: its socket, uvicorn, and how it stops."""

import logging
import os
import signal
import socket
import threading
from types import FrameType

import uvicorn
from fastapi import FastAPI

from ..api.guard import is_loopback
from ..api.protocol import ArrayProtocol
from ..engine import Service
from ..main import create_app
from ..settings import Settings
from ..storage import Damaged
from ..storage.data_dir import InUse
from ..tables.refusals import Refusal
from . import tuning
from .failure import Failure

# Longer than any client's, so that the server never closes a connection that is about to be used.
_KEEP_ALIVE_SECONDS = 120
_DRAIN_SECONDS = 10


class _Server(uvicorn.Server):
    def __init__(self, config: uvicorn.Config, app: FastAPI, announcement: str) -> None:
        super().__init__(config)
        self._app = app
        self._service: Service = app.state.service
        self._announcement: str | None = announcement
        self.failure: BaseException | None = None

    async def on_tick(self, counter: int) -> bool:
        if self._app.state.running.done():
            self.failure = self._app.state.running.exception()
            return True
        if self._announcement and self._service.started.is_set():
            tuning.collect_less()
            print(self._announcement, flush=True)
            self._announcement = None
        return await super().on_tick(counter)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._service.stop_waiting()
        await super().shutdown(sockets)

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        # uvicorn's own raises the signal again after draining, and so exits with 143.
        self.force_exit = self.should_exit and sig == signal.SIGINT
        self.should_exit = True


def run(settings: Settings, until_stdin_closes: bool) -> None:
    tuning.reuse_buffers()
    logging.basicConfig(format="%(levelname)s: %(message)s")
    try:
        app = create_app(settings)
    except (InUse, OSError) as error:
        raise Failure(f"--data-dir: {error}") from None
    except (ImportError, ValueError) as error:
        raise Failure(
            f"--checkpoint-dir: {error}. For s3://, install paramserver's s3 extra"
        ) from None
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
        server = _Server(config, app, announcement)
        if until_stdin_closes:
            threading.Thread(target=_stop_with_parent, args=[server], daemon=True).start()
        server.run([listener])
    if isinstance(server.failure, Damaged | Refusal | OSError):
        raise Failure(str(server.failure))
    if server.failure is not None:
        raise server.failure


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
    kept = f"kept in {settings.data_dir}" if settings.data_dir else "in memory only"
    rank, servers = settings.share
    place = f" as rank {rank} of {servers}" if servers > 1 else ""
    line = f"paramserver is listening on http://{host}:{port}{place} (state is {kept})"
    if settings.token is None and not is_loopback(settings.host):
        line += "\nwarning: there is no --token, so whoever reaches this port has full access"
    return line


def _stop_with_parent(server: uvicorn.Server) -> None:
    """The parent holds the other end of stdin, which closes however the parent ends."""
    while os.read(0, 4096):
        pass
    server.should_exit = True
