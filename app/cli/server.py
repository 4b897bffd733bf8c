"""The server's process: its socket, uvicorn, and how it stops."""

import signal
import socket
from collections.abc import Callable
from functools import partial
from types import FrameType
from typing import Any, cast

import orjson
import uvicorn
from fastapi import FastAPI

import paramserver as ps
from paramserver.protocol.layout import SPARE
from paramserver.transport import probing

from ..api.http_protocol import ArrayProtocol
from ..engine import Service
from ..main import create_app
from ..settings import Settings, is_loopback
from ..standby import Pair
from ..storage import Damaged
from ..storage.data_dir import InUse
from ..tables.refusals import Refusal
from . import logs, parent, tuning
from .failure import Failure

# Longer than any client's, so that the server never closes a connection that is about to be used.
_KEEP_ALIVE_SECONDS = 120
_DRAIN_SECONDS = 10


class _Server(uvicorn.Server):
    def __init__(
        self, config: uvicorn.Config, app: FastAPI, announcement: Callable[[], str]
    ) -> None:
        super().__init__(config)
        self._app = app
        self._service: Service | Pair = app.state.service
        self._announcement: Callable[[], str] | None = announcement
        self.failure: BaseException | None = None

    async def on_tick(self, counter: int) -> bool:
        if self._app.state.running.done():
            self.failure = self._app.state.running.exception()
            return True
        if self._announcement and self._service.started.is_set():
            print(self._announcement(), flush=True)
            self._announcement = None
        # A request takes this list as it arrives. Change it in place, so that one which has waited
        # at a barrier is answered with the present date.
        headers = self.server_state.default_headers
        should_exit = await super().on_tick(counter)
        headers[:] = self.server_state.default_headers
        self.server_state.default_headers = headers
        return should_exit

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        if isinstance(self._service, Pair) and self.failure is None:
            await self._service.hand_over()
        self._service.release_waiters()
        await super().shutdown(sockets)

    def stop_with_parent(self) -> None:
        if isinstance(self._service, Pair):
            self._service.stop_with_other_copy()
        self.should_exit = True

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        # uvicorn's own raises the signal again after draining, and so exits with 143.
        self.force_exit = self.should_exit and sig == signal.SIGINT
        self.should_exit = True


def run(settings: Settings, until_stdin_closes: bool) -> None:
    tuning.reuse_buffers()
    tuning.allow_connections()
    logs.configure(settings)
    try:
        app = create_app(settings)
    except Refusal as refusal:
        raise Failure(refusal.detail) from None
    except ps.InvalidInput as error:
        raise Failure(f"--tls-ca: {error}") from None
    except (InUse, OSError) as error:
        raise Failure(f"--data-dir: {error}") from None
    except (ImportError, ValueError) as error:
        raise Failure(
            f"--checkpoint-dir: {error}. For s3:// or sftp://, install the extra of that name"
        ) from None
    config = uvicorn.Config(
        app,
        http=cast(Any, partial(ArrayProtocol, settings)),
        ssl_certfile=settings.tls_cert,
        ssl_keyfile=settings.tls_key,
        log_config=None,
        ws="none",
        log_level="warning",
        access_log=False,
        proxy_headers=False,
        server_header=False,
        timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=_DRAIN_SECONDS,
    )
    try:
        config.load()
    except OSError as error:
        raise Failure(f"--tls-cert and --tls-key must be a matching pair in PEM: {error}") from None
    tuning.collect_less()
    with _listen(settings) as listener:
        announcement = partial(
            _announcement, settings, listener.getsockname()[1], app.state.service
        )
        server = _Server(config, app, announcement)
        if until_stdin_closes:
            parent.when_it_ends(server.stop_with_parent)
        server.run([listener])
    if isinstance(server.failure, Damaged | Refusal | OSError):
        raise Failure(str(server.failure))
    if server.failure is not None:
        raise server.failure


def _listen(settings: Settings) -> socket.socket:
    family = socket.AF_INET6 if ":" in settings.host else socket.AF_INET
    try:
        listener = socket.create_server((settings.host, settings.port), family=family)
    except OSError as error:
        raise Failure(
            f"cannot listen on {settings.host} port {settings.port}: {error.strerror}. "
            "Choose another --host or --port."
        ) from None
    # Connections inherit these, which end those of callers that vanish or never read their reply.
    for option in probing(seconds=3 * settings.max_stall):
        listener.setsockopt(*option)
    return listener


def _announcement(settings: Settings, port: int, served: Service | Pair) -> str:
    """`paramserver cluster` reads the place from it."""
    host = f"[{settings.host}]" if ":" in settings.host else settings.host
    kept = f"kept in {settings.data_dir}" if settings.data_dir else "in memory only"
    scheme = "https" if settings.tls_cert else "http"
    service = served.service if isinstance(served, Pair) else served
    layout = service.layout()
    rank, servers = service.engine.share.rank, layout.servers
    place = f" as rank {rank} of {servers}" if servers > 1 else ""
    if settings.is_paired:
        place = f" as copy {settings.copy_} of rank {rank} of {servers}"
    place += f" after a resize to {','.join(layout.entries)}" if layout.version else ""
    place = " as a spare" if rank == SPARE else place
    place = f" as a replica of {settings.follow}" if settings.follow else place
    line = f"paramserver is listening on {scheme}://{host}:{port}{place} (state is {kept})"
    if settings.token is None and not is_loopback(settings.host):
        line += "; whoever reaches it has full access"
    return line if settings.log_format == "text" else orjson.dumps({"message": line}).decode()
