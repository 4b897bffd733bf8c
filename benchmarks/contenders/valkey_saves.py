"""Valkey forks and saves under load: VARIANT ROWS ROUNDS FOLDER. A value is as large as our row."""

import os
import sys
import time
from functools import partial

import numpy as np
import redis

from .under_load import Write, measure
from .valkey_process import valkey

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
    with valkey(folder) as (port, server):
        store = redis.Redis("127.0.0.1", port)
        write = connect(port)
        for start in range(0, rows, 10_000):
            write(np.arange(start, min(start + 10_000, rows)))
        for _ in range(rounds):
            os.sync()
            measure(partial(connect, port), partial(save, store), server, rows)


if __name__ == "__main__":
    main(int(sys.argv[2]), int(sys.argv[3]), sys.argv[4])
