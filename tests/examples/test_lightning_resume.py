import warnings
from contextlib import suppress

import numpy as np
from numpy.testing import assert_allclose, assert_equal

import paramserver as ps

from ..helpers import in_processes
from .running import needs_installed


def plain_twin(example, first_rows):
    """The same training with neither Lightning nor a server."""
    import torch
    from torch import nn

    torch.manual_seed(0)
    rows = nn.Embedding.from_pretrained(torch.from_numpy(first_rows), freeze=False)
    layers = nn.Sequential(rows, nn.BatchNorm1d(example.DIM), nn.Linear(example.DIM, 1))
    optimizers = [
        torch.optim.Adagrad(rows.parameters(), 0.1),
        torch.optim.Adam(layers[1:].parameters(), 0.01),
    ]
    for _ in range(example.EPOCHS):
        for ids, targets in example.data():
            layers.zero_grad()
            nn.functional.mse_loss(layers(ids)[:, 0], targets).backward()
            for optimizer in optimizers:
                optimizer.step()
        for optimizer in optimizers:
            optimizer.param_groups[0]["lr"] *= 0.7
    return {name: tensor.numpy() for name, tensor in layers.state_dict().items()}


def compare(folder):
    import lightning

    from examples import lightning_resume as example

    warnings.simplefilter("error", RuntimeWarning)
    ids = np.arange(example.ITEMS)

    class Crash(Exception):
        pass

    class Watch(lightning.Callback):
        def __init__(self, crash_at=None):
            self.crash_at, self.steps = crash_at, []

        def on_train_batch_start(self, trainer, *_):
            if trainer.global_step == self.crash_at:
                raise Crash
            self.steps.append(trainer.global_step)

    def fit(client, name, steps, crash_at=None):
        watch, weights = Watch(crash_at), None
        with suppress(Crash):
            state = example.fit(client, folder / name, watch).layers.state_dict()
            weights = {key: tensor.numpy() for key, tensor in state.items()}
            weights["0.weight"] = client.table("items").pull(ids)
        assert_equal(watch.steps, list(steps))
        return weights

    with ps.local(checkpoint_dir=folder / "server") as client:
        example.Model(client)
        expected = plain_twin(example, client.table("items").pull(ids))
        uninterrupted = fit(client, "uninterrupted", range(32))
    for key, weights in expected.items():
        assert_allclose(uninterrupted[key], weights, atol=1e-4, err_msg=key)

    # An epoch has 8 steps, so each crash leaves the server ahead of the last checkpoint.
    with ps.local(checkpoint_dir=folder / "server") as client:
        fit(client, "interrupted", range(11), crash_at=11)
        with ps.Client(client.url) as restarted:
            fit(restarted, "interrupted", range(8, 21), crash_at=21)
    with ps.local(checkpoint_dir=folder / "server") as client:  # The server was lost too.
        assert_equal(fit(client, "interrupted", range(16, 32)), uninterrupted)


def test_a_resumed_fit_ends_with_the_weights_of_an_uninterrupted_one(tmp_path):
    needs_installed("torch", "lightning")
    in_processes(compare, [(tmp_path,)])
