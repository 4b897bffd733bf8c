"""Random sequences of idioms leave a served model equal to its plain twin, or say why not."""

import copy
import math
import random
import warnings

import pytest

import paramserver as ps

from .twins import MOMENTUM, assert_same, batch, dense_of, nn, pt, torch, twins

RULES = [MOMENTUM, {"type": "adagrad", "lr": 0.05, "eps": 1e-2}]
MODES = [None, "sync", "async"]


class Trainer:
    """Each idiom takes its choices from `rng`, which is in the same state for both twins."""

    def __init__(self, model, optimizer):
        self.model, self.optimizer = model, optimizer
        self.is_served = isinstance(optimizer, pt.Optimizer)
        self.schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8)
        self.scaler = torch.amp.GradScaler("cpu", 64)
        self.saved = None

    def backward(self, rng, scale=lambda loss: loss):
        if (loss := self.model(batch(rng.randrange(99)))).requires_grad:
            scale(loss).backward()

    def zero(self, rng):
        rng.choice([self.model, self.optimizer]).zero_grad(set_to_none=rng.random() < 0.7)

    def clip(self, rng):
        grouped = [p for group in self.optimizer.param_groups for p in group["params"]]
        tensors = rng.choice([[*self.model.parameters()], grouped])
        match rng.randrange(5):
            case 0:
                nn.utils.clip_grad_norm_(tensors, 0.1, rng.choice([2, math.inf]))
            case 1 if any(p.grad is not None for p in tensors):
                nn.utils.clip_grad_value_(tensors, 0.02)
            case 2 if self.is_served:
                self.optimizer.clip_grad_norm_(0.2)
            case 2:
                nn.utils.clip_grad_norm_(tensors, 0.2)

    def step(self, rng):
        self.zero(rng)
        for _ in range(rng.choice([1, 1, 3])):
            self.backward(rng)
        self.clip(rng)
        self.optimizer.step()

    def closure_step(self, rng):
        self.optimizer.step(lambda: (self.zero(rng), self.backward(rng)))

    def abandoned_batch(self, rng):
        self.backward(rng)
        self.zero(rng)
        self.optimizer.step()

    def scaled_step(self, rng):
        self.zero(rng)
        self.model.head.requires_grad_()  # GradScaler needs some gradient.
        factor = rng.choice([1, 1, math.inf])
        self.backward(rng, lambda loss: self.scaler.scale(loss * factor))
        if rng.random() < 0.5:
            self.scaler.unscale_(self.optimizer)
            self.clip(rng) if factor == 1 else None
        self.scaler.step(self.optimizer)
        self.scaler.update()

    def freeze_or_thaw(self, rng):
        model, wanted = self.model, rng.random() < 0.6
        shared = nn.ModuleList([model.item, model.seen])
        part = rng.choice([model, model.user, shared, model.body, model.norm, model.head])
        match rng.randrange(3):
            case 0:
                part.requires_grad_(wanted)
            case 1:
                for parameter in part.parameters():
                    parameter.requires_grad = wanted
            case 2:
                for module in part.modules():
                    if hasattr(module, "weight"):
                        module.weight.requires_grad = wanted

    def edit(self, rng):
        parameter = rng.choice(dense_of(self.model))
        match rng.randrange(3):
            case 0:
                parameter.data.mul_(0.5)
            case 1:
                parameter.data = parameter.data + 0.1
            case 2:
                nn.init.constant_(parameter, 0.3)

    def save_or_load(self, rng):
        layers = nn.ModuleList([self.model.body, self.model.norm, self.model.head])
        if self.saved is None or rng.random() < 0.3:
            self.saved = copy.deepcopy(layers.state_dict())
        else:
            layers.load_state_dict(self.saved)

    def reload_everything(self, rng):
        self.model.load_state_dict(self.model.state_dict())
        self.optimizer.load_state_dict(copy.deepcopy(self.optimizer.state_dict()))

    def change_rate(self, rng):
        if rng.random() < 0.5:
            rng.choice(self.optimizer.param_groups)["lr"] = rng.choice([0, 0.02, 0.1])
        else:
            self.schedule.step()

    def change_option(self, rng):
        self.optimizer.param_groups[0]["weight_decay"] = rng.choice([0, 0.3])

    def evaluate(self, rng):
        with rng.choice([torch.no_grad, torch.inference_mode])():
            self.model.eval()(batch())
        self.model.train()

    def convert(self, rng):
        self.model.double().float()


IDIOMS = [Trainer.step] * 5 + [Trainer.freeze_or_thaw, Trainer.scaled_step] * 2
IDIOMS += [Trainer.closure_step, Trainer.abandoned_batch, Trainer.edit, Trainer.save_or_load]
IDIOMS += [Trainer.reload_everything, Trainer.change_rate, Trainer.change_option]
IDIOMS += [Trainer.evaluate, Trainer.convert]

# What has no equal on a server, and the remedy that it must name.
UNEQUAL = {
    "checkpoint": lambda model: copy.deepcopy(model),
    "initializer": lambda model: nn.init.normal_(model.user.weight),
    "to_torch": lambda model: model.item.weight.norm(),
    "turn them off": lambda model: setattr(model.user, "max_norm", 1),
}


@pytest.mark.filterwarnings("ignore:Detected call of `lr_scheduler.step")
@pytest.mark.parametrize("seed", range(24))
def test_a_served_model_follows_its_twin(url, name, seed):
    rng, mode, history = random.Random(seed), MODES[seed % 3], []
    frozen = rng.sample(["user", "body", "norm"], rng.randrange(3))

    def prepare(model):
        for each in frozen:
            getattr(model, each).requires_grad_(False)

    with (
        ps.Client(url, worker=0) as client,
        client.communicator(mode or "half-async", barrier={"name": f"{name}.round"}) as server,
    ):
        pairs = twins(server if mode else client, name, RULES[seed % 2], prepare)
        ours, theirs = (Trainer(*pair) for pair in pairs)
        for idiom in rng.choices(IDIOMS, k=40):
            history.append(idiom.__name__)
            choices = rng.random()
            with warnings.catch_warnings():
                if mode == "async":
                    warnings.filterwarnings("ignore", ".*edited between steps again")
                for trainer in (ours, theirs):
                    idiom(trainer, random.Random(choices))
                if mode == "async":
                    ours.optimizer.refresh()
            if rng.random() < 0.1:
                remedy = rng.choice([*UNEQUAL])
                with pytest.raises((ps.InvalidInput, RuntimeWarning), match=remedy):
                    UNEQUAL[remedy](ours.model)
            try:
                assert_same(ours.model, theirs.model, 2e-4)
            except AssertionError as error:
                raise AssertionError(f"after {history}") from error
        assert ours.scaler.get_scale() == theirs.scaler.get_scale()
        ours.optimizer.refresh()
        rebuilt = type(ours.model)(seed=1)
        rebuilt.user, rebuilt.item, rebuilt.seen = ours.model.user, ours.model.item, ours.model.seen
        pt.load_dense(rebuilt, client, name)
        assert_same(rebuilt, theirs.model, 2e-4)
