"""One trainer process. The loop is the same in every mode."""

import signal
from itertools import chain, pairwise
from typing import Any

import paramserver as ps

from .model import Examples, gradients

TRAINERS = 2


def train(
    reach: dict[str, Any],
    config: dict[str, Any],
    worker: int,
    mode: Any,
    examples: Examples,
    steps: int,
    progress: Any,
) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent stops us.
    with (
        ps.Client(**reach, worker=worker) as client,
        client.communicator(mode, workers=TRAINERS) as server,
    ):
        users = server.sparse_table("users", **config)
        items = server.sparse_table("items", **config)
        for batch, upcoming in pairwise(chain(examples.batches(steps, seed=worker), [None])):
            assert batch is not None
            rows = users.pull(batch.users), items.pull(batch.items)
            if upcoming is not None:
                users.prefetch(upcoming.users)
                items.prefetch(upcoming.items)
            user_grads, item_grads = gradients(batch, *rows)
            users.push(batch.users, user_grads)
            items.push(batch.items, item_grads)
            server.step()
            progress[worker] += 1
