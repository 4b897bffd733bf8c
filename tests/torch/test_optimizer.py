"""`Optimizer` under schedulers, edits, thawing and resumes, and what it keeps on the server."""

import copy
import math
from concurrent.futures import ThreadPoolExecutor

import pytest
from numpy.testing import assert_allclose

import paramserver as ps

from ..helpers import SGD, SUM, ZEROS
from .twins import MOMENTUM, PLAIN, Model, assert_same, nn, pt, torch, torch_optimizer, train, twins

lr = torch.optim.lr_scheduler
SCHEDULERS = {
    "lambda": lambda o: lr.LambdaLR(o, lambda step: step / 4),
    "cosine": lambda o: lr.CosineAnnealingWarmRestarts(o, 3, eta_min=0.01),
    "sequential": lambda o: lr.SequentialLR(o, [lr.LinearLR(o), lr.StepLR(o, 2)], [2]),
    "plateau": lambda o: lr.ReduceLROnPlateau(o, factor=0.5, patience=1),
    "swa": lambda o: torch.optim.swa_utils.SWALR(o, 0.01, 4),
    "cyclic": lambda o: lr.CyclicLR(o, 0.01, 0.1, 2),
    "one cycle": lambda o: lr.OneCycleLR(o, 0.1, total_steps=10),
}


def line(value=0.0):
    model = nn.Linear(1, 1, bias=False)
    nn.init.constant_(model.weight, value)
    return model


def descend(model, optimizer):
    optimizer.zero_grad()
    model.weight.sum().backward()
    optimizer.step()


@pytest.mark.parametrize("rule", [MOMENTUM, {"type": "adamw", "lr": 0.1}], ids=["sgd", "adamw"])
@pytest.mark.parametrize("kind", SCHEDULERS)
def test_schedulers_match_torch_across_a_resume(client, name, kind, rule):
    def run(make_optimizer):
        model, saved = line(1), None
        for _ in range(2):
            optimizer = make_optimizer(model)
            schedule = SCHEDULERS[kind](optimizer)
            if saved:
                optimizer.load_state_dict(saved[0])
                schedule.load_state_dict(saved[1])
            for _ in range(4):
                descend(model, optimizer)
                schedule.step(*[1.0] * (kind == "plateau"))
            saved = optimizer.state_dict(), schedule.state_dict()
        return model.weight.item()

    ours = run(lambda model: pt.Optimizer(model, client, rule, name=name))
    assert ours == pytest.approx(run(lambda m: torch_optimizer(m.parameters(), rule)), abs=1e-5)


def test_a_scheduler_scales_an_operators_rate_also_after_a_resume(client, name):
    optimizer = pt.Optimizer(model := line(), client, {"type": "sgd", "lr": 1}, name=name)
    schedule = lr.ExponentialLR(optimizer, 0.5)
    descend(model, optimizer)
    schedule.step()
    client.table(name).update(optimizer={"lr": 0.1})
    descend(model, optimizer)
    resumed = pt.Optimizer(model, client, {"type": "sgd", "lr": 1}, name=name)
    resumed.load_state_dict(optimizer.state_dict())
    descend(model, resumed)
    assert model.weight.item() == pytest.approx(-1 - 0.05 - 0.05)


def test_a_released_optimizers_state_dict_loads(client, name):
    (_, optimizer), _ = twins(client, name)
    sizes = {name: 6, f"{name}.u": 1, f"{name}.i": 2}
    groups = [{"lr": 0.05, "table": table, "params": [*range(n)]} for table, n in sizes.items()]
    optimizer.load_state_dict({"state": {}, "param_groups": groups})
    assert [group["lr"] / group["table_lr"] for group in optimizer.param_groups] == [0.5] * 3


def test_what_cannot_be_done_is_refused(client, name):
    (model, optimizer), (_, plain) = twins(client, name, PLAIN)

    def step_with(**changes):
        group = optimizer.param_groups[1]
        optimizer.param_groups[1] = group | changes
        try:
            optimizer.step()
        finally:
            optimizer.param_groups[1] = group

    for mention, call in {
        "cannot be given betas": lambda: step_with(betas=(0.5, 0.5)),
        "lr must be": lambda: step_with(lr=math.nan),
        "requires_grad_": lambda: step_with(params=[]),
        "freeze it": lambda: optimizer.add_param_group({"params": model.head.parameters()}),
        "has a group": lambda: optimizer.add_param_group({"params": model.user.parameters()}),
        "one of torch's": lambda: optimizer.load_state_dict(plain.state_dict()),
        "make one": lambda: copy.deepcopy(optimizer).step(),
        "model itself": lambda: pt.Optimizer(model.parameters(), client),
        "call the model once": lambda: pt.Optimizer(nn.LazyLinear(1), client, SGD),
        "another model": lambda: pt.load_dense(line(), client, name),
    }.items():
        with pytest.raises(ps.InvalidInput, match=mention):
            call()
    step_with(name="a label", foreach=True)
    model.head.bias.data.fill_(math.nan)
    with pytest.raises(ps.InvalidInput, match="set to NaN"):
        optimizer.step()
    model.head.bias.data.zero_()


def test_added_groups_have_their_own_rate_and_step_count_and_survive_a_restart(
    cluster_client, name
):
    rule = {"type": "adamw", "lr": 0.1}

    def build(seed):
        torch.manual_seed(seed)
        return nn.Sequential(nn.Linear(2, 2).requires_grad_(False), nn.Linear(2, 2))

    def run(make_optimizer):
        optimizer = make_optimizer(model := build(0))
        for step in range(6):
            if step == 2:
                thawed = model[0].requires_grad_().parameters()
                optimizer.add_param_group({"params": thawed, "lr": 0.01, "weight_decay": 1})
            if step == 4:
                optimizer.add_param_group({"params": model.append(nn.Linear(2, 1))[2].parameters()})
            optimizer.zero_grad()
            model(torch.ones(2)).square().sum().backward()
            optimizer.step()
        return nn.utils.parameters_to_vector(model.parameters()).detach()

    expected = run(lambda model: torch_optimizer(model[1].parameters(), rule))
    assert_allclose(run(lambda m: pt.Optimizer(m, cluster_client, rule, name=name)), expected, 1e-4)
    restarted = build(1).append(nn.Linear(2, 1)).requires_grad_()
    with pytest.warns(RuntimeWarning, match="goes on from the weights"):
        pt.Optimizer(restarted, cluster_client, rule, name=name)
    assert_allclose(nn.utils.parameters_to_vector(restarted.parameters()).detach(), expected, 1e-4)
    with pytest.raises(ps.Conflict):
        pt.Optimizer(restarted.append(nn.Linear(1, 1)), cluster_client, rule, name=name)


@pytest.mark.parametrize("mode", ["half-async", "sync", "async", "geo"])
def test_edits_and_buffers_reach_the_server_in_every_mode(url, name, mode):
    with ps.Client(url, worker=0) as client:
        with client.communicator(mode, barrier={"name": f"{name}.round"}) as server:
            model = line()
            model.register_buffer("steps", torch.tensor(0))
            optimizer = pt.Optimizer(model, server, {"type": "sgd", "lr": 1}, name=name)
            for step in range(4):
                model.steps = model.steps + 1
                if step == 2:
                    model.weight.data.fill_(10)
                descend(model, optimizer)
                assert step != 2 or model.weight.item() == 9
        model.steps.zero_()
        pt.load_dense(model, client, name)
        assert (model.weight.item(), model.steps.item()) == (8, 4)


def test_only_edited_entries_are_sent_and_recurring_edits_warn_in_async_mode(client, name):
    with client.communicator("async") as server:
        optimizer = pt.Optimizer(model := nn.Linear(1, 1), server, SGD, name=name)
        client.table(name).assign([7], name="bias")  # as another worker might
        model.weight.data.fill_(3)
        optimizer.step()
        assert (model.weight.item(), model.bias.item()) == (3, 7)
        model.weight.data.fill_(4)
        with pytest.warns(RuntimeWarning, match="weight_bounds"):
            optimizer.step()


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_buffers_of_every_type_come_back_exactly(url, name, precision):
    values = [[2**62 + 1, -3], [True, False], [-math.inf, 0.123456], [torch.finfo().min, 1]]

    def build(fill):
        model = line(1)
        for number, each in enumerate(map(torch.tensor, values)):
            model.register_buffer(f"b{number}", each if fill or number == 3 else each.zero_())
        model.register_buffer("scratch", torch.tensor(float(fill)), persistent=False)
        return model

    with ps.Client(url, precision=precision) as client:
        pt.Optimizer(torch.compile(first := build(True), backend="eager"), client, SGD, name=name)
        pt.load_dense(rebuilt := build(False), client, name)
        assert all(map(torch.equal, rebuilt.state_dict().values(), first.state_dict().values()))
        assert rebuilt.scratch == 0
        rebuilt.register_buffer("new", torch.ones(1))
        with pytest.warns(RuntimeWarning, match="does not have new"):
            pt.load_dense(rebuilt, client, name)


def test_a_checkpoint_rebuilds_the_model_and_a_dropped_job_leaves_nothing_behind(tmp_path):
    with ps.local(checkpoint_dir=tmp_path) as client:
        pairs = twins(client, "dense", prepare=lambda model: model.body.requires_grad_(False))
        for pair in pairs:
            train(*pair, 3)
        client.save_checkpoint("three")
        train(*pairs[0])
        client.load_checkpoint("three")
        rebuilt = Model(client, "dense", seed=1)
        before = client.describe()
        pt.load_dense(rebuilt, client)
        assert [t["stats"]["version"] for t in client.describe()] == [
            t["stats"]["version"] for t in before
        ]
        assert_same(rebuilt, pairs[1][0])

        for table in ("dense", "dense.u", "dense.i"):
            client.table(table).drop()
        pairs = twins(client, "dense", prepare=lambda model: model.body.requires_grad_(False))
        assert_same(pairs[0][0], pairs[1][0])


def test_a_resume_that_loads_the_model_before_it_makes_the_optimizer(client, name):
    def build():
        table = client.sparse_table(f"{name}.rows", dim=1, optimizer=SUM)
        model = line()
        model.rows = pt.Embedding(table)
        return model

    optimizer = pt.Optimizer(model := build(), client, MOMENTUM, name=name)
    descend(model, optimizer)
    saved = copy.deepcopy([model.state_dict(), optimizer.state_dict()])
    descend(model, optimizer)
    (model := build()).load_state_dict(saved[0])
    with pytest.warns(RuntimeWarning, match="replace those that the model has loaded"):
        optimizer = pt.Optimizer(model, client, MOMENTUM, name=name)
    with pytest.warns(RuntimeWarning, match="state is not restored"):
        optimizer.load_state_dict(saved[1])
    optimizer.refresh()
    assert client.table(name).pull() == model.weight.item() == pytest.approx(-0.1)


def test_half_precision_parameters_keep_float32_weights_on_the_server(client, name):
    optimizer = pt.Optimizer(model := line(1), client, {"type": "sgd", "lr": 1e-4}, name=name)
    model.bfloat16()
    for _ in range(3):
        descend(model, optimizer)
    assert (model.weight.item(), client.table(name).pull()) == (1, pytest.approx(1 - 3e-4))


def test_another_job_in_the_default_table_is_warned():
    def start(client, *tables):
        rows = [pt.Embedding(client.sparse_table(name, dim=1, optimizer=SUM)) for name in tables]
        pt.Optimizer(nn.ModuleList([line(), *rows]), client, SGD)

    with ps.local() as client:
        start(client, "ads", "users")
        start(client, "users")
        with pytest.warns(RuntimeWarning, match=r"another job.*'ads'.*name="):
            start(client, "songs")
        client.table("dense").drop()
        start(client, "songs")


def test_an_overflow_on_one_sync_worker_still_ends_the_round(url, name):
    def work(worker):
        with (
            ps.Client(url, worker=worker) as client,
            client.communicator("sync", workers=2, barrier={"name": f"{name}.round"}) as server,
        ):
            model = pt.Embedding(server.sparse_table(name, dim=1, optimizer=SUM, initializer=ZEROS))
            optimizer, scaler = pt.Optimizer(model, server), torch.amp.GradScaler("cpu")
            seen = []
            for factor in [1 if worker else math.inf, 1]:
                scaler.scale(model(torch.tensor([1])).sum() * factor).backward()
                scaler.step(optimizer)
                scaler.update()
                seen.append(model.table.pull(1).item())
            return seen

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(work, range(2))) == [[0.5, 1.5]] * 2
