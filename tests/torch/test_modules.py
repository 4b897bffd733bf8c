"""What `nn.Module`, `nn.Embedding` and torch's tools do to a module whose rows are on a server."""

import copy
import io
import math

import pytest
from numpy.testing import assert_allclose

import paramserver as ps

from ..helpers import SGD, SUM, ZEROS, in_processes, needs_module
from .twins import (
    PLAIN,
    Model,
    assert_same,
    batch,
    nn,
    pt,
    torch,
    torch_optimizer,
    train,
    twins,
)

ONE = torch.tensor([1])
checkpoint = needs_module("torch.utils.checkpoint").checkpoint


@pytest.fixture
def table(client, name):
    return client.sparse_table(name, dim=1, optimizer=SUM, initializer=ZEROS)


@pytest.fixture
def model(table):
    model = nn.Sequential(pt.Embedding(table), nn.Linear(1, 1, bias=False))
    nn.init.ones_(model[1].weight)
    return model


def test_a_frozen_module_makes_no_row_even_beside_a_trained_one_on_its_table(table):
    features = pt.EmbeddingCollection({"old": pt.EmbeddingBag(table, freeze=True), "new": table})
    found = features({"old": torch.tensor([[1, 2]]), "new": torch.tensor([2, 3])})
    assert [each.requires_grad for each in found.values()] == [False, True]
    sum(each.sum() for each in found.values()).backward()
    features.step()
    assert features["new"].ids().tolist() == [2, 3]
    assert table.pull([2, 3]).tolist() == [[1], [1]]


def test_from_torch_keeps_frozenness_and_refuses_a_padding_row_that_would_show(client, name):
    table = client.sparse_table(name, dim=1, optimizer=SUM, padding_id=0)
    with pytest.raises(ps.InvalidInput, match="padding row"):
        pt.Embedding.from_torch(
            nn.Embedding.from_pretrained(torch.ones(2, 1), padding_idx=0), table
        )
    source = nn.EmbeddingBag.from_pretrained(torch.ones(2, 1), padding_idx=0)
    assert not pt.EmbeddingBag.from_torch(source, table).weight.requires_grad
    assert pt.EmbeddingBag.from_torch(source, table, freeze=False).weight.requires_grad
    assert (
        pt.Embedding(table, padding_idx=0, sparse=True, dtype=torch.half)(ONE).dtype == torch.half
    )


@pytest.mark.parametrize("zero_first", [False, True])
@pytest.mark.parametrize("kind", ["SGD", "AdamW", "Adafactor"])
def test_step_beside_a_torch_optimizer_and_its_scaler(model, table, kind, zero_first):
    optimizer = getattr(torch.optim, kind)(model.parameters(), lr=0)
    scaler = torch.amp.GradScaler("cpu", 8)
    for _ in range(3):
        model(ONE).sum().backward()
        optimizer.zero_grad(set_to_none=zero_first)  # That batch is abandoned.
        scaler.scale(model(ONE).sum()).backward()
        scaler.step(optimizer)
        optimizer.zero_grad() if zero_first else None
        model[0].step(scaler.get_scale())
        scaler.update()
    assert table.pull(1) == [3]


def test_a_torch_optimizer_loads_a_state_from_before_the_placeholder(model):
    old = torch.optim.Adam(model[1].parameters(), 0.5)
    model[1](torch.ones(1)).backward()
    old.step()
    new = torch.optim.Adam(model.parameters())
    new.load_state_dict(old.state_dict())
    assert new.state[model[1].weight]["step"] == 1
    assert new.param_groups[0]["lr"] == 0.5
    new.load_state_dict(new.state_dict())


def test_a_torch_optimizer_alone_is_told_that_it_misses_the_rows(model):
    with pytest.raises(ps.InvalidInput, match="paramserver's Optimizer"):
        torch.optim.SGD(model[0].parameters()).step()
    optimizer = torch.optim.SGD(model.parameters())
    for _ in range(2):
        model(ONE).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
    with pytest.warns(RuntimeWarning, match=r"Call step\(\)"):
        model(ONE)


@pytest.mark.parametrize(
    "clip",
    [
        lambda each: nn.utils.clip_grad_norm_(each, 0.5),
        lambda each: nn.utils.clip_grad_norm_(each, 0.5, math.inf),
        lambda each: nn.utils.clip_grad_value_(each, 0.5),
        lambda each: [p.grad.data.clamp_(-0.5, 0.5) for p in each],
    ],
)
def test_clipping_beside_a_torch_optimizer_warns_and_leaves_the_rows(model, table, clip):
    model(ONE).sum().backward()
    with pytest.warns(RuntimeWarning, match=r"misses the rows.*clip_grad_norm_"):
        clip(model.parameters())
    model[0].step()
    assert table.pull(1) == [1]


def test_gradients_of_parameters_say_that_they_miss_the_rows(client, name, model, table):
    optimizer = pt.Optimizer(model, client, SGD, name=f"{name}.dense")
    with pytest.warns(RuntimeWarning, match="misses the rows"):
        torch.autograd.grad(model(ONE).sum(), [*model.parameters()])
    torch.autograd.grad(model(ONE).sum(), model[1].weight)
    model(ONE).sum().backward(inputs=[model[1].weight])
    assert optimizer.param_groups[1]["params"][0].grad is None
    model(ONE).sum().backward(inputs=[*model.parameters()])
    with pytest.warns(RuntimeWarning, match="weight_decay"):
        (model(ONE).sum() + sum(p.square().sum() for p in model.parameters())).backward()
    optimizer.step()
    assert table.pull(1) == [2]


def test_weight_describes_the_module_and_refuses_to_pass_for_the_rows(model):
    embedding = model.half()[0]
    assert (embedding.weight.dtype, embedding.weight.size(1)) == (torch.half, 1)
    assert not hasattr(embedding, "num_embeddings")
    assert "table" in repr(embedding.weight)
    for use in [
        lambda: embedding.weight[0],
        lambda: embedding.weight.grad,
        lambda: embedding.weight.data.copy_(torch.ones(1)),
        lambda: setattr(embedding.weight, "data", torch.ones(2, 1)),
        lambda: setattr(embedding, "weight", model[1].weight),
        lambda: nn.functional.linear(torch.ones(1), embedding.weight),
        lambda: torch.optim.SGD([embedding.weight]),
        lambda: nn.utils.parametrizations.weight_norm(embedding),
    ]:
        with pytest.raises(ps.InvalidInput, match="from_torch"):
            use()
    for initialize in [
        embedding.reset_parameters,
        lambda: nn.init.normal_(embedding.weight),
        lambda: nn.init.xavier_uniform_(embedding.weight),
        lambda: embedding.weight.data.zero_(),
    ]:
        with pytest.warns(RuntimeWarning, match="initializer"):
            initialize()


def test_a_state_dict_says_when_it_cannot_bring_the_rows_back(tmp_path):
    with ps.local(checkpoint_dir=tmp_path) as client:
        (model, optimizer), _ = twins(client, "m")
        train(model, optimizer)
        client.save_checkpoint("best")
        torch.save(model.state_dict(), tmp_path / "best.pt")
        torch.save(model, whole := io.BytesIO())
        best = torch.load(tmp_path / "best.pt")
        assert {name.split(".")[0] for name in best} == {"body", "norm", "head"}
        model.load_state_dict(best)
        train(model, optimizer)
        for load in [
            lambda: model.load_state_dict(best),
            lambda: model.load_state_dict(dict(best)),
            lambda: torch.load(io.BytesIO(whole.getvalue()), weights_only=False).user.table,
        ]:
            with pytest.warns(RuntimeWarning, match="not restored.*load_checkpoint"):
                loaded = load()
        loaded._mode.drive(loaded._session.close())
        client.load_checkpoint("best")
        model.user = pt.Embedding(client.table("m.u"))
        model.load_state_dict(best)
    model.state_dict()  # The server is gone.
    client.close()


@pytest.mark.parametrize("assign", [False, True])
def test_a_plain_models_state_dict_fills_the_tables(client, name, assign):
    (ours, _), (theirs, optimizer) = twins(client, name)
    train(theirs, optimizer, 2)
    ours.load_state_dict(theirs.state_dict(), assign=assign)
    assert_same(ours, theirs)
    assert ours.user(ONE).requires_grad


def read_in_another_process(model):
    return model(ONE).item()


def test_a_saved_model_has_no_token_and_a_passed_one_works():
    with (
        ps.local(token="a-secret", worker=0) as client,
        client.communicator("sync") as server,
    ):
        start = {"type": "constant", "value": 2}
        model = pt.Embedding(server.sparse_table("t", dim=1, optimizer=SUM, initializer=start))
        torch.save(model, saved := io.BytesIO())
        assert b"a-secret" not in saved.getvalue()
        assert in_processes(read_in_another_process, [(model,)]) == [2]
        loaded = torch.load(io.BytesIO(saved.getvalue()), weights_only=False)
        loaded(ONE).sum().backward()
        with pytest.raises(ps.InvalidInput, match="communicator of this process"):
            loaded.step()
        loaded.table._mode.drive(loaded.table._session.close())


def test_an_averaged_model_warns_and_averages_the_dense_part(client, name):
    with client.communicator("half-async") as server:
        (ours, _), (theirs, _) = pairs = twins(server, name)
        with pytest.warns(RuntimeWarning, match="not averaged"):
            means = [torch.optim.swa_utils.AveragedModel(each) for each in (ours, theirs)]
        for _ in range(3):
            for mean, (model, optimizer) in zip(means, pairs, strict=True):
                train(model, optimizer)
                mean.update_parameters(model)
        assert_allclose(*(mean.module.head.weight.detach() for mean in means), atol=1e-5)


@pytest.mark.filterwarnings("ignore:The .grad attribute")  # torch's own, at any graph break
@pytest.mark.parametrize("tool", ["compile", "checkpoint", "functional_call"])
def test_tools_that_run_the_model_train_it_as_they_do_a_plain_one(client, name, tool):
    pairs = twins(client, name)
    for model, optimizer in pairs:
        run = {
            "compile": lambda m=model: torch.compile(m, backend="aot_eager"),
            "checkpoint": lambda m=model: lambda ids: checkpoint(m, ids, use_reentrant=False),
            "functional_call": lambda m=model: (
                lambda ids: torch.func.functional_call(m, dict(m.named_parameters()), ids)
            ),
        }[tool]()
        train(run, optimizer, 3, lambda m=model: nn.utils.clip_grad_norm_(m.parameters(), 0.1))
    assert_same(pairs[0][0], pairs[1][0])


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize(
    "tool",
    [
        lambda model: torch.jit.trace(model, ONE),
        lambda model: torch.jit.script(model),
        lambda model: torch.fx.symbolic_trace(model),
        lambda model: torch.export.export(model, (ONE,), strict=False),
        lambda model: torch.func.vmap(model)(ONE),
        lambda model: torch.func.grad(lambda p: torch.func.functional_call(model, p, ONE).sum())(
            dict(model.named_parameters())
        ),
    ],
)
def test_tools_that_trace_are_refused(model, tool):
    with pytest.raises(ps.InvalidInput, match="to_torch"):
        tool(model)
    model(ONE).sum().backward()
    model[0] = model[0].to_torch(2)
    tool(model)


def test_hooks_and_subclasses_are_called_within_a_collection(table):
    class Shifted(pt.Embedding):
        def forward(self, input):
            return super().forward(input) + 5

    features = pt.EmbeddingCollection({"hooked": table, "shifted": Shifted(table), "plain": table})
    features["hooked"].register_forward_hook(lambda module, inputs, output: 2 * output + 1)
    found = features(dict.fromkeys(["hooked", "shifted", "plain"], ONE))
    assert [each.item() for each in found.values()] == [1, 5, 0]
    sum(found.values()).backward()
    with pytest.warns(RuntimeWarning, match="live table"):
        assert copy.deepcopy(features)({"plain": ONE})["plain"] == 0
    features.step()
    assert (table.pull(1), table.stats()["version"]) == ([4], 1)


def test_shows_and_clicks_reach_the_ctr_accessor(client, name, table):
    ctr = client.sparse_table(f"{name}.ctr", dim=1, optimizer=SUM, accessor="ctr")
    features = pt.EmbeddingCollection({"ad": ctr, "seen": pt.EmbeddingBag(ctr), "other": table})
    inputs = {
        "ad": torch.tensor([[1, 2], [1, 1]]),
        "seen": (torch.tensor([2, 3, 3]), torch.tensor([0, 1])),
        "other": torch.tensor([1, 1]),
    }
    found = features(inputs, shows=torch.tensor([[2], [3]]), clicks=torch.tensor([0.0, 1.0]))
    sum(each.sum() for each in found.values()).backward()
    features["ad"](torch.tensor([3, 4]), clicks=torch.tensor([True, False])).sum().backward()
    features["ad"](torch.tensor([4])).sum().backward()
    features.step()
    tallied = ctr.inspect([1, 2, 3, 4])
    assert tallied["shows"].tolist() == [2 + 3 + 3, 2 + 2, 3 + 3 + 1, 2]
    assert tallied["clicks"].tolist() == [2, 0, 3, 0]
    for mention, call in {
        'accessor="ctr"': lambda: features["other"](ONE, clicks=ONE),
        "one for each example": lambda: features["ad"](ONE, clicks=torch.ones(2)),
        "from 0 up": lambda: features["ad"](ONE, shows=-ONE),
    }.items():
        with pytest.raises(ps.InvalidInput, match=mention):
            call()


def train_under_ddp(url, name, rank, rendezvous):
    torch.distributed.init_process_group("gloo", rendezvous, rank=rank, world_size=2)
    with (
        ps.Client(url, worker=rank) as client,
        client.communicator("sync", workers=2, barrier={"name": f"{name}.round"}) as server,
    ):
        results = []
        for model in (Model(server, name), Model()):
            parallel = nn.parallel.DistributedDataParallel(model)
            is_served = isinstance(model.user, pt.Embedding)
            own = torch_optimizer(model.parameters(), PLAIN)
            optimizers = [own, pt.Optimizer(parallel, server)] if is_served else [own]
            scaler, norms = torch.amp.GradScaler("cpu", 64), []
            for step in range(4):
                with parallel.no_sync():
                    scaler.scale(parallel(batch(10 * step + rank))).backward()
                factor = math.inf if (step, rank) == (1, 0) else 1
                scaler.scale(parallel(batch(10 * step + rank + 2)) * factor).backward()
                for optimizer in optimizers:
                    scaler.unscale_(optimizer)
                if step > 1 and is_served:
                    norms.append(optimizers[1].clip_grad_norm_(0.1).item())
                elif step > 1:
                    norms.append(nn.utils.clip_grad_norm_(model.parameters(), 0.1).item())
                for optimizer in optimizers:
                    scaler.step(optimizer)
                    optimizer.zero_grad()
                scaler.update()
            results.append((model, norms, scaler.get_scale()))
        torch.distributed.destroy_process_group()
        (ours, *facts), (theirs, *expected) = results
        assert_same(ours, theirs)
        assert_allclose(facts[0], expected[0], rtol=1e-4)
        return facts[1], expected[1]


def test_ddp_with_no_sync_clipping_and_an_overflow_on_one_rank(url, name, tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    jobs = [(url, name, rank, f"file://{tmp_path}/meeting") for rank in (0, 1)]
    assert in_processes(train_under_ddp, jobs) == [(32, 32)] * 2
