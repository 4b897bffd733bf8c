"""The rules that only PaddlePaddle has."""

from typing import Annotated, Literal

import numpy as np
from pydantic import Field

from ..arrays import F32
from ..model import NonNegative
from .base import OPTIMIZERS, Decay, Optimizer, Slot, State, nonzero


@OPTIMIZERS.register
class AdamD2Sum(Optimizer):
    """Adam that corrects its bias with a decayed count d of the steps.

    d = rho·d + 1, s = rho·s + g² and m = momentum·m + (1 - momentum)·g
    w -= lr·m·√((d + eps·d) / (s + eps·d))
    """

    type: Literal["adam_d2sum"] = "adam_d2sum"
    lr: NonNegative = 5e-6
    momentum: Decay = 0.99
    rho: Decay = 0.9999
    eps: NonNegative = 1e-8

    def slots(self) -> dict[str, Slot]:
        return {"d2sum": Slot(), "g2sum": Slot(), "moment": Slot()}

    def update(self, weights: F32, grads: F32, state: State, lr: float) -> None:
        count, squares, mean = state["d2sum"], state["g2sum"], state["moment"]
        count *= self.rho
        count += 1
        squares *= self.rho
        squares += grads * grads
        mean *= self.momentum
        mean += (1 - self.momentum) * grads
        floor = nonzero(self.eps) * count
        weights -= mean * np.sqrt((count + floor) / (squares + floor)) * lr


@OPTIMIZERS.register
class Summary(Optimizer):
    """w = decay·w + g, for running statistics. `lr` is accepted and not used."""

    type: Literal["summary"] = "summary"
    lr: NonNegative = 1.0
    decay: Annotated[float, Field(ge=0, le=1)] = 0.9999999

    def update(self, weights: F32, grads: F32, state: State, lr: float) -> None:
        weights *= self.decay
        weights += grads


@OPTIMIZERS.register
class PaddleAdagrad(Optimizer):
    """w -= lr·g·√(initial_g2sum / (initial_g2sum + G)), and only then G += g².

    A `shared` G serves a whole row, and takes the mean of g². A dense table is one row.
    `first_apart` gives a row's first weight a G of its own, as Paddle's sparse tables do.
    """

    type: Literal["paddle_adagrad"] = "paddle_adagrad"
    lr: NonNegative = 0.05
    initial_g2sum: Annotated[float, Field(ge=1e-30, le=1e15)] = 3.0
    accumulator: Literal["shared", "per_element", "first_apart"] = "shared"

    def slots(self) -> dict[str, Slot]:
        first = {"first_g2sum": Slot(per_row=True)} if self.accumulator == "first_apart" else {}
        return first | {"g2sum": Slot(per_row=self.accumulator != "per_element")}

    def update(self, weights: F32, grads: F32, state: State, lr: float) -> None:
        if self.accumulator == "first_apart":
            self._update(weights[:, :1], grads[:, :1], state["first_g2sum"], lr)
            weights, grads = weights[:, 1:], grads[:, 1:]
        if grads.size:
            self._update(weights, grads, state["g2sum"], lr)

    def _update(self, weights: F32, grads: F32, sums: F32, lr: float) -> None:
        weights -= grads * np.sqrt(self.initial_g2sum / (self.initial_g2sum + sums)) * lr
        squares = grads * grads
        sums += squares if sums.shape == squares.shape else squares.mean(axis=1, keepdims=True)
