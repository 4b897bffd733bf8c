"""Rules with one step size for every weight."""

from typing import Literal, Self

import numpy as np
from pydantic import model_validator

from ..arrays import F32
from ..model import NonNegative, Number
from .base import OPTIMIZERS, STEP_COUNT, Optimizer, Slot, State, TorchRule, advance


@OPTIMIZERS.register
class Sum(Optimizer):
    """w += g. It has no learning rate: `lr` is accepted and not used."""

    type: Literal["sum"] = "sum"
    lr: NonNegative = 1.0

    def update(self, weights: F32, grads: F32, state: State, lr: float) -> None:
        weights += grads


@OPTIMIZERS.register
class SGD(TorchRule):
    """As `torch.optim.SGD`.

    b = momentum·b + (1 - dampening)·g, but b = g on the first step
    w -= lr·b, or lr·(g + momentum·b) with `nesterov`
    """

    type: Literal["sgd"] = "sgd"
    momentum: NonNegative = 0.0
    dampening: Number = 0.0
    nesterov: bool = False

    @model_validator(mode="after")
    def _nesterov_has_momentum(self) -> Self:
        if self.nesterov and (not self.momentum or self.dampening):
            raise ValueError("nesterov needs a momentum above 0 and a dampening of 0")
        return self

    def slots(self) -> dict[str, Slot]:
        if not self.momentum:
            return {}
        return {"momentum_buffer": Slot()} | ({"step": STEP_COUNT} if self.dampening else {})

    def update(self, weights: F32, grads: F32, state: State, lr: float) -> None:
        grads = self.descent(weights, grads)
        if self.momentum:
            buffer = state["momentum_buffer"]
            buffer *= self.momentum
            if self.dampening:
                buffer += np.where(advance(state["step"]) == 1, grads, (1 - self.dampening) * grads)
            else:
                buffer += grads
            weights -= lr * (grads + self.momentum * buffer if self.nesterov else buffer)
        else:
            weights -= lr * grads
