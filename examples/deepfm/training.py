"""What a trainer does in an epoch, and how the result is judged."""

from functools import partial
from itertools import chain, pairwise
from typing import Any

import torch

import paramserver as ps
from paramserver.torch import Optimizer, load_dense

from .model import DENSE_RULE, DeepFM, Examples, auc
from .served import ServedEmbeddings, create_table


def train_epoch(
    url: str, worker: int, examples: Examples, epoch: int, done: int, options: Any
) -> None:
    """All trainers together have `done` this many of the epoch's examples already."""
    torch.set_num_threads(1)
    torch.manual_seed(0)
    order = torch.randperm(len(examples.labels), generator=torch.Generator().manual_seed(epoch))
    own = order[done + worker :: options.trainers]
    batches = map(examples.take, own.split(options.batch_size) if len(own) else ())
    with (
        ps.Client(url, worker=worker) as client,
        client.communicator(options.mode, workers=options.trainers) as server,
    ):
        embeddings = ServedEmbeddings(partial(create_table, server), examples)
        model = DeepFM(embeddings, examples, options.layers)
        optimizer = Optimizer(model, server, DENSE_RULE)
        for step, (batch, upcoming) in enumerate(pairwise(chain(batches, [None])), 1):
            assert batch is not None
            model.loss(batch).backward()
            if upcoming is not None:
                embeddings.prefetch(upcoming)
            optimizer.step()
            optimizer.zero_grad()
            done += options.trainers * options.batch_size
            # Not after the epoch's last step, which some trainers may have no examples for.
            if options.save_every and step % options.save_every == 0 and done < len(order):
                server.checkpoint(f"epoch-{epoch}-at-{done}", meta={"epoch": epoch, "done": done})


def evaluate(client: ps.Client, test: Examples, options: Any) -> float:
    model = DeepFM(ServedEmbeddings(client.table, test), test, options.layers).eval()
    load_dense(model, client)
    with torch.no_grad():
        batches = map(test.take, torch.arange(len(test.labels)).split(8192))
        return auc(torch.cat([model(batch) for batch in batches]), test.labels)
