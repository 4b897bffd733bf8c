"""A model that gains a layer or another optimizer, and models over frozen tables."""

import copy
from concurrent.futures import ThreadPoolExecutor

import pytest

import paramserver as ps

from ..helpers import SGD, ZEROS
from .twins import nn, pt, torch

RATE = {"type": "sgd", "lr": 0.1}


@pytest.fixture(params=["client", "cluster_client"])
def any_client(request):
    return request.getfixturevalue(request.param)


def layers(*names):
    return nn.ModuleDict({name: nn.Linear(2, 2) for name in names})


def train(model, optimizer):
    optimizer.zero_grad()
    values = torch.ones(2)
    for layer in model.values():
        values = layer(values)
    values.square().sum().backward()
    optimizer.step()


def assert_same(first, second):
    torch.testing.assert_close(first.state_dict(), second.state_dict())


def test_a_new_layer_keeps_its_first_values_and_the_others_their_trained_ones(any_client, name):
    old = layers("first", "gone", "last")
    old_optimizer = pt.Optimizer(old, any_client, dense=RATE, name=name)
    train(old, old_optimizer)
    model, adam = layers("first", "new", "last"), {"type": "adam", "lr": 0.01}
    twin = copy.deepcopy(model)
    twin.load_state_dict(old.state_dict(), strict=False)
    with pytest.raises(ps.Conflict, match="on_change"):
        pt.Optimizer(model, any_client, dense=adam, name=name)
    optimizer = pt.Optimizer(model, any_client, dense=adam, name=name, on_change="update")
    assert_same(model, twin)
    train(model, optimizer)
    train(twin, torch.optim.Adam(twin.parameters(), lr=0.01))
    assert_same(model, twin)
    for _ in range(2):  # The old model's gradient has the right size, and other layers.
        with pytest.raises(ps.Conflict) as caught:
            train(old, old_optimizer)
        assert caught.value.code == "stale_layout"
    with ps.Client(any_client.url) as later:
        restarted = layers("first", "new", "last")
        pt.Optimizer(restarted, later, dense=adam, name=name)
        assert_same(restarted, twin)


def test_workers_agree_on_one_workers_new_layer(any_client, name):
    old = layers("first")
    train(old, pt.Optimizer(old, any_client, dense=RATE, name=name))
    models = [layers("first", "new") for _ in range(3)]
    offered = [copy.deepcopy(model["new"]) for model in models]

    def work(worker):
        with (
            ps.Client(any_client.url, worker=worker) as client,
            client.communicator("sync", workers=3, barrier={"name": f"{name}.rounds"}) as job,
        ):
            optimizer = pt.Optimizer(models[worker], job, RATE, name=name, on_change="update")
            start = copy.deepcopy(models[worker])
            train(models[worker], optimizer)
            return start

    with ThreadPoolExecutor(3) as pool:
        starts = list(pool.map(work, range(3)))
    assert any(torch.equal(starts[0]["new"].weight, each.weight) for each in offered)
    assert_same(starts[0]["first"], old["first"])
    assert_same(starts[1], starts[0])
    assert_same(starts[2], starts[0])
    train(starts[0], torch.optim.SGD(starts[0].parameters(), lr=0.1))
    assert_same(models[1], starts[0])


def test_an_update_never_replaces_another_model(client, name):
    pt.Optimizer(layers("first"), client, dense=RATE, name=name)
    with pytest.raises(ps.Conflict, match="none of this model's layers"):
        pt.Optimizer(layers("other"), client, dense=RATE, name=name, on_change="update")


def test_a_module_over_a_frozen_table_is_frozen(client, name):
    table = client.sparse_table(name, dim=2, optimizer=SGD, initializer=ZEROS)
    table.assign([7], [[1, 2]])
    earlier = pt.Embedding(client.table(name))
    table.update(frozen=True)
    model = nn.Sequential(pt.Embedding(table), nn.Linear(2, 1, bias=False))
    optimizer = pt.Optimizer(model, client, dense=RATE, name=f"{name}.dense")
    before = model[1].weight.detach().clone()
    model(torch.tensor([7])).sum().backward()
    optimizer.step()
    assert not model[0].weight.requires_grad
    torch.testing.assert_close(model[1].weight, before - torch.tensor([0.1, 0.2]))
    restarted = pt.Embedding.from_torch(nn.Embedding(8, 2), table, if_unset=True)
    assert restarted(torch.tensor([7])).tolist() == [[1, 2]]
    earlier(torch.tensor([7])).sum().backward()
    with pytest.raises(ps.Conflict, match="frozen"):
        earlier.step()


def test_a_frozen_dense_table_is_loaded_and_the_rows_still_train(client, name):
    trained = nn.Linear(2, 1)
    pt.Optimizer(nn.Sequential(nn.Identity(), trained), client, dense=RATE, name=name)
    client.table(name).update(frozen=True)
    table = client.sparse_table(f"{name}.rows", dim=2, optimizer=RATE, initializer=ZEROS)
    model = nn.Sequential(pt.Embedding(table), nn.Linear(2, 1))
    optimizer = pt.Optimizer(model, client, dense=RATE, name=name)
    model(torch.tensor([7])).sum().backward()
    optimizer.step()
    assert not model[1].weight.requires_grad
    assert_same(model[1], trained)
    torch.testing.assert_close(torch.from_numpy(table.pull([7])), -0.1 * trained.weight.detach())
