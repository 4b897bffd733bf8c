"""A server of one's own, for scripts and tests."""

import importlib.util
import os
import re
import subprocess
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from ._client import Client
from .protocol.errors import Error
from .transport.processes import SERVER, as_arguments, stop


@contextmanager
def local(
    *,
    servers: int = 1,
    standbys: bool = False,
    worker: int | None = None,
    token: str = "",
    **flags: object,
) -> Iterator[Client]:
    """Run a server on a free loopback port for the length of a `with` block.

    The server is a child process, which also ends if yours does. Other processes reach it at
    `client.url`. It ignores the `PARAMSERVER_` environment variables.

    Args:
        servers: The number of servers. More than one makes a cluster.
        standbys: Give each server a hot standby. Without `data_dir`, they use a temporary one.
        worker: The client's worker number.
        token: A token for the server to require. By default it requires none.
        **flags: Flags of `paramserver serve`, as in `max_body_size="64MiB"`.

    Yields:
        A client of the server.

    Raises:
        Error: The server did not start, or only the client package is installed.

    Example:
        ```python
        with ps.local(data_dir="state") as client:
            assert client.info()["durable"]
        ```
    """
    shape = (
        {} if servers == 1 and not standbys else {"servers": servers, "standbys": bool(standbys)}
    )
    flags = {"port": 0, "log_level": "warning", **shape, **flags}
    server = launch("cluster" if shape else "serve", token, flags)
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
