"""Rules that divide by the root of the summed squared gradients."""

from typing import Literal

import numpy as np

from ..arrays import F32
from ..model import NonNegative
from .base import OPTIMIZERS, STEP_COUNT, Slot, State, TorchRule, advance, nonzero


class _Adagrad(TorchRule):
    lr: NonNegative = 1e-2
    lr_decay: NonNegative = 0.0
    initial_accumulator_value: NonNegative = 0.0
    eps: NonNegative = 1e-10

    def slots(self) -> dict[str, Slot]:
        sums = Slot(self.initial_accumulator_value, per_row=self.type == "rowwise_adagrad")
        return {"sum": sums} | ({"step": STEP_COUNT} if self.lr_decay else {})

    def update(self, weights: F32, grads: F32, state: State, lr: float) -> None:
        grads = self.descent(weights, grads)
        scratch = np.square(grads)
        state["sum"] += self.to_accumulate(scratch)
        root = np.sqrt(state["sum"], out=scratch if scratch.shape == state["sum"].shape else None)
        root += nonzero(self.eps)
        np.divide(grads, root, out=scratch)
        if self.lr_decay:
            scratch *= (lr / (1 + (advance(state["step"]) - 1) * self.lr_decay)).astype(np.float32)
        else:
            scratch *= lr
        weights -= scratch

    def to_accumulate(self, squares: F32) -> F32:
        return squares


@OPTIMIZERS.register
class Adagrad(_Adagrad):
    """As `torch.optim.Adagrad`: s += g², then w -= lr·g / (√s + eps).

    At step t the rate is lr / (1 + (t - 1)·lr_decay).
    """

    type: Literal["adagrad"] = "adagrad"


@OPTIMIZERS.register
class RowwiseAdagrad(_Adagrad):
    """Adagrad with one accumulator for a whole row: s += mean(g²). A dense table is one row."""

    type: Literal["rowwise_adagrad"] = "rowwise_adagrad"

    def to_accumulate(self, squares: F32) -> F32:
        means: F32 = squares.mean(axis=1, keepdims=True)
        return means
