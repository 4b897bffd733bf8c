"""A Valkey server of one's own, on loopback."""

import socket
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import psutil
import redis


@contextmanager
def valkey(folder: str) -> Iterator[tuple[int, psutil.Process]]:
    """Its port and its process."""
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]
    flags = {"bind": "127.0.0.1", "port": port, "save": "", "rdbcompression": "no", "dir": folder}
    words = [word for name, value in flags.items() for word in (f"--{name}", str(value))]
    server = subprocess.Popen(["valkey-server", *words], stdout=subprocess.DEVNULL)
    try:
        for _ in range(100):
            with suppress(redis.ConnectionError):
                redis.Redis("127.0.0.1", port).ping()
                break
            time.sleep(0.1)
        yield port, psutil.Process(server.pid)
    finally:
        server.kill()
