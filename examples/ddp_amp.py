"""Two processes train under DistributedDataParallel, with mixed precision and an overflow.

python examples/ddp_amp.py

DDP averages the dense gradients, and a sync communicator averages the rows'. One rank overflows
on purpose: both then skip that step, and halve the loss scale.
"""

import multiprocessing
import tempfile
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

import paramserver as ps
from paramserver.torch import Embedding, Optimizer

RANKS, STEPS, BATCH_SIZE, ITEMS, DIM, LR = 2, 30, 32, 20, 4, 0.1
OVERFLOW_STEP, OVERFLOW_RANK = 3, 1
TIMEOUT = 90  # seconds that a rank waits for the other
TABLE: dict[str, Any] = {
    "dim": DIM,
    "optimizer": {"type": "sgd", "lr": LR},
    "initializer": {"type": "normal"},
}


def batches(rank: int) -> Iterator[tuple[Tensor, Tensor]]:
    """Made-up items, whose target is whether they are odd."""
    generator = torch.Generator().manual_seed(rank)
    for ids in torch.randint(ITEMS, (STEPS, BATCH_SIZE), generator=generator):
        yield ids, (ids % 2).float()[:, None]


def make_model(embedding: nn.Module) -> nn.Module:
    torch.manual_seed(0)
    return nn.Sequential(embedding, nn.Tanh(), nn.Linear(DIM, 1))


def train(url: str, rendezvous: str, rank: int) -> dict[str, Any]:
    dist.init_process_group("gloo", rendezvous, timedelta(seconds=TIMEOUT), RANKS, rank)
    with (
        ps.Client(url, worker=rank) as client,
        client.communicator("sync", workers=RANKS, barrier={"timeout": TIMEOUT}) as server,
    ):
        model = make_model(Embedding(server.sparse_table("items", **TABLE)))
        parallel = nn.parallel.DistributedDataParallel(model)
        optimizers = [torch.optim.SGD(model.parameters(), LR), Optimizer(parallel, server)]
        scaler = torch.amp.GradScaler("cpu", init_scale=1024)
        for step, (ids, targets) in enumerate(batches(rank)):
            with torch.autocast("cpu", torch.float16):
                loss = nn.functional.mse_loss(parallel(ids), targets)
            if (step, rank) == (OVERFLOW_STEP, OVERFLOW_RANK):
                loss = loss * 1e38
            scaler.scale(loss).backward()
            for optimizer in optimizers:
                scaler.step(optimizer)
            scaler.update()
            model.zero_grad()
    dist.destroy_process_group()
    dense = {name: weights.tolist() for name, weights in model.state_dict().items()}
    return {"loss": loss.item(), "scale": scaler.get_scale(), "dense": dense}


def launch(url: str) -> list[dict[str, Any]]:
    """What torchrun would do."""
    with (
        tempfile.TemporaryDirectory() as folder,
        ProcessPoolExecutor(RANKS, multiprocessing.get_context("spawn")) as pool,
    ):
        rendezvous = Path(folder, "rendezvous").as_uri()
        jobs = [pool.submit(train, url, rendezvous, rank) for rank in range(RANKS)]
        return [job.result() for job in jobs]


def main() -> None:
    with ps.local() as client:
        for rank, result in enumerate(launch(client.url)):
            print(f"rank {rank}: last loss {result['loss']:.3f}, loss scale {result['scale']:g}")


if __name__ == "__main__":
    main()
