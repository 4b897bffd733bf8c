"""Valkey forks and saves under load: VARIANT ROWS ROUNDS FOLDER. A value is as large as our row."""

import os
import socket
import subprocess
import sys
import time
from contextlib import suppress
from functools import partial

import numpy as np
import psutil
import redis

from .under_load import Write, measure

_VALUE = np.random.default_rng(0).bytes(128)  # 16 weights, and Adagrad's state


def connect(port: int) -> Write:
    store = redis.Redis("127.0.0.1", port)
    return lambda numbers: store.mset(dict.fromkeys(numbers.view("V8").tolist(), _VALUE))


def save(store: redis.Redis) -> None:
    store.bgsave()
    while (state := store.info("persistence"))["rdb_bgsave_in_progress"]:
        time.sleep(0.05)
    assert state["rdb_last_bgsave_status"] == "ok"


def main(rows: int, rounds: int, folder: str) -> None:
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]
    flags = {"bind": "127.0.0.1", "port": port, "save": "", "rdbcompression": "no", "dir": folder}
    words = [word for name, value in flags.items() for word in (f"--{name}", str(value))]
    server = subprocess.Popen(["valkey-server", *words], stdout=subprocess.DEVNULL)
    try:
        store = redis.Redis("127.0.0.1", port)
        for _ in range(100):
            with suppress(redis.ConnectionError):
                store.ping()
                break
            time.sleep(0.1)
        write = connect(port)
        for start in range(0, rows, 10_000):
            write(np.arange(start, min(start + 10_000, rows)))
        for _ in range(rounds):
            os.sync()
            measure(partial(connect, port), partial(save, store), psutil.Process(server.pid), rows)
    finally:
        server.kill()


if __name__ == "__main__":
    main(int(sys.argv[2]), int(sys.argv[3]), sys.argv[4])
