"""Schedules: the factor that multiplies a learning rate after t steps."""

import math
from abc import abstractmethod
from bisect import bisect_right
from itertools import pairwise
from typing import Literal, Self

from pydantic import Field, model_validator

from .model import Count, Index, Model, NonNegative
from .registry import Registry


class Schedule(Model):
    type: str

    @abstractmethod
    def factor(self, t: int) -> float: ...


SCHEDULES: Registry[Schedule] = Registry("schedule", aliases={"natural_exp": "natural_exponential"})


class _Staircase(Schedule):
    gamma: NonNegative
    decay_steps: Count = 10


@SCHEDULES.register
class Exponential(_Staircase):
    """gamma^q, where q = ⌊t / decay_steps⌋."""

    type: Literal["exponential"] = "exponential"

    def factor(self, t: int) -> float:
        return math.pow(self.gamma, t // self.decay_steps)


@SCHEDULES.register
class NaturalExponential(_Staircase):
    """e^(-gamma·q), where q = ⌊t / decay_steps⌋."""

    type: Literal["natural_exponential"] = "natural_exponential"

    def factor(self, t: int) -> float:
        return math.exp(-self.gamma * (t // self.decay_steps))


@SCHEDULES.register
class InverseTime(_Staircase):
    """1 / (1 + gamma·q), where q = ⌊t / decay_steps⌋."""

    type: Literal["inverse_time"] = "inverse_time"

    def factor(self, t: int) -> float:
        return 1 / (1 + self.gamma * (t // self.decay_steps))


@SCHEDULES.register
class Noam(Schedule):
    """min(1 / √t, t / warmup_steps^1.5) / √d_model, with t at least 1."""

    type: Literal["noam"] = "noam"
    d_model: Count
    warmup_steps: Count

    def factor(self, t: int) -> float:
        t = max(t, 1)
        return min(1 / math.sqrt(t), t / math.pow(self.warmup_steps, 1.5)) / math.sqrt(self.d_model)


@SCHEDULES.register
class Piecewise(Schedule):
    """values[0] before boundaries[0], values[1] from there until boundaries[1], and so on."""

    type: Literal["piecewise"] = "piecewise"
    boundaries: list[Index]
    values: list[NonNegative]

    @model_validator(mode="after")
    def _pieces_fit(self) -> Self:
        if len(self.values) != len(self.boundaries) + 1:
            raise ValueError("give one more of `values` than of `boundaries`")
        if any(low >= high for low, high in pairwise(self.boundaries)):
            raise ValueError("boundaries must rise")
        return self

    def factor(self, t: int) -> float:
        return self.values[bisect_right(self.boundaries, t)]


@SCHEDULES.register
class Cosine(Schedule):
    """t / warmup_steps, then half a cosine from 1 down to `min_factor` at `total_steps`."""

    type: Literal["cosine"] = "cosine"
    total_steps: Count
    warmup_steps: Index = 0
    min_factor: float = Field(0.0, ge=0, le=1)

    @model_validator(mode="after")
    def _warms_up_first(self) -> Self:
        if self.warmup_steps >= self.total_steps:
            raise ValueError("total_steps includes warmup_steps, so it must be larger")
        return self

    def factor(self, t: int) -> float:
        if t < self.warmup_steps:
            return t / self.warmup_steps
        done = min(1.0, (t - self.warmup_steps) / (self.total_steps - self.warmup_steps))
        return self.min_factor + (1 - self.min_factor) * (1 + math.cos(math.pi * done)) / 2
