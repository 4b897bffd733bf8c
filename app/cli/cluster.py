"""`paramserver cluster`."""

import os
import queue
import re
import signal
import subprocess
import sys
import tempfile
import threading
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Annotated, NamedTuple

import typer

from paramserver.transport.processes import SERVER, as_arguments, free_port, server_folder, stop
from paramserver.transport.routes import urls_in

from . import parent
from .failure import Failure

_HOST = "127.0.0.1"
_OWN_FLAGS = {"--host", "--peers", "--rank", "--copy"}
_PAUSE_SECONDS = 1.0  # before a restart
_READY, _EXITED, _RESTART, _STOP = range(4)
Events = queue.SimpleQueue[tuple[int, int]]  # what happened, and to which server in the list


class _Server(NamedTuple):
    rank: int
    url: str
    arguments: list[str]


def cluster(
    context: typer.Context,
    servers: Annotated[int, typer.Option(min=1, max=64, help="How many.")] = 2,
    standbys: Annotated[
        bool, typer.Option("--standbys", help="Give each server a hot standby.")
    ] = False,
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
    given = {word.partition("=")[0] for word in context.args}
    for flag in given & _OWN_FLAGS:
        raise Failure(f"a local cluster sets {flag} itself; across machines, run `serve` on each")
    if data_dir and not standbys and any(data_dir.expanduser().glob("server-*-copy-1")):
        raise Failure(
            f"{data_dir} has standbys, whose data may be the newest. Give --standbys; or save a "
            "checkpoint with it, and --restore that into another directory"
        )
    count = servers * (2 if standbys else 1)
    ports = [port + number if port else free_port(_HOST) for number in range(count)]
    has_tls = os.environ.get("PARAMSERVER_TLS_CERT") or "--tls-cert" in given
    urls = [f"{'https' if has_tls else 'http'}://{_HOST}:{each}" for each in ports]
    events: Events = queue.SimpleQueue()
    for stopping in (signal.SIGINT, signal.SIGTERM):
        signal.signal(stopping, lambda *_: events.put((_STOP, 0)))
    if until_stdin_closes:
        parent.when_it_ends(lambda: events.put((_STOP, 0)))
    with ExitStack() as cleanup:
        if standbys and data_dir is None:
            data_dir = Path(cleanup.enter_context(tempfile.TemporaryDirectory("", "paramserver-")))
        common = {
            "host": _HOST,
            "peers": ",".join("+".join(urls[rank::servers]) for rank in range(servers)),
            "checkpoint_dir": checkpoint_dir or (data_dir and data_dir / "checkpoints"),
            "until_stdin_closes": True,
        }
        if standbys and data_dir and "--coordinator" not in given:
            common["coordinator"] = data_dir / "coordinator"
        planned = []
        for number, url in enumerate(urls):
            copy, rank = divmod(number, servers)
            own = {
                "port": ports[number],
                "rank": rank,
                "copy": copy if standbys else None,
                "data_dir": data_dir and data_dir / server_folder(rank, copy),
            }
            planned.append(_Server(rank, url, [*context.args, *as_arguments(common | own)]))
        _supervise(planned, standbys, events)


def _start(
    number: int, arguments: list[str], events: Events, said: dict[int, str]
) -> "subprocess.Popen[bytes]":
    process = subprocess.Popen(
        [*SERVER, "serve", *arguments],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        start_new_session=True,
    )

    def watch() -> None:
        assert process.stdout is not None
        if line := process.stdout.readline():
            said[number] = line.decode(errors="replace")
            events.put((_READY, number))
        process.wait()
        events.put((_EXITED, number))

    threading.Thread(target=watch, daemon=True).start()
    return process


def _members(servers: list[_Server], said: dict[int, str]) -> list[str]:
    """The URLs that take calls. After a resize, the data directories decide that."""
    lead = " ".join(said[number] for number, server in enumerate(servers) if server.rank == 0)
    if (resized := re.search(r"after a resize to (\S+)", lead)) is None:
        return [server.url for server in servers]
    listed = urls_in(resized[1])
    spares = {server.rank for number, server in enumerate(servers) if "as a spare" in said[number]}
    for server in servers:
        if (server.url in listed) == (server.rank in spares):
            state = "has left it" if server.rank in spares else "is not among those"
            raise Failure(
                f"this data's cluster was resized to {resized[1]}, and server {server.rank} "
                f"({server.url}) {state}. Give the --port and --servers that it had before the "
                "resize; or the present --servers, with rank N's data in the folder server-N"
            )
    members = [server.url for server in servers if server.rank not in spares]
    for url in [url for url in listed if url not in members]:
        print(f"a resize has added {url}, which you must start yourself", file=sys.stderr)
    return members


def _supervise(servers: list[_Server], standbys: bool, events: Events) -> None:
    processes: dict[int, subprocess.Popen[bytes]] = {}
    starting = set(range(len(servers)))
    said: dict[int, str] = {}  # what each printed when it was ready
    is_announced = False
    try:
        for number, server in enumerate(servers):
            processes[number] = _start(number, server.arguments, events, said)
        left = list(servers)
        while (event := events.get())[0] != _STOP:
            what, number = event
            server = servers[number]
            name = f"server {server.rank} ({server.url})"
            if what == _RESTART:
                starting.add(number)
                processes[number] = _start(number, server.arguments, events, said)
            elif what == _READY:
                starting.remove(number)
            else:
                stop(exited := processes.pop(number))
                cannot_start = number in starting and exited.returncode > 0
                if cannot_start:
                    left.remove(server)
                if not (standbys and is_announced and any(s.rank == server.rank for s in left)):
                    raise Failure(f"{name} has exited, so the others are stopped")
                outcome = "cannot start again" if cannot_start else "has exited, and starts again"
                print(f"{name} {outcome}", file=sys.stderr, flush=True)
                if not cannot_start:
                    timer = threading.Timer(_PAUSE_SECONDS, events.put, [(_RESTART, number)])
                    timer.daemon = True
                    timer.start()
            if not starting and not is_announced:
                is_announced = True
                urls = _members(servers, said)
                print(f"{len(urls)} servers are listening; call any: {' '.join(urls)}", flush=True)
    finally:
        # SIGTERM would make each primary hand over to a standby that is stopping too.
        for number, process in processes.items():
            assert process.stdin is not None
            process.stdin.close()
            if number in starting:  # It may not be watching its stdin yet.
                process.terminate()
        for process in processes.values():
            with suppress(subprocess.TimeoutExpired):
                process.wait(_PAUSE_SECONDS)
            stop(process)
