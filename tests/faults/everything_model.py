"""The model and the sync job of `everything.py`."""

import numpy as np
import torch

import paramserver as ps
from paramserver.torch import EmbeddingBag, EmbeddingCollection, Optimizer

WORKERS, _DIM, _BATCH, _VOCABULARY = 2, 8, 32, 3_000
_ADAGRAD = {"optimizer": {"type": "adagrad", "lr": 0.1}}
_TABLES = {
    "words": _ADAGRAD | {"keep_keys": True},
    "tags": _ADAGRAD | {"keep_keys": True, "dtype": "bfloat16"},
    "users": {"optimizer": {"type": "rowwise_adagrad", "lr": 0.1}, "dtype": "int8"},
    "items": {"optimizer": {"type": "adam", "lr": 0.01}, "dtype": "float16"},
}
_ON_DISK = {"storage": {"type": "disk", "memory": "16KiB"}}


class Model(torch.nn.Module):
    def __init__(self, tables):
        super().__init__()
        self.features = EmbeddingCollection(tables | {"tags": EmbeddingBag(tables["tags"])})
        self.head = torch.nn.Linear(len(tables) * _DIM, 1)
        with torch.no_grad():  # Torch's random numbers are shared by the workers' threads.
            self.head.weight.copy_(torch.linspace(-1, 1, len(tables) * _DIM))
            self.head.bias.zero_()

    def forward(self, inputs):
        return self.head(torch.cat(list(self.features(inputs).values()), dim=1))[:, 0]


def _batch(data):
    words, users, items = data.integers(0, _VOCABULARY, (3, _BATCH))
    tags = [[f"tag {n}" for n in data.integers(0, 300, data.integers(4))] for _ in words]
    inputs = {"words": [f"wörd {n}" for n in words], "tags": tags}
    inputs |= {"users": torch.from_numpy(users), "items": torch.from_numpy(items)}
    return inputs, torch.from_numpy(np.sin(words + users + items)).float()


def train(steps, limit, url, seed, worker, on_disk, wait):
    """`wait` is called before each step, and gives whether to take it."""
    torch.set_num_threads(1)
    data = np.random.default_rng([seed, worker])
    with (
        ps.Client(url, worker=worker, timeout=300, connect_timeout=60) as client,
        client.communicator("sync", workers=WORKERS) as server,
    ):
        configs = _TABLES | {"items": _TABLES["items"] | (_ON_DISK if on_disk else {})}
        model = Model({n: server.sparse_table(n, dim=_DIM, **own) for n, own in configs.items()})
        optimizer = Optimizer(model, server, dense={"type": "adam", "lr": 0.01})
        schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.999)
        upcoming = _batch(data)
        while wait(steps.value):
            (inputs, targets), upcoming = upcoming, _batch(data)
            (model(inputs) - targets).square().mean().backward()
            model.features.prefetch(upcoming[0])
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
            steps.value += 1
