"""What is done to `model.parameters()` reaches the rows, or warns that it does not."""

import copy
import io
import warnings

import pytest

from ..helpers import SGD, ZEROS
from .twins import nn, pt, torch


@pytest.fixture
def model(client, name):
    table = client.sparse_table(name, dim=2, optimizer=SGD, initializer=ZEROS)
    return nn.Sequential(pt.Embedding(table))


def subtract(parameter):
    parameter.data -= 1


@pytest.mark.parametrize(
    "edit",
    [
        lambda p: p.copy_(p.detach().clone()),
        lambda p: p.data.mul_(0.5),
        lambda p: p.data.copy_(p.detach().clone()),
        lambda p: p.clamp_(-1, 1),
        lambda p: nn.init.normal_(p),
        lambda p: nn.utils.vector_to_parameters(torch.zeros(0), [p]),
        subtract,
    ],
)
def test_an_edit_in_place_warns(model, edit):
    with torch.no_grad(), pytest.warns(RuntimeWarning, match="misses the rows.*assign"):
        edit(next(model.parameters()))


def test_torchs_own_handling_of_parameters_does_not(model):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "an edit")
        warnings.filterwarnings("ignore", "a copy")
        model.double().float().share_memory().load_state_dict(model.state_dict())
        assert next(copy.deepcopy(model).parameters()).shape == (0, 2)
        (parameter,), file = model.parameters(), io.BytesIO()
        torch.save([parameter, parameter.data, copy.deepcopy(parameter.data)], file)
        assert len(torch.load(io.BytesIO(file.getvalue()), weights_only=True)) == 3


def test_an_assigned_gradient_is_the_one_that_is_sent(model, client):
    optimizer = pt.Optimizer(model, client)
    model(torch.tensor([3, 3])).sum().backward()
    for parameter in model.parameters():
        parameter.grad = parameter.grad / 4
    optimizer.step()
    assert model[0].table.pull([3]).tolist() == [[-0.5, -0.5]]


def test_without_an_optimizer_that_warns_as_a_hook_does(model):
    (parameter,) = model.parameters()
    with pytest.warns(RuntimeWarning, match="embedding's output"):
        parameter.register_hook(lambda gradient: gradient.clamp(-1, 1))
    model(torch.tensor([3])).sum().backward()
    with pytest.warns(RuntimeWarning, match="scaling the gradients"):
        parameter.grad = parameter.grad / 4
    model[0].step()
    assert model[0].table.pull([3]).tolist() == [[-1, -1]]
