"""One trainer process."""

import signal
from typing import Any

import paramserver as ps

from .model import TABLE_CONFIG, Examples, gradients


def train(url: str, worker: int, examples: Examples, steps: int, progress: Any) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent stops us.
    with ps.Client(url, worker=worker, token="") as client:
        users = client.sparse_table("users", **TABLE_CONFIG)
        items = client.sparse_table("items", **TABLE_CONFIG)
        for batch in examples.batches(steps, seed=worker):
            with client.batch() as request:
                user_rows = request.pull(users, batch.users)
                item_rows = request.pull(items, batch.items)
            user_grads, item_grads = gradients(batch, user_rows.result(), item_rows.result())
            with client.batch() as request:
                request.push(users, batch.users, user_grads)
                request.push(items, batch.items, item_grads)
            progress[worker] += 1
