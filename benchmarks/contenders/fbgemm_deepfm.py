"""The DeepFM example's model on FBGEMM's fused CPU kernel. Each line of stdin asks for a turn."""

import sys

import torch
from fbgemm_gpu import (  # type: ignore[import-not-found]
    split_table_batched_embeddings_ops_training as tbe,
)
from torch import Tensor, nn

from examples.deepfm.model import SPARSE_RULE, STD, WIDTH, DeepFM, Examples

from ..plain_deepfm import CRITEO, LAYERS, Trainer, dense_optimizer, random_batches


class FusedEmbeddings(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        place = tbe.EmbeddingLocation.HOST, tbe.ComputeDevice.CPU
        self.tables = tbe.SplitTableBatchedEmbeddingBagsCodegen(
            [(int(size), WIDTH, *place) for size in CRITEO.sizes],
            optimizer=tbe.OptimType.EXACT_ADAGRAD,
            learning_rate=SPARSE_RULE["lr"],
        )
        for weights in self.tables.split_embedding_weights():
            weights.normal_(std=STD)
        for (squares,) in self.tables.split_optimizer_states():
            squares.fill_(SPARSE_RULE["initial_accumulator_value"])
        self._offsets = torch.arange(CRITEO.tables * CRITEO.ids + 1)

    def forward(self, batch: Examples) -> Tensor:
        rows: Tensor = self.tables(batch.ids.T.reshape(-1), self._offsets)
        return rows.view(*batch.ids.shape, WIDTH)


class FusedTrainer(Trainer):
    def __init__(self) -> None:
        self.model = DeepFM(FusedEmbeddings(), random_batches(0, 1)[0], LAYERS)
        self._optimizer = dense_optimizer(self.model)

    def step(self, batch: Examples, upcoming: Examples | None = None) -> None:
        self.model.loss(batch).backward()  # which steps the rows
        self._optimizer.step()
        self._optimizer.zero_grad()


def main() -> None:
    trainer = FusedTrainer()
    print("ready", flush=True)
    for line in sys.stdin:
        print(trainer.turn(*map(int, line.split())), flush=True)
    trainer.verify()


if __name__ == "__main__":
    main()
