"""Checkpoints loaded in mid-run, edits after the last step, and a second Optimizer."""

import copy
from contextlib import nullcontext

import pytest

import paramserver as ps

from .twins import MOMENTUM, PLAIN, Model, assert_same, nn, plain_optimizer, pt, train, twins

pytestmark = pytest.mark.filterwarnings("ignore::paramserver.EpochWarning")


@pytest.fixture(scope="module")
def saving_url(tmp_path_factory):
    with ps.local(checkpoint_dir=tmp_path_factory.mktemp("checkpoints")) as client:
        yield client.url


@pytest.fixture
def client(saving_url):
    with ps.Client(saving_url, worker=0) as client:
        yield client


def served(client, name):
    pt.load_dense(model := Model(client, name, seed=1), client, name)
    return model


def load_elsewhere(client, name):
    client._session.mode.drive(client._checkpoint_request("POST", f"/v1/checkpoints/{name}/load"))


@pytest.mark.parametrize("how", ["restart", "live", "refresh", "state dicts"])
def test_a_rollback_undoes_a_thaw_and_the_buffers(client, name, how):
    def freeze(model):
        model.body.requires_grad_(False)

    ours, theirs = twins(client, name, prepare=freeze)
    train(*ours, 2), train(*theirs, 2)
    client.save_checkpoint(name)
    saved = copy.deepcopy([each.state_dict() for each in ours])
    ours[0].requires_grad_()
    train(*ours, 3)
    if how == "refresh":
        load_elsewhere(client, name)
        ours[1].refresh()
    elif how == "restart":
        load_elsewhere(client, name)
        assert_same(served(client, name), theirs[0])
        ours, _ = twins(client, name, prepare=freeze)
    else:
        client.load_checkpoint(name)
    if how == "state dicts":
        ours[0].load_state_dict(saved[0]), ours[1].load_state_dict(saved[1])
    for model, optimizer in (ours, theirs):
        train(model.requires_grad_(), optimizer, 2)
    assert_same(ours[0], theirs[0])
    assert_same(served(client, name), theirs[0])


def test_buffers_are_not_sent_over_a_load_that_a_look_up_has_met(client, name):
    ours, _ = twins(client, name)
    client.save_checkpoint(name)
    train(*ours, 3)
    load_elsewhere(client, name)
    train(*ours)
    assert served(client, name).norm.num_batches_tracked == 0


@pytest.mark.parametrize("mode", ["half-async", "sync", "async"])
@pytest.mark.parametrize("call", ["flush", "close", "save", "save after close", "load_dense"])
def test_an_edit_after_the_last_step_is_sent(client, name, mode, call):
    with client.communicator(mode, barrier={"name": f"{name}.round"}) as server:
        optimizer = pt.Optimizer(model := nn.BatchNorm1d(1), server, PLAIN, name=name)
        optimizer.step()
        if call == "save after close":
            server.close()
        model.bias.data.fill_(7), model.running_mean.fill_(3)
        if call != "load_dense":
            client.save_checkpoint(name) if "save" in call else getattr(server, call)()
            assert client.table(name).pull("bias") == 7
        pt.load_dense(rebuilt := nn.BatchNorm1d(1), client, name)
        assert (rebuilt.bias.item(), rebuilt.running_mean.item()) == (7, 3)


@pytest.mark.parametrize("rule", [PLAIN, MOMENTUM], ids=["plain", "momentum"])
def test_a_second_optimizer_keeps_a_new_layer_and_warns_of_old_state(client, name, rule):
    (ours, first), (theirs, plain) = twins(client, name, rule)
    train(ours, first, 2), train(theirs, plain, 2)
    ours.head = nn.Linear(4, 1)
    theirs.head = copy.deepcopy(ours.head)
    second = pt.Optimizer(ours, client, rule, name=name)
    assert_same(ours, theirs)
    with nullcontext() if rule is PLAIN else pytest.warns(RuntimeWarning, match="such as momentum"):
        train(ours, second)
    if rule is PLAIN:
        train(theirs, plain_optimizer(theirs, rule))
        assert_same(served(client, name), theirs)


def test_a_new_model_and_clearing_the_state_warn(client, name):
    (model, optimizer), _ = twins(client, name)
    train(model, optimizer)
    with pytest.warns(RuntimeWarning, match="not cleared.*name="):
        optimizer.state.clear()
    optimizer.state = {}
    with pytest.warns(RuntimeWarning, match="such as momentum"):
        train(model, optimizer)
    with pytest.warns(RuntimeWarning, match="new model goes on.*name="):
        twins(client, name)


def test_what_load_dense_reads_is_not_sent_back(client, name):
    optimizer = pt.Optimizer(model := nn.Linear(1, 1), client, PLAIN, name=name)
    client.table(name).assign([5, 5])
    pt.load_dense(model, client, name)
    client.table(name).assign([6, 6])
    optimizer.refresh()
    assert model.bias.item() == 6


@pytest.mark.filterwarnings("ignore::paramserver.EpochWarning")
def test_in_sync_mode_the_first_step_after_a_load_counts(client, name):
    with client.communicator("sync", barrier={"name": f"{name}.round"}) as server:
        optimizer = pt.Optimizer(model := nn.Linear(1, 1, bias=False), server, PLAIN, name=name)

        def step():
            optimizer.zero_grad()
            model.weight.sum().backward()
            optimizer.step()
            return model.weight.item()

        step()
        client.save_checkpoint(name)
        expected = step()
        step()
        client.load_checkpoint(name)
        assert step() == expected
