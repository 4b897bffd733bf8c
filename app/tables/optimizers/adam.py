"""Rules that keep running means of the gradient and its square."""

from typing import Literal

import numpy as np
from pydantic import Field

from ..arrays import F32
from ..model import NonNegative
from .base import OPTIMIZERS, STEP_COUNT, Decay, Slot, State, TorchRule, advance, nonzero


class _Adam(TorchRule):
    betas: list[Decay] = Field([0.9, 0.999], min_length=2, max_length=2)
    eps: NonNegative = 1e-8
    amsgrad: bool = False
    decoupled_weight_decay: bool = False

    def slots(self) -> dict[str, Slot]:
        slots = {"exp_avg": Slot(), "exp_avg_sq": Slot(), "step": STEP_COUNT}
        return slots | ({"max_exp_avg_sq": Slot()} if self.amsgrad else {})

    def update(self, weights: F32, grads: F32, state: State, lr: float) -> None:
        grads = self.descent(weights, grads, penalize=not self.decoupled_weight_decay)
        if self.decoupled_weight_decay:
            weights *= 1 - lr * self.weight_decay
        (beta1, beta2), mean, square = self.betas, state["exp_avg"], state["exp_avg_sq"]
        mean *= beta1
        mean += (1 - beta1) * grads
        square *= beta2
        square += (1 - beta2) * grads * grads
        if self.amsgrad:
            square = np.maximum(state["max_exp_avg_sq"], square, out=state["max_exp_avg_sq"])
        t = advance(state["step"])
        root = np.sqrt(square) / np.sqrt(1 - beta2**t).astype(np.float32) + nonzero(self.eps)
        weights -= mean / root * (lr / (1 - beta1**t)).astype(np.float32)


@OPTIMIZERS.register
class Adam(_Adam):
    """As `torch.optim.Adam`, with a step count t for each row.

    m = β1·m + (1 - β1)·g and v = β2·v + (1 - β2)·g²
    w -= lr·(m / (1 - β1^t)) / (√(v / (1 - β2^t)) + eps)
    """

    type: Literal["adam"] = "adam"


@OPTIMIZERS.register
class AdamW(_Adam):
    """As `torch.optim.AdamW`: w *= 1 - lr·weight_decay, then Adam's step."""

    type: Literal["adamw"] = "adamw"
    weight_decay: NonNegative = 1e-2
    decoupled_weight_decay: Literal[True] = True
