"""Valkey with a float32 row under each 8-byte key, read by MGET through redis-py and hiredis.

It prints its resident bytes a row. Then it takes a turn for each seed on stdin.
"""

import json
import sys
from tempfile import TemporaryDirectory

import numpy as np
import redis

from .reading import DIM, ROWS, Ids, Weights, check, chunks, turn
from .valkey_process import valkey


def main() -> None:
    with TemporaryDirectory() as folder, valkey(folder) as (port, server):
        store, empty = redis.Redis("127.0.0.1", port), server.memory_info().rss

        def read(ids: Ids) -> Weights:
            rows = store.mget(ids.view("V8").tolist())
            return np.frombuffer(b"".join(rows), np.float32).reshape(-1, DIM)

        for ids, weights in chunks():
            rows = weights.view(f"V{4 * DIM}").ravel().tolist()
            store.mset(dict(zip(ids.view("V8").tolist(), rows, strict=True)))
        check(read, tolerance=0)
        print((server.memory_info().rss - empty) / ROWS, flush=True)
        for seed in sys.stdin:
            print(json.dumps(turn(read, int(seed))), flush=True)


if __name__ == "__main__":
    main()
