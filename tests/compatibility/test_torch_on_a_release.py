"""`Optimizer` on a release's server, which takes neither `lr_scale` nor `skip`."""

import pytest

import paramserver as ps

from ..torch.twins import assert_same, torch, train, twins


def test_it_trains_as_torch_does_and_warns_of_a_layer_that_it_cannot_hold_still(release, tmp_path):
    with release.servers(1, tmp_path) as server, ps.Client(server.url) as client:
        pairs = twins(client, "dense")
        for model, optimizer in pairs:
            torch.optim.lr_scheduler.ConstantLR(optimizer, 0.5)
            model.head.bias.data.fill_(1)
            train(model, optimizer, 3)
        assert_same(pairs[0][0], pairs[1][0])
        pairs[0][0].head.requires_grad_(False)
        with pytest.warns(RuntimeWarning, match="Upgrade the server"):
            train(*pairs[0])
