"""What the numbers on a line mean, and which of our optimizers carries on from them."""

from abc import ABC, abstractmethod
from enum import StrEnum
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...storage import Damaged

Numbers = NDArray[np.float64]

_STATISTICS = 5  # slot, unseen days, delta score, shows and clicks
_BETA2 = 0.999
_OLDEST_STEP = 100_000  # by which the saved power has underflowed, and the correction is 1


class Rule(StrEnum):
    SGD = "sgd"
    ADAGRAD = "adagrad"
    STD_ADAGRAD = "std_adagrad"
    ADAM = "adam"

    def optimizer(self) -> dict[str, Any]:
        """With Paddle's default rate."""
        if self in (Rule.SGD, Rule.ADAM):
            return {"type": self.value, "lr": 0.05 if self is Rule.SGD else 0.001}
        accumulator = "first_apart" if self is Rule.ADAGRAD else "per_element"
        return {"type": "paddle_adagrad", "lr": 0.05, "accumulator": accumulator}

    def state_size(self, weights: int) -> int:
        sizes = {"sgd": 0, "adagrad": 1, "std_adagrad": weights, "adam": 2 * weights + 2}
        return sizes[self.value]


class Layout(ABC):
    width: int  # of a row's numbers
    rows_written: int | None = None
    caveat: str | None = None
    confirmed = True  # whether a line has shown that --dim and --rule are right

    @abstractmethod
    def split(self, line: str) -> tuple[str, list[str] | None]:
        """The id and its `width` numbers, or None for an id without a row. Raises ValueError."""

    @abstractmethod
    def convert(self, numbers: Numbers) -> tuple[Numbers, Numbers, NDArray[np.bool_]]:
        """The weights, our optimizer's state, and whether each row's state is a possible one."""


class Current(Layout):
    """Statistics, the first weight, its state, the other weights, and their state."""

    def __init__(self, dim: int, rule: Rule) -> None:
        self._dim, self._rule, self.confirmed = dim, rule, False
        self._short = _STATISTICS + 1 + rule.state_size(1)
        self.width = self._short + (dim - 1 + rule.state_size(dim - 1) if dim > 1 else 0)
        if rule is Rule.ADAM and dim > 1:
            self.caveat = (
                "Adam's moments were carried over, but the rule is not quite the same: Paddle "
                "counts the first weight's steps apart and places epsilon differently. Each row "
                "now has the step count of its other weights."
            )

    def split(self, line: str) -> tuple[str, list[str] | None]:
        id_, *numbers = line.split()
        self.confirmed |= len(numbers) == self.width
        if len(numbers) == self._short:
            # A row that scored too little has only its first weight. The rest pull as zeros.
            numbers += ["0"] * (self.width - self._short)
            if self._rule is Rule.ADAM:
                numbers[-2:] = numbers[self._short - 2 : self._short]
        if len(numbers) != self.width:
            raise ValueError(
                f"it has {len(numbers)} numbers after the id, but --dim {self._dim} with "
                f"--rule {self._rule} makes {self.width}{_alternatives(len(numbers))}"
            )
        return id_, numbers

    def convert(self, numbers: Numbers) -> tuple[Numbers, Numbers, NDArray[np.bool_]]:
        rest = self._dim - 1
        cuts = [_STATISTICS, _STATISTICS + 1, self._short, self._short + rest]
        _, first, first_state, others, other_state = np.hsplit(numbers, cuts)
        weights = np.hstack([first, others])
        if self._rule is not Rule.ADAM:
            unused = np.zeros((len(numbers), int(self._rule is Rule.ADAGRAD and rest == 0)))
            state = np.hstack([first_state, other_state, unused])
            return weights, state, np.asarray((state >= 0).all(axis=1))
        means = np.hstack([first_state[:, :1], other_state[:, :rest]])
        squares = np.hstack([first_state[:, 1:2], other_state[:, rest : 2 * rest]])
        # The power saved is the one for the next step.
        return weights, *_adam_state(means, squares, numbers[:, -1:], ahead=1)


class Older(Layout):
    """`<name>.block<server>.txt`, whose `.meta` names the slots."""

    def __init__(self, meta: Path, dim: int, rule: Rule) -> None:
        self._rule = rule
        lines = meta.read_text(encoding="utf-8-sig", errors="replace").splitlines()
        facts = dict(line.strip().partition("=")[::2] for line in lines if not line.startswith("#"))
        try:
            names, sizes = facts["row_names"].split(","), map(int, facts["row_dims"].split(","))
            self._sizes = dict(zip(names, sizes, strict=True))
            self.rows_written = int(facts["count"])
        except (KeyError, ValueError):
            raise Damaged(f"{meta} needs row_names, as many row_dims, and count") from None
        self.width = sum(self._sizes.values())

        def place(key: str) -> str:
            return (
                f"{meta}, line {1 + [line.strip().partition('=')[0] for line in lines].index(key)}"
            )

        if (size := self._sizes.get("Param")) != dim:
            raise Damaged(f"{place('row_dims')}: Param has {size} values, but --dim is {dim}")
        has_adam = {"Moment1", "Moment2", "Beta2Pow"} <= self._sizes.keys()
        if rule is not (fitting := Rule.ADAM if has_adam else Rule.SGD):
            raise Damaged(
                f"{place('row_names')}: the slots {names} fit --rule {fitting}, not {rule}"
            )

    def split(self, line: str) -> tuple[str, list[str] | None]:
        id_, *columns = line.split()
        values = [[number for number in column.split(",") if number] for column in columns]
        if len(values) == 4 and len(values[3]) == self.width:  # count, age, admitted, all slots
            return id_, values[3] if columns[2] != "0" else None
        if list(map(len, values)) != list(self._sizes.values()):  # in 2020, a column for each slot
            raise ValueError(f"its values do not fit the slots {self._sizes} of the .meta file")
        return id_, [number for slot in values for number in slot]

    def convert(self, numbers: Numbers) -> tuple[Numbers, Numbers, NDArray[np.bool_]]:
        parts = np.hsplit(numbers, np.cumsum(list(self._sizes.values()))[:-1])
        slots = dict(zip(self._sizes, parts, strict=True))
        if self._rule is Rule.SGD:
            return slots["Param"], numbers[:, :0], np.ones(len(numbers), bool)
        state = _adam_state(slots["Moment1"], slots["Moment2"], slots["Beta2Pow"], ahead=0)
        return slots["Param"], *state


def _adam_state(
    means: Numbers, squares: Numbers, powers: Numbers, ahead: int
) -> tuple[Numbers, NDArray[np.bool_]]:
    possible = (squares >= 0).all(axis=1) & (powers[:, 0] >= 0) & (powers[:, 0] <= 1)
    exponents = np.log(powers.clip(_BETA2**_OLDEST_STEP, 1)) / np.log(_BETA2)
    return np.hstack([means, squares, (exponents.round() - ahead).clip(min=0)]), possible


def _alternatives(count: int) -> str:
    fits = [
        f"--dim {dim} --rule {rule}"
        for rule in Rule
        for dim in range(2, min(count, 10_000))
        if Current(dim, rule).width == count
    ]
    return f". It would fit {' or '.join(fits)}" if fits else ""
