"""An optimizer is its options, the state it declares, and one update rule."""

from abc import abstractmethod
from dataclasses import dataclass
from typing import Annotated, Any

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, field_validator

from ..arrays import F32
from ..model import Model, NonNegative, Number
from ..registry import Registry

State = dict[str, NDArray[Any]]
Decay = Annotated[float, Field(ge=0, lt=1)]

LARGEST = float(np.finfo(np.float32).max)
_SMALLEST = float(np.finfo(np.float32).tiny)


@dataclass(frozen=True)
class Slot:
    """An array of state, with a value for each weight or, if `per_row`, one for each row."""

    initial: float = 0.0
    per_row: bool = False
    dtype: type[np.float32 | np.uint32] = np.float32

    def width(self, dim: int) -> int:
        return 1 if self.per_row else dim


STEP_COUNT = Slot(per_row=True, dtype=np.uint32)


class Optimizer(Model):
    type: str
    lr: NonNegative = 1e-3
    weight_bounds: Annotated[list[Number], Field(min_length=2, max_length=2)] | None = Field(
        None, description="[low, high]: weights are clamped at the start and after each step."
    )

    @field_validator("weight_bounds")
    @classmethod
    def _in_order(cls, bounds: list[float] | None) -> list[float] | None:
        if bounds and bounds[0] > bounds[1]:
            raise ValueError("give the lower bound first")
        return bounds

    def slots(self) -> dict[str, Slot]:
        """The state that the rule keeps with these options."""
        return {}

    def slots_kept_from(self, old: "Optimizer") -> dict[str, Slot]:
        """The slots whose state stays when this takes the place of `old`."""
        before = old.slots() if old.type == self.type else {}
        return {
            name: slot
            for name, slot in self.slots().items()
            if name in before and before[name].per_row == slot.per_row
        }

    def needs_whole_rows(self) -> bool:
        """Whether a weight's update depends on the rest of its row."""
        return any(slot.per_row and slot != STEP_COUNT for slot in self.slots().values())

    @abstractmethod
    def update(self, weights: F32, grads: F32, state: State, lr: float) -> None:
        """Step `weights` and `state` in place, leaving `grads` alone. All are (rows, width)."""

    def step(self, weights: F32, grads: F32, state: State, factor: float = 1.0) -> None:
        """`update`, saturating whatever overflows."""
        faults: list[str] = []
        with np.errstate(all="call", under="ignore", call=lambda fault, _: faults.append(fault)):
            self.update(weights, grads, state, self.lr * factor)
        if faults:
            for array in (weights, *state.values()):
                np.nan_to_num(array, copy=False)
        self.bound(weights)

    def bound(self, weights: F32) -> F32:
        if self.weight_bounds:
            low, high = self.weight_bounds
            np.clip(weights, low, high, out=weights)
        return weights


OPTIMIZERS: Registry[Optimizer] = Registry("optimizer")


class TorchRule(Optimizer):
    """The options that every rule of `torch.optim` has."""

    weight_decay: NonNegative = 0.0
    maximize: bool = False

    def descent(self, weights: F32, grads: F32, penalize: bool = True) -> F32:
        """The gradient to follow: negated to maximize, plus the L2 penalty's."""
        if self.maximize:
            grads = -grads
        if penalize and self.weight_decay:
            grads = np.clip(grads + self.weight_decay * weights, -LARGEST, LARGEST)
        return grads


def advance(steps: NDArray[np.uint32]) -> NDArray[np.float64]:
    """Count one more step, stopping rather than wrapping to 0, and return the counts."""
    steps += steps < np.iinfo(np.uint32).max
    return steps.astype(np.float64)


def nonzero(eps: float) -> float:
    """An epsilon that keeps 0 / 0 out of the weights, even when the option is 0."""
    return max(eps, _SMALLEST)
