"""`paramserver cluster`."""

import os
import queue
import signal
import subprocess
import threading
from pathlib import Path
from typing import Annotated

import typer

from paramserver.transport.processes import SERVER, as_arguments, free_port, stop

from . import parent
from .failure import Failure

_HOST = "127.0.0.1"
_READY, _EXITED, _STOP = range(3)
Events = queue.SimpleQueue[tuple[int, int]]  # what happened, and to which rank


def cluster(
    context: typer.Context,
    servers: Annotated[int, typer.Option(min=1, max=64, help="How many.")] = 2,
    port: Annotated[
        int,
        typer.Option(
            min=0,
            max=65_535 - 64,
            envvar="PARAMSERVER_PORT",
            help="The first server's, and the others follow it. 0 takes free ones.",
        ),
    ] = 8000,
    data_dir: Annotated[
        Path | None,
        typer.Option(envvar="PARAMSERVER_DATA_DIR", help="Each server gets a folder in this."),
    ] = None,
    checkpoint_dir: Annotated[
        str | None,
        typer.Option(envvar="PARAMSERVER_CHECKPOINT_DIR", show_default="in the data directory"),
    ] = None,
    until_stdin_closes: Annotated[bool, typer.Option("--until-stdin-closes", hidden=True)] = False,
) -> None:
    """Run several servers on this machine's loopback. Other flags are passed on to `serve`."""
    for flag in {word.partition("=")[0] for word in context.args} & {"--host", "--peers", "--rank"}:
        raise Failure(f"a local cluster sets {flag} itself; across machines, run `serve` on each")
    ports = [port + rank if port else free_port(_HOST) for rank in range(servers)]
    has_tls = os.environ.get("PARAMSERVER_TLS_CERT") or "--tls-cert" in " ".join(context.args)
    peers = [f"{'https' if has_tls else 'http'}://{_HOST}:{each}" for each in ports]
    events: Events = queue.SimpleQueue()
    for stopping in (signal.SIGINT, signal.SIGTERM):
        signal.signal(stopping, lambda *_: events.put((_STOP, 0)))
    if until_stdin_closes:
        parent.when_it_ends(lambda: events.put((_STOP, 0)))
    processes = []
    try:
        for rank, own_port in enumerate(ports):
            flags = {
                "host": _HOST,
                "port": own_port,
                "peers": ",".join(peers),
                "rank": rank,
                "data_dir": data_dir and data_dir / f"server-{rank}",
                "checkpoint_dir": checkpoint_dir or (data_dir and data_dir / "checkpoints"),
                "until_stdin_closes": True,
            }
            processes.append(_start(rank, [*context.args, *as_arguments(flags)], events))
        _supervise(peers, events)
    finally:
        for process in processes:
            process.terminate()
        for process in processes:
            stop(process)


def _start(rank: int, arguments: list[str], events: Events) -> "subprocess.Popen[bytes]":
    process = subprocess.Popen(
        [*SERVER, "serve", *arguments],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        start_new_session=True,
    )

    def watch() -> None:
        assert process.stdout is not None
        if process.stdout.readline():
            events.put((_READY, rank))
        process.wait()
        events.put((_EXITED, rank))

    threading.Thread(target=watch, daemon=True).start()
    return process


def _supervise(peers: list[str], events: Events) -> None:
    starting = len(peers)
    while True:
        event, rank = events.get()
        if event == _STOP:
            return
        if event == _EXITED:
            raise Failure(f"server {rank} ({peers[rank]}) has exited, so the others are stopped")
        starting -= 1
        if starting == 0:
            print(f"{len(peers)} servers are listening; call any: {' '.join(peers)}", flush=True)
