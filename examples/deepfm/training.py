"""What a trainer does in an epoch, and how the result is judged."""

from functools import partial
from itertools import chain, pairwise
from typing import Any

import torch

import paramserver as ps
from paramserver.torch import Optimizer, load_dense

from .model import DENSE_RULE, DeepFM, Examples, auc
from .served import ServedEmbeddings, create_table


def train_epoch(url: str, worker: int, examples: Examples, epoch: int, options: Any) -> None:
    torch.set_num_threads(1)
    torch.manual_seed(0)
    order = torch.randperm(len(examples.labels), generator=torch.Generator().manual_seed(epoch))
    batches = map(examples.take, order[worker :: options.trainers].split(options.batch_size))
    with (
        ps.Client(url, worker=worker) as client,
        client.communicator(options.mode, workers=options.trainers) as server,
    ):
        embeddings = ServedEmbeddings(partial(create_table, server), examples)
        model = DeepFM(embeddings, examples, options.layers)
        optimizer = Optimizer(model, server, DENSE_RULE)
        for batch, upcoming in pairwise(chain(batches, [None])):
            assert batch is not None
            model.loss(batch).backward()
            if upcoming is not None:
                embeddings.prefetch(upcoming)
            optimizer.step()
            optimizer.zero_grad()


def evaluate(client: ps.Client, test: Examples, options: Any) -> float:
    model = DeepFM(ServedEmbeddings(client.table, test), test, options.layers).eval()
    load_dense(model, client)
    with torch.no_grad():
        batches = map(test.take, torch.arange(len(test.labels)).split(8192))
        return auc(torch.cat([model(batch) for batch in batches]), test.labels)
