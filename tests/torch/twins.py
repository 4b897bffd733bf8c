"""One model twice: on the server, and in plain PyTorch."""

from numpy.testing import assert_allclose

from ..helpers import needs_module

torch = needs_module("torch")
pt = needs_module("paramserver.torch")
nn = torch.nn

ROWS, DIM = 12, 3
MOMENTUM = {"type": "sgd", "lr": 0.1, "momentum": 0.5, "weight_decay": 0.1}
PLAIN = {"type": "sgd", "lr": 0.1}
CLASSES = {"sgd": torch.optim.SGD, "adagrad": torch.optim.Adagrad, "adamw": torch.optim.AdamW}


class Model(nn.Module):
    """`item` and `seen` share their rows."""

    def __init__(self, server=None, name=None, rule=PLAIN, seed=0):
        super().__init__()
        torch.manual_seed(0)
        self.user, self.item = nn.Embedding(ROWS, DIM), nn.Embedding(ROWS, DIM)
        self.seen = nn.EmbeddingBag(ROWS, DIM)
        self.seen.weight = self.item.weight
        torch.manual_seed(seed)
        self.body, self.norm, self.head = nn.Linear(DIM, 4), nn.BatchNorm1d(4), nn.Linear(4, 1)
        if server is not None:
            users, items = (
                server.sparse_table(f"{name}.{each}", dim=DIM, optimizer=rule) for each in "ui"
            )
            self.user = pt.Embedding.from_torch(self.user, users, if_unset=True)
            self.item = pt.Embedding.from_torch(self.item, items, if_unset=True)
            self.seen = pt.EmbeddingBag(items)

    def forward(self, ids):
        found = self.user(ids[:, 0]) + self.item(ids[:, 1]) + self.seen(ids)
        return (self.head(self.norm(self.body(found).tanh()))[:, 0] - ids[:, 0] % 2).square().mean()


def batch(seed=0):
    return torch.randint(ROWS, (16, 3), generator=torch.Generator().manual_seed(seed))


def torch_optimizer(parameters, rule):
    return CLASSES[rule["type"]](parameters, **{k: v for k, v in rule.items() if k != "type"})


def dense_of(model):
    return [p for layer in (model.body, model.norm, model.head) for p in layer.parameters()]


def plain_optimizer(model, rule):
    """With the groups that paramserver's has. Rows have no momentum, which tables apply lazily."""
    rows = {"momentum": 0, "weight_decay": 0}
    groups = [{"params": each.parameters(), **rows} for each in (model.user, model.item)]
    return torch_optimizer([{"params": dense_of(model)}, *groups], rule)


def twins(server, name, rule=MOMENTUM, prepare=lambda model: None):
    """The served model and the plain one, each with its optimizer."""
    rows = {name: rule[name] for name in rule.keys() - {"momentum", "weight_decay"}}
    ours, theirs = Model(server, name, rows), Model()
    prepare(ours)
    prepare(theirs)
    return [
        (ours, pt.Optimizer(ours, server, rule, name=name)),
        (theirs, plain_optimizer(theirs, rule)),
    ]


def train(model, optimizer, steps=1, before_step=lambda: None):
    for step in range(steps):
        optimizer.zero_grad()
        model(batch(step)).backward()
        before_step()
        optimizer.step()


def everything(model):
    rows = [model.user, model.item]
    rows = [each.to_torch(ROWS) if isinstance(each, pt.Embedding) else each for each in rows]
    tensors = [*(each.weight for each in rows), *dense_of(model), *model.norm.buffers()]
    return torch.cat([each.detach().float().reshape(-1) for each in tensors])


def assert_same(ours, theirs, within=2e-5):
    assert_allclose(everything(ours), everything(theirs), rtol=within, atol=within)
