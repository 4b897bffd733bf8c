"""A server of one's own, for scripts and tests."""

import importlib.util
import os
import re
import socket
import subprocess
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from ._client import Client
from ._errors import Error

SERVER = [sys.executable, "-P", "-m", "paramserver.app"]
_STOP_SECONDS = 30


@contextmanager
def local(
    *, servers: int = 1, worker: int | None = None, token: str = "", **flags: object
) -> Iterator[Client]:
    """Start a server on a free loopback port, give a client of it, and stop it afterwards.

    With `servers`, it is a cluster of so many. Other keywords are the flags of `paramserver serve`,
    as in `max_body_size="64MiB"`. Other processes reach the server at `client.url`.
    """
    command, size = ("serve", None) if servers == 1 else ("cluster", servers)
    server = launch(command, token, {"port": 0, "log_level": "warning", "servers": size, **flags})
    ca: Any = flags.get("tls_ca")
    owner = os.getpid()
    try:
        assert server.stdout is not None
        announced = re.search(rb"https?://\S+", server.stdout.readline())
        if announced is None:
            raise Error(f"the local server exited with status {server.wait()}; see its message")
        with Client(announced[0].decode(), worker=worker, token=token, ca=ca) as client:
            yield client
    finally:
        if os.getpid() == owner:
            stop(server)


def launch(command: str, token: str, flags: Mapping[str, object]) -> "subprocess.Popen[bytes]":
    """A server that prints one line when it is ready, and ends when this process does."""
    if importlib.util.find_spec("paramserver.app") is None:
        raise Error("only the client is installed; to run a server, install all of paramserver")
    # The caller's PARAMSERVER_ variables describe some other server, perhaps a live one.
    env = {name: value for name, value in os.environ.items() if not name.startswith("PARAMSERVER_")}
    return subprocess.Popen(
        [*SERVER, command, "--until-stdin-closes", *as_arguments(flags)],
        env=env | {"PARAMSERVER_TOKEN": token},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        # Ctrl-C is for the caller, who may still need the server to clean up.
        start_new_session=True,
    )


def free_port(host: str = "127.0.0.1") -> int:
    """A port that the system gives to no one else in the minute that a server may take to start."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    with socket.create_server((host, 0), family=family) as listener:
        port: int = listener.getsockname()[1]
        with socket.create_connection((host, port)):
            listener.accept()[0].close()  # The end that closes first lingers in TIME_WAIT.
    return port


def as_arguments(flags: Mapping[str, object]) -> list[str]:
    return [
        f"--{name.replace('_', '-')}" + ("" if value is True else f"={value}")
        for name, value in flags.items()
        if value is not None and value is not False
    ]


def stop(server: "subprocess.Popen[bytes]") -> None:
    with server:
        server.terminate()
        try:
            server.wait(_STOP_SECONDS)
        except subprocess.TimeoutExpired:
            server.kill()
