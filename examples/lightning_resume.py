"""Lightning, with save and resume. Stop it, and run it again with the same folder.

pip install lightning && python examples/lightning_resume.py FOLDER

A Lightning checkpoint holds neither the rows nor the state of the server's optimizers. So each one
names a server checkpoint of the same step, and the two are loaded together.
"""

import argparse
import secrets
from pathlib import Path
from typing import Any

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

import paramserver as ps
from paramserver.torch import Embedding, Optimizer

ITEMS, DIM, EPOCHS = 50, 4, 4


class Model(lightning.LightningModule):
    def __init__(self, client: ps.Client) -> None:
        super().__init__()
        self.client = client
        items = client.sparse_table("items", dim=DIM, optimizer={"type": "adagrad", "lr": 0.1})
        self.layers = nn.Sequential(Embedding(items), nn.BatchNorm1d(DIM), nn.Linear(DIM, 1))

    def training_step(self, batch: list[Tensor]) -> Tensor:
        ids, targets = batch
        loss = nn.functional.mse_loss(self.layers(ids)[:, 0], targets)
        self.log("loss", loss, prog_bar=True)
        return loss

    def configure_optimizers(self) -> dict[str, Any]:
        optimizer = Optimizer(self, self.client, dense={"type": "adam", "lr": 0.01})
        schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, gamma=0.7)
        return {"optimizer": optimizer, "lr_scheduler": schedule}

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        # A resumed fit may reach this step again, while an older file still names the first save.
        name = f"step-{self.global_step}-{secrets.token_hex(4)}"
        self.client.save_checkpoint(name)
        checkpoint["paramserver"] = name

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self.client.load_checkpoint(checkpoint["paramserver"])


def data() -> DataLoader[tuple[Tensor, ...]]:
    """Made-up items, whose target is whether they are odd."""
    ids = torch.randint(ITEMS, (256,), generator=torch.Generator().manual_seed(0))
    return DataLoader(TensorDataset(ids, (ids % 2).float()), batch_size=32)


def fit(client: ps.Client, folder: Path, *callbacks: lightning.Callback) -> Model:
    """Goes on from the folder's checkpoint, if it has one."""
    torch.manual_seed(0)
    model, saved = Model(client), folder / "latest.ckpt"
    saver = ModelCheckpoint(folder, saved.stem, enable_version_counter=False)
    trainer = lightning.Trainer(
        max_epochs=EPOCHS, devices=1, callbacks=[saver, *callbacks], logger=False
    )
    trainer.fit(model, data(), ckpt_path=saved if saved.exists() else None, weights_only=True)
    return model


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    with ps.local(checkpoint_dir=folder / "server") as client:
        fit(client, folder)


if __name__ == "__main__":
    main()
