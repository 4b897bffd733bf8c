"""First values of weights. Each depends on nothing but the seed, the id and the column.

The arithmetic is in float64, since float32 `log` and `cos` differ between CPUs.
"""

from abc import abstractmethod
from typing import Annotated, Any, Literal, Self

import numpy as np
import xxhash
from pydantic import Field, model_validator

from .arrays import F32, F64, U64
from .model import Model, NonNegative, Number
from .refusals import quoted
from .registry import Registry
from .rows.hashing import uniforms


class Initializer(Model):
    type: str

    @abstractmethod
    def rows(self, seeds: U64, ids: U64, width: int) -> F32:
        """The first values of these ids, each with the seed of its table."""

    def seed_of(self, table: str) -> int:
        return 0

    def seeded(self, table: str) -> Self:
        """One that gives any table the values that this one gives `table`."""
        return self


_PADDLE_FORMS = {
    "fill_constant": ("constant", "value"),
    "uniform_random": ("uniform", "seed", "low", "high"),
    "gaussian_random": ("normal", "seed", "mean", "std"),
    "truncated_gaussian_random": ("truncated_normal", "seed", "mean", "std"),
}


def _from_paddle(text: str) -> dict[str, Any]:
    name, *numbers = text.split("&")
    try:
        kind, *fields = _PADDLE_FORMS[name]
        options = {
            field: (int(number) or None) if field == "seed" else float(number)
            for field, number in zip(fields, numbers, strict=True)
        }
    except (KeyError, ValueError):
        forms = ", ".join("&".join([name, *form[1:]]) for name, form in _PADDLE_FORMS.items())
        raise ValueError(f"{quoted(text)} is not an object, nor one of {forms}") from None
    return {"type": kind, **options}


INITIALIZERS: Registry[Initializer] = Registry("initializer", from_text=_from_paddle)


@INITIALIZERS.register
class Constant(Initializer):
    type: Literal["constant"] = "constant"
    value: Number = 0.0

    def rows(self, seeds: U64, ids: U64, width: int) -> F32:
        return np.full((len(ids), width), self.value, np.float32)


class _Random(Initializer):
    seed: Annotated[int, Field(ge=0, lt=2**64)] | None = None

    def seed_of(self, table: str) -> int:
        return xxhash.xxh64_intdigest(table.encode()) if self.seed is None else self.seed

    def seeded(self, table: str) -> Self:
        return self.model_copy(update={"seed": self.seed_of(table)})


@INITIALIZERS.register
class Uniform(_Random):
    type: Literal["uniform"] = "uniform"
    low: Number = -0.01
    high: Number = 0.01

    @model_validator(mode="after")
    def _in_order(self) -> Self:
        if self.low > self.high:
            raise ValueError(f"low ({self.low}) is above high ({self.high}); swap them")
        return self

    def rows(self, seeds: U64, ids: U64, width: int) -> F32:
        numbers: F64 = uniforms(seeds, 0, ids, width)
        return (self.low + (self.high - self.low) * numbers).astype(np.float32)


class _Gaussian(_Random):
    mean: Number = 0.0
    std: NonNegative = 1.0

    def rows(self, seeds: U64, ids: U64, width: int) -> F32:
        return (self.mean + self.std * self.deviations(seeds, ids, width)).astype(np.float32)

    def deviations(self, seeds: U64, ids: U64, width: int) -> F64:
        return self.box_muller(seeds, ids, width, attempt=0)

    def box_muller(self, seeds: U64, ids: U64, width: int, attempt: int) -> F64:
        radius = np.sqrt(-2 * np.log(uniforms(seeds, 2 * attempt, ids, width)))
        angle = 2 * np.pi * uniforms(seeds, 2 * attempt + 1, ids, width)
        deviations: F64 = radius * np.cos(angle)
        return deviations


@INITIALIZERS.register
class Normal(_Gaussian):
    type: Literal["normal"] = "normal"


@INITIALIZERS.register
class TruncatedNormal(_Gaussian):
    """A normal distribution, drawn again wherever it falls over 2 `std` from the mean."""

    type: Literal["truncated_normal"] = "truncated_normal"

    def deviations(self, seeds: U64, ids: U64, width: int) -> F64:
        values, attempt = np.full((len(ids), width), np.inf), 0
        while len(rows := np.flatnonzero((np.abs(values) > 2).any(axis=1))):
            fresh = self.box_muller(seeds[rows], ids[rows], width, attempt)
            values[rows] = np.where(np.abs(values[rows]) > 2, fresh, values[rows])
            attempt += 1
        return values
