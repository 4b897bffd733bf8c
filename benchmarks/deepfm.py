"""Examples per second of a Criteo-shaped DeepFM, through the server and in plain PyTorch.

26 fields, dim 16, a 400-400-400 MLP, batches of 512, 1M rows. Trainer and server share the machine.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from contextlib import ExitStack
from itertools import pairwise
from typing import Any

import numpy as np
import torch

import paramserver as ps
from examples.deepfm.data import Examples
from examples.deepfm.model import DENSE_RULE, DeepFM, features, open_tables, served_embeddings
from paramserver.torch import Optimizer

from .plain_deepfm import PlainTrainer

ROWS, FIELDS, BATCH, LAYERS, STEPS = 1_000_000, 26, 512, [400, 400, 400], 30
Train = Callable[[list[Examples]], None]


def random_batch() -> Examples:
    ids, numbers = torch.randint(1, ROWS, (BATCH, FIELDS)), torch.rand(BATCH, 13)
    return Examples(ids, ids[:, :0], numbers, (numbers[:, 0] > 0.5).float())


def plain() -> tuple[DeepFM, Train]:
    trainer = PlainTrainer(ROWS, random_batch(), LAYERS)

    def train(batches: list[Examples]) -> None:
        for batch in batches[:-1]:
            trainer.step(batch)

    return trainer.model, train


def served(running: ExitStack, mode: Any, dense_here: bool) -> tuple[DeepFM, Train]:
    client = running.enter_context(ps.local(worker=0))
    server = running.enter_context(client.communicator(mode))
    tables = open_tables(server)
    for each in tables:
        each.table.assign(np.arange(ROWS), each.table.pull(np.arange(ROWS)))
    embeddings = served_embeddings(*tables)
    model = DeepFM(embeddings, random_batch(), LAYERS)
    optimizer = Optimizer(model, server, None if dense_here else DENSE_RULE)
    optimizers = [optimizer, torch.optim.Adam(model.parameters())][: 1 + dense_here]

    def train(batches: list[Examples]) -> None:
        for batch, upcoming in pairwise(batches):
            model.loss(batch).backward()
            embeddings.prefetch(features(upcoming))
            for each in optimizers:
                each.step()
                each.zero_grad()
        server.flush()

    return model, train


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    options, threads = parser.parse_args(), sorted({1, torch.get_num_threads()})
    with ExitStack() as running:
        contenders = {
            "Plain PyTorch": plain(),
            "half-async": served(running, "half-async", False),
            "sync": served(running, "sync", False),
            "async": served(running, "async", False),
            "half-async, only embeddings on the server": served(running, "half-async", True),
        }
        rates: dict[tuple[str, int], list[float]] = {
            (c, t): [] for c in contenders for t in threads
        }
        for _ in range(options.rounds):
            batches = [random_batch() for _ in range(STEPS + 1)]
            for (name, count), own in rates.items():
                torch.set_num_threads(count)
                start = time.perf_counter()
                contenders[name][1](batches)
                own.append(STEPS * BATCH / (time.perf_counter() - start))
        for name, (model, _) in contenders.items():
            if (loss := model.loss(random_batch()).item()) > 0.6:
                raise AssertionError(f"{name} has not learned: its loss is {loss}")
    medians = {key: statistics.median(own) for key, own in rates.items()}
    best = max(medians["Plain PyTorch", count] for count in threads)
    print("| Examples a second (of plain's best) |", *(f"torch threads: {n} |" for n in threads))
    print("|---" * (1 + len(threads)) + "|")
    for name in contenders:
        cells = [f"{medians[name, n]:,.0f} ({medians[name, n] / best:.0%})" for n in threads]
        print(f"| {name} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
