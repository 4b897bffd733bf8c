"""FTRL-Proximal (McMahan and others, "Ad Click Prediction: a View from the Trenches", 2013)."""

from typing import Literal

import numpy as np

from ..arrays import F32
from ..model import NonNegative
from .base import OPTIMIZERS, Optimizer, Slot, State, nonzero


@OPTIMIZERS.register
class FTRL(Optimizer):
    """The paper's rule, with `lr` as its alpha.

    z += g - w·(√(n + g²) - √n) / lr, then n += g²
    w = 0 where |z| <= l1, else (sign(z)·l1 - z) / ((beta + √n) / lr + l2)
    """

    type: Literal["ftrl"] = "ftrl"
    lr: NonNegative = 0.05
    beta: NonNegative = 1.0
    l1: NonNegative = 0.0
    l2: NonNegative = 0.0

    def slots(self) -> dict[str, Slot]:
        return {"z": Slot(), "n": Slot()}

    def update(self, weights: F32, grads: F32, state: State, lr: float) -> None:
        if lr == 0:  # The rule divides by it, and a rate of 0 means no change.
            return
        z, n = state["z"], state["n"]
        old_root = np.sqrt(n)
        n += grads * grads
        root = np.sqrt(n)
        z += grads - (root - old_root) / lr * weights
        excess = np.clip(z, -self.l1, self.l1) - z
        np.divide(excess, (self.beta + root) / lr + nonzero(self.l2), out=weights)
