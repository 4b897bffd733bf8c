"""Examples a second of a Criteo-shaped DeepFM: through the server, in plain PyTorch and on FBGEMM.

26 fields with a table each, a 400-400-400 MLP, and batches of 512. Contenders take turns on the
same batches. Trainer and server share the machine.
"""

import argparse
import statistics
import subprocess
import sys
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch

import paramserver as ps
from examples.deepfm.model import DENSE_RULE, DeepFM, Examples
from examples.deepfm.served import ServedEmbeddings, create_table
from paramserver.torch import Optimizer

from .environments import ROOT, python_for
from .plain_deepfm import CRITEO, LAYERS, PlainTrainer, Trainer, dense_optimizer, random_batches

PLAIN, FBGEMM = "Plain PyTorch", "FBGEMM"


class ServedTrainer(Trainer):
    def __init__(self, running: ExitStack, sample: Examples, mode: Any, dense_here: bool) -> None:
        client = running.enter_context(ps.local(worker=0))
        self._server = server = running.enter_context(client.communicator(mode))
        tables = {name: create_table(server, name) for name in sample.by_field()}
        for each, ids in zip(tables.values(), map(np.arange, CRITEO.sizes), strict=True):
            each.table.assign(ids, each.table.pull(ids))  # The others have all their rows too.
        self._embeddings = ServedEmbeddings(tables.__getitem__, sample)
        self.model = DeepFM(self._embeddings, sample, LAYERS)
        self._optimizers = [
            Optimizer(self.model, server, None if dense_here else DENSE_RULE),
            *([dense_optimizer(self.model)] if dense_here else []),
        ]

    def step(self, batch: Examples, upcoming: Examples | None = None) -> None:
        self.model.loss(batch).backward()
        if upcoming is not None:
            self._embeddings.prefetch(upcoming)
        for optimizer in self._optimizers:
            optimizer.step()
            optimizer.zero_grad()

    def drain(self) -> None:
        self._server.flush()


class Fbgemm:
    """A trainer in FBGEMM's own environment."""

    def __init__(self, running: ExitStack) -> None:
        command = [str(python_for("fbgemm")), "-m", "benchmarks.contenders.fbgemm_deepfm"]
        pipe = subprocess.PIPE
        process = subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, cwd=ROOT)
        self._process = running.enter_context(process)

    def read(self) -> str:
        assert self._process.stdout is not None
        return self._process.stdout.readline() or sys.exit(f"{FBGEMM} ended early")

    def turn(self, seed: int, threads: int) -> float:
        print(seed, threads, file=self._process.stdin, flush=True)
        return float(self.read())

    def verify(self) -> None:
        self._process.communicate()
        if self._process.returncode:
            sys.exit(f"{FBGEMM} failed")


def measure(rounds: int, threads: list[int]) -> dict[str, list[float]]:
    """Each contender's median for each number of threads."""
    (sample,) = random_batches(0, 1)
    with ExitStack() as running:
        fbgemm = Fbgemm(running)
        contenders: dict[str, Trainer | Fbgemm] = {
            FBGEMM: fbgemm,
            PLAIN: PlainTrainer(CRITEO.sizes.tolist(), sample, LAYERS),
            "half-async": ServedTrainer(running, sample, "half-async", False),
            "sync": ServedTrainer(running, sample, "sync", False),
            "async": ServedTrainer(running, sample, "async", False),
            "half-async, only embeddings on the server": ServedTrainer(
                running, sample, "half-async", True
            ),
        }
        fbgemm.read()
        rates: dict[str, list[float]] = {name: [] for name in contenders}
        for seed, count in enumerate(threads * rounds):
            for name, contender in contenders.items():
                rates[name].append(contender.turn(seed, count))
        for contender in contenders.values():
            contender.verify()
    return {
        name: [statistics.median(own[n :: len(threads)]) for n in range(len(threads))]
        for name, own in rates.items()
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    options, threads = parser.parse_args(), sorted({1, torch.get_num_threads()})
    medians = measure(options.rounds, threads)
    best = max(medians[FBGEMM])
    print("| Examples a second (of FBGEMM's best) |", *(f"torch threads: {n} |" for n in threads))
    print("|---" * (1 + len(threads)) + "|")
    for name, own in medians.items():
        print(f"| {name} |", *(f"{rate:,.0f} ({rate / best:.0%}) |" for rate in own))


if __name__ == "__main__":
    main()
