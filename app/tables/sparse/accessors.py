"""Accessors: what a table tallies for each id besides its gradient, and what it makes of that."""

from collections.abc import Mapping
from typing import Any, ClassVar, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from ..arrays import F32
from ..model import Model, Number
from ..registry import Registry

# By name, a column of (ids, 1).
Tallies = Mapping[str, NDArray[Any]]
Mask = NDArray[np.bool_] | bool


class Accessor(Model):
    type: str
    tallies: ClassVar[tuple[str, ...]] = ()  # fields of a push that add up for each id

    def retention(self) -> float:
        """The share of the tallies that outlasts a `shrink`."""
        return 1.0

    def filters(self) -> bool:
        """Whether `admits` can say no."""
        return False

    def admits(self, tallies: Tallies) -> Mask:
        return True

    def keeps(self, tallies: Tallies) -> Mask:
        """Whether rows outlast a `shrink`."""
        return True

    def scaled(self, grads: F32, pushed: Tallies) -> F32:
        return grads

    def derived(self, tallies: Tallies) -> Tallies:
        """What `inspect` shows beside the tallies."""
        return {}


ACCESSORS: Registry[Accessor] = Registry(
    "accessor",
    aliases={"CommMergeAccessor": "default", "sum": "default", "CtrCommonAccessor": "ctr"},
    from_text=lambda name: {"type": name},
)


@ACCESSORS.register
class Default(Accessor):
    """Merges gradients by their sum, and tallies nothing."""

    type: Literal["default"] = "default"


@ACCESSORS.register
class Ctr(Accessor):
    """Scores each id: (shows - clicks)·nonclk_coeff + clicks·click_coeff."""

    type: Literal["ctr"] = "ctr"
    tallies = ("shows", "clicks")

    nonclk_coeff: Number = 0.1
    click_coeff: Number = 1.0
    decay: float = Field(0.98, ge=0, le=1, description="Multiplies both at each `shrink`.")
    admit_threshold: Number | None = Field(None, description="The score that earns an id a row.")
    delete_threshold: Number = Field(0.8, description="`shrink` drops the rows that score less.")
    show_scale: bool = Field(False, description="Divide gradients by the shows pushed with them.")

    def score(self, tallies: Tallies) -> NDArray[np.float64]:
        shows, clicks = tallies["shows"], tallies["clicks"]
        score: NDArray[Any] = (shows - clicks) * self.nonclk_coeff + clicks * self.click_coeff
        return score

    def retention(self) -> float:
        return self.decay

    def filters(self) -> bool:
        return self.admit_threshold is not None

    def admits(self, tallies: Tallies) -> Mask:
        return self.admit_threshold is None or self.score(tallies) >= self.admit_threshold

    def keeps(self, tallies: Tallies) -> Mask:
        return self.score(tallies) >= self.delete_threshold

    def scaled(self, grads: F32, pushed: Tallies) -> F32:
        if not self.show_scale:
            return grads
        scaled: F32 = np.divide(grads, np.maximum(pushed["shows"], 1), dtype=np.float32)
        return scaled

    def derived(self, tallies: Tallies) -> Tallies:
        return {"score": self.score(tallies)}
