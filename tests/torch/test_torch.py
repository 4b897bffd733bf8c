import copy
import math

import httpx
import numpy as np
import pytest
from numpy.testing import assert_allclose

import paramserver as ps

from ..helpers import SGD, SUM, ZEROS, in_processes, needs_module

torch = needs_module("torch")
pt = needs_module("paramserver.torch")
nn = torch.nn

ROWS, DIM = 40, 4
RULES = {"sgd": (torch.optim.SGD, 0.1), "adagrad": (torch.optim.Adagrad, 0.05)}
DEVICES = ["cpu", *["cuda"] * torch.cuda.is_available()]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
    torch.sparse.check_sparse_tensor_invariants.disable()


def table_of(server, name, rule="sgd", **config):
    return server.sparse_table(
        name, dim=DIM, optimizer={"type": rule, "lr": RULES[rule][1]}, **config
    )


def counter(client, name, **config):
    return client.sparse_table(name, dim=1, optimizer=SUM, initializer=ZEROS, **config)


def bags(mode, device="cpu"):
    """With repeated ids, and with empty bags at the start, in the middle and at the end."""
    ids, offsets = torch.randint(ROWS, (30,)), torch.tensor([0, 0, 7, 7, 12, 30])
    weights = [torch.rand(30, device=device)] if mode == "sum" else []
    return ids.to(device), offsets.to(device), *weights


def close(found, expected, within=1e-5):
    assert_allclose(found.detach().cpu(), expected.detach().cpu(), rtol=0, atol=within)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("mode", [None, "sum", "mean", "max"])
def test_200_steps_match_torch(client, name, rule, mode, device):
    if mode is None:
        theirs = nn.Embedding(ROWS, DIM, padding_idx=3, sparse=True).to(device)
    else:
        theirs = nn.EmbeddingBag(ROWS, DIM, mode=mode, padding_idx=3, sparse=mode != "max").to(
            device
        )
    ours = (pt.EmbeddingBag if mode else pt.Embedding).from_torch(
        theirs, table_of(client, name, rule, padding_id=3)
    )
    optimizer = RULES[rule][0](theirs.parameters(), RULES[rule][1])
    for _ in range(200):
        inputs = bags(mode, device) if mode else [torch.randint(ROWS, (6, 5), device=device)]
        target = torch.randn(6, *[5] * (not mode), DIM, device=device)
        for module in (theirs, ours):
            nn.functional.mse_loss(module(*inputs), target).backward()
        optimizer.step()
        optimizer.zero_grad()
        ours.step()
    served = ours.to_torch(ROWS)
    close(served.weight, theirs.weight)
    close(served(*inputs), theirs(*inputs))


def test_several_forward_calls_and_accumulation_are_one_update(client, name):
    theirs = nn.Embedding(ROWS, DIM, sparse=True)
    ours = pt.Embedding.from_torch(theirs, table := table_of(client, name, "adagrad"))
    before = table.stats()["version"]
    for _ in range(3):
        left, right, unused = torch.randint(ROWS, (3, 10))
        for module in (theirs, ours):
            module(unused)
            loss = (module(left) * module(right)).sum()
            loss.backward(retain_graph=True)
            loss.backward()
    torch.optim.Adagrad(theirs.parameters(), 0.05).step()
    ours.step()
    ours.step()
    close(ours.to_torch(ROWS).weight, theirs.weight)
    assert table.stats()["version"] == before + 1


def test_no_grad_eval_and_zero_grad_leave_the_table_alone(client, name):
    embedding, ids = pt.Embedding(table := table_of(client, name)), torch.tensor([-1, 2**63 - 1])
    with torch.no_grad():
        assert not embedding(ids).requires_grad
        assert embedding(ids).abs().min() > 0
    with torch.inference_mode():
        assert embedding.eval()(ids).tolist() == [[0] * DIM] * 2
    embedding.train()(ids).sum().backward()
    embedding.zero_grad()
    embedding(ids[:0]).sum().backward()
    embedding.step()
    assert table.stats()["version"] == 0
    with pytest.warns(RuntimeWarning, match="shares the live table"):
        copied = copy.deepcopy(embedding)
    copied(ids).sum().backward()
    copied.step()
    assert embedding.ids().tolist() == ids.tolist()
    close(embedding.to_torch(ids).weight, embedding(ids))
    assert embedding.state_dict() == {}


@pytest.mark.parametrize("device", DEVICES)
def test_autocast_a_loss_scale_and_ids_on_another_device(client, name, device):
    embedding = pt.Embedding(table := counter(client, name)).to(device)
    for scale, applied in [(1024.0, True), (2.0**100, False)]:
        with torch.autocast(device, torch.float16):
            output = embedding(torch.tensor([5, 5], dtype=torch.int32)) @ torch.ones(
                1, 1, device=device
            )
        assert (output.dtype, output.device.type) == (torch.float16, device)
        (output.float().sum() * scale).backward()
        assert embedding.step(scale) is applied
        assert table.pull(5) == [2]
    assert pt.Embedding(table)(torch.tensor([5], device=device)).device.type == device
    assert embedding.to(torch.bfloat16)(torch.tensor([5])).dtype == torch.bfloat16


class Counting(httpx.HTTPTransport):
    requests = 0

    def handle_request(self, request):
        self.requests += 1
        self.size = int(request.headers["content-length"])
        return super().handle_request(request)


def test_a_collection_takes_one_request_a_step_and_keeps_admission_counts(url, name):
    with ps.Client(url, transport=(counting := Counting())) as client:
        items = counter(client, name, admission={"type": "count", "threshold": 1500})
        users = counter(client, f"{name}.users", accessor="ctr")
        history = pt.EmbeddingBag(items, mode="sum")
        features = pt.EmbeddingCollection({"items": items, "user.id": users, "history": history})
        inputs = {
            "user.id": torch.tensor([9, 9]),
            "items": torch.tensor([1] * 400 + [2]),
            "history": (torch.tensor([1] * 100), torch.tensor([0, 50])),
        }
        for step in range(4):
            before, found = counting.requests, features(inputs)
            assert found["user.id"].tolist() == [[2 * step]] * 2
            sum(each.sum() for each in found.values()).backward()
            features.prefetch(inputs)
            features.step()
            assert counting.requests - before == 1 + (step == 0)
            assert counting.size < 1500
        # Id 1 earns its row in the third step.
        assert items.pull([1, 2]).tolist() == [[1000], [0]]
        assert items.inspect([1])["count"] == [2000]
        assert users.inspect([9])["shows"] == [8]


class Model(nn.Module):
    def __init__(self, embedding):
        super().__init__()
        torch.manual_seed(1)
        self.embedding, self.head = embedding, nn.Linear(DIM, 1)
        self.gain = nn.Parameter(torch.tensor(1.0))

    def forward(self, ids):
        return (self.gain * self.head(self.embedding(ids))[:, 0] - ids % 2).square().mean()


def reference():
    torch.manual_seed(2)
    return Model(nn.Embedding(ROWS, DIM))


def batches():
    return torch.randint(ROWS, (12, 16), generator=torch.Generator().manual_seed(3))


def train(model, optimizers, part=slice(None), after=lambda: None):
    schedules = [torch.optim.lr_scheduler.StepLR(each, 3, 0.5) for each in optimizers]
    for ids in batches():
        model(ids[part]).backward()
        for each in [*optimizers, *schedules]:
            each.step()
        for each in optimizers:
            each.zero_grad()
        after()


def weights_of(model):
    embedding = model.embedding
    rows = embedding.to_torch(ROWS) if isinstance(embedding, pt.Embedding) else embedding
    return torch.cat([p.detach().reshape(-1) for p in (rows.weight, model.gain, model.head.weight)])


@pytest.fixture
def expected():
    model = reference()
    groups = [{"params": [*model.head.parameters(), model.gain], "lr": 0.2}]
    train(model, [torch.optim.Adagrad([*groups, {"params": model.embedding.parameters()}], 0.05)])
    return weights_of(model)


def served(server, name):
    table = table_of(server, name, "adagrad")
    return Model(pt.Embedding.from_torch(reference().embedding, table, if_unset=True))


@pytest.mark.parametrize("mode", [None, "half-async", "sync", "async", "geo"])
def test_the_optimizer_matches_torch_under_a_scheduler_in_every_mode(url, name, expected, mode):
    with ps.Client(url, worker=0) as client:
        server = client.communicator(mode, barrier={"name": f"{name}.round"}) if mode else client
        model = served(server, name)
        optimizer = pt.Optimizer(
            model, server, {"type": "adagrad", "lr": 0.2}, name=f"{name}.dense"
        )
        train(model, [optimizer], after=optimizer.refresh if mode == "async" else lambda: None)
        optimizer.refresh()
        close(weights_of(model), expected)
        assert_allclose(client.table(f"{name}.dense").pull("gain"), model.gain.item())


def test_async_weights_are_at_most_one_step_behind_until_refreshed(client, name):
    model = nn.Linear(1, 1, bias=False)
    nn.init.zeros_(model.weight)
    with client.communicator("async") as server:
        optimizer, seen = pt.Optimizer(model, server, SUM, name=name), []
        for _ in range(4):
            optimizer.zero_grad()
            optimizer.step(lambda: model.weight.sum().backward())
            seen.append(model.weight.item())
        optimizer.refresh()
    assert all(weight in (step, step + 1) for step, weight in enumerate(seen))
    assert model.weight.item() == 4


def train_a_half(url, name, worker, rendezvous):
    with (
        ps.Client(url, worker=worker) as client,
        client.communicator("sync", workers=2, barrier={"name": f"{name}.round"}) as server,
    ):
        half, model = slice(worker, None, 2), served(server, name)
        train(
            model,
            [pt.Optimizer(model, server, {"type": "adagrad", "lr": 0.2}, name=f"{name}.d")],
            half,
        )
        on_server = weights_of(model)

        torch.distributed.init_process_group("gloo", rendezvous, rank=worker, world_size=2)
        model = served(server, f"{name}.ddp")
        parallel = nn.parallel.DistributedDataParallel(model)
        optimizers = [pt.Optimizer(parallel, server), torch.optim.Adagrad(model.parameters(), 0.2)]
        train(parallel, optimizers, half)
        torch.distributed.destroy_process_group()
        return on_server.numpy(), weights_of(model).numpy()


def test_two_workers_on_a_cluster_match_one_process_also_under_ddp(
    peers, name, expected, tmp_path, monkeypatch
):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    jobs = [(peers[0], name, worker, f"file://{tmp_path}/meeting") for worker in (0, 1)]
    for results in in_processes(train_a_half, jobs):
        assert_allclose(results, [expected] * 2, rtol=0, atol=1e-5)


@pytest.mark.parametrize("device", DEVICES)
def test_grad_scaler_and_clipping_see_the_embeddings_gradients(client, name, device):
    model = nn.Sequential(pt.Embedding(table := counter(client, name))).to(device)
    optimizer, scaler = pt.Optimizer(model, client), torch.amp.GradScaler(device, 1024)
    for factor in (math.inf, 1.0):
        scaler.scale(model(torch.tensor([1] * 3 + [2] * 4)).sum() * factor).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], 1)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
    assert scaler.get_scale() == 512
    assert_allclose(table.pull([1, 2])[:, 0], [0.6, 0.8], atol=1e-5)


def test_a_nan_loss_changes_no_table_and_the_next_step_works(client, name):
    sound, spoiled = counter(client, name), counter(client, f"{name}.b")
    model = nn.ModuleList([pt.Embedding(sound), pt.Embedding(spoiled), nn.Linear(1, 1)])
    optimizer, ids = pt.Optimizer(model, client, SGD, name=f"{name}.dense"), torch.tensor([7])
    tables = [sound, spoiled, client.table(f"{name}.dense")]
    (model[2](model[0](ids)).sum() + model[1](ids).sum() * math.nan).backward()
    with pytest.raises(ps.InvalidInput, match=r"id 7 has nan.*lower the learning rate"):
        optimizer.step()
    assert [table.stats()["version"] for table in tables] == [0, 0, 1]
    optimizer.zero_grad()
    model[1](ids).sum().backward()
    optimizer.step()
    assert [table.pull(7) for table in tables[:2]] == [0, 1]


def test_a_forgotten_step_warns(client, name):
    embedding, ids = pt.Embedding(counter(client, name), max_accumulation=3), torch.tensor([1])
    for _ in range(3):
        for _ in range(3):
            sum(embedding(ids).sum() for _ in range(5)).backward()
        embedding.step()
    for _ in range(3):
        embedding(ids).sum().backward()
    with pytest.warns(RuntimeWarning, match=r"Call step\(\)"):
        embedding(ids)


def test_bad_input_says_what_to_do(client, name):
    table = table_of(client, name)
    queued = table_of(client.communicator("async"), f"{name}.queued")
    for mention, call in {
        "torch.int64": lambda: pt.Embedding(table)(torch.tensor([1.0])),
        "as_tensor": lambda: pt.Embedding(table)([1]),
        "dim=8": lambda: pt.Embedding(table, 8),
        "dim=5": lambda: pt.Embedding.from_torch(nn.Embedding(2, 5), table),
        "padding_id=1": lambda: pt.Embedding.from_torch(nn.Embedding(2, DIM, 1), table),
        "max_norm": lambda: pt.Embedding.from_torch(nn.Embedding(2, DIM, max_norm=1), table),
        "sparse table": lambda: pt.Embedding(client.tensor_table(f"{name}.tensors")),
        "no feature 'b'": lambda: pt.EmbeddingCollection({"a": table})({"b": torch.tensor([1])}),
        "one communicator": lambda: pt.EmbeddingCollection({"a": table, "b": queued}),
        "give `dense`": lambda: pt.Optimizer(nn.Linear(1, 1), client),
        "below 1": lambda: table.push([1], np.ones((1, DIM)), counts=[0]),
        "lr must be": lambda: table.push([1], np.ones((1, DIM)), lr=math.nan),
    }.items():
        with pytest.raises(ps.InvalidInput, match=mention):
            call()
    assert table.stats()["version"] == 0
