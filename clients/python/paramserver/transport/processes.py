"""Starting and stopping server processes on this machine."""

import socket
import subprocess
import sys
from collections.abc import Mapping

SERVER = [sys.executable, "-P", "-m", "paramserver.app"]
_STOP_SECONDS = 30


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


def server_folder(rank: int, copy: int) -> str:
    """Its data directory's name. Copy 0 has that of a server with no standby, and so its data."""
    return f"server-{rank}" + ("-copy-1" if copy else "")


def stop(server: "subprocess.Popen[bytes]") -> None:
    with server:
        server.terminate()
        try:
            server.wait(_STOP_SECONDS)
        except subprocess.TimeoutExpired:
            server.kill()
