"""A server of one's own, for scripts and tests."""

import os
import re
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from ._client import Client
from ._errors import Error

_STOP_SECONDS = 30


@contextmanager
def local(*, worker: int | None = None, token: str = "", **flags: object) -> Iterator[Client]:
    """Start a server on a free loopback port, give a client of it, and stop it afterwards.

    Other keywords are the flags of `paramserver serve`, as in `max_body_size="64MiB"`.
    Other processes reach the server at `client.url`.
    """
    # The caller's PARAMSERVER_ variables describe some other server, perhaps a live one.
    env = {name: value for name, value in os.environ.items() if not name.startswith("PARAMSERVER_")}
    env["PARAMSERVER_TOKEN"] = token
    arguments = [
        f"--{name.replace('_', '-')}={value}"
        for name, value in {"port": 0, **flags}.items()
        if value is not None
    ]
    server = subprocess.Popen(
        [
            sys.executable,
            "-P",
            "-m",
            "paramserver.app",
            "serve",
            "--until-stdin-closes",
            *arguments,
        ],
        env=env,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        # Ctrl-C is for the caller, who may still need the server to clean up.
        start_new_session=True,
    )
    owner = os.getpid()
    try:
        assert server.stdout is not None
        announced = re.search(rb"http://\S+", server.stdout.readline())
        if announced is None:
            raise Error(f"the local server exited with status {server.wait()}; see its message")
        with Client(announced[0].decode(), worker=worker, token=token) as client:
            yield client
    finally:
        if os.getpid() == owner:
            _stop(server)


def _stop(server: "subprocess.Popen[bytes]") -> None:
    with server:
        server.terminate()
        try:
            server.wait(_STOP_SECONDS)
        except subprocess.TimeoutExpired:
            server.kill()
