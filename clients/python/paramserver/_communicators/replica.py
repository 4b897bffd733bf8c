"""A geo trainer's own copy of the rows it uses. A dense table is one row, with id 0."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._old_pickles import restore_attributes
from ..protocol.arrays import Floats, Ids
from ..protocol.errors import InvalidInput
from ..protocol.text_keys import Keys
from ..protocol.wire import Message

Positions = NDArray[np.intp]

# The server's optimizers cannot run here, so geo has these few rules, with torch's defaults.
_RULES: dict[str, dict[str, float]] = {
    "sum": {},
    "sgd": {"lr": 1e-3},
    "adagrad": {"lr": 1e-2, "initial_accumulator_value": 0.0, "eps": 1e-10},
}


def local_rule(optimizer: Any) -> Message:
    defaults = _RULES.get(optimizer.get("type", "")) if isinstance(optimizer, dict) else None
    if defaults is None or not optimizer.keys() <= {"type", *defaults}:
        known = ", ".join(f"{name}({', '.join(options)})" for name, options in _RULES.items())
        raise InvalidInput(f"geo mode trains locally with one of {known}, not {optimizer!r}")
    return {**defaults, **optimizer}


class Replica:
    _named: tuple[tuple[Positions, Keys], ...] = ()  # the keys pushed since the last exchange

    def __init__(self, width: int, rule: Message) -> None:
        self._rule = rule
        self.lr: float = rule.get("lr", 1.0)
        self._sorted_ids = np.empty(0, np.uint64)
        self._sorted_positions = np.empty(0, np.intp)
        # `shared` is the row as the server last had it. A row keeps its position.
        columns = [("local", "f4", (width,)), ("shared", "f4", (width,))]
        columns += [("squares", "f4", (width,))] if rule["type"] == "adagrad" else []
        self._rows = np.zeros(0, [("id", "u8"), *columns])
        self._touched: list[Positions] = []

    __setstate__ = restore_attributes

    @property
    def ids(self) -> Ids:
        return self._sorted_ids

    def positions(self, ids: Ids) -> Positions:
        """Where each id's row is, or -1."""
        if len(self._sorted_ids) == 0:
            return np.full(len(ids), -1)
        nearest = np.searchsorted(self._sorted_ids, ids).clip(max=len(self._sorted_ids) - 1)
        return np.where(self._sorted_ids[nearest] == ids, self._sorted_positions[nearest], -1)

    def add(self, ids: Ids, values: Floats) -> None:
        """Add rows for new ids, which are sorted and distinct."""
        start, stop = len(self._sorted_ids), len(self._sorted_ids) + len(ids)
        if stop > len(self._rows):
            self._rows = np.concatenate([self._rows[:start], np.zeros(stop, self._rows.dtype)])
        new = self._rows[start:stop]
        new["id"], new["local"], new["shared"] = ids, values, values
        between = np.searchsorted(self._sorted_ids, ids)
        self._sorted_ids = np.insert(self._sorted_ids, between, ids)
        self._sorted_positions = np.insert(self._sorted_positions, between, np.arange(start, stop))

    def read(self, positions: Positions) -> Floats:
        rows: Floats = self._rows["local"][positions]
        return rows

    def step(self, positions: Positions, grads: Floats, lr: float | None) -> None:
        """One local update, with repeated rows summed."""
        positions, groups = np.unique(positions, return_inverse=True)
        sums = grads[np.argsort(groups)] if len(positions) == len(groups) else None
        if sums is None:
            sums = np.zeros((len(positions), grads.shape[1]), np.float32)
            np.add.at(sums, groups, grads)
        rule = self._rule
        if rule["type"] == "adagrad":
            self._rows["squares"][positions] += sums * sums
            squares = self._rows["squares"][positions] + rule["initial_accumulator_value"]
            sums /= np.sqrt(squares) + max(rule["eps"], 1e-30)
        lr = self.lr if lr is None else lr
        self._rows["local"][positions] += sums if rule["type"] == "sum" else -lr * sums
        self._touched.append(positions)

    def note_keys(self, positions: Positions, keys: Keys) -> None:
        """Keep the keys of rows that were just stepped, until their changes are taken."""
        distinct, groups = np.unique(positions, return_inverse=True)
        self._named += ((distinct, keys.of_groups(groups, len(distinct)).packed()),)

    def set_columns(self, start: int, values: Floats) -> None:
        """As the server will have them, so they have no unsent change."""
        for copy in ("local", "shared"):
            self._rows[copy][:, start : start + len(values)] = values

    def take_deltas(self) -> tuple[Ids, Keys | None, Floats]:
        """Each row's change since the last exchange, which is then marked as sent."""
        positions = np.unique(np.concatenate([np.empty(0, np.intp), *self._touched]))
        keys = None
        if self._named:
            places, parts = zip(*self._named, strict=True)
            groups = positions.searchsorted(np.concatenate(places))
            keys = Keys.concatenate(parts).of_groups(groups, len(positions))
        self._touched, self._named = [], ()
        rows = self._rows[positions]
        self._rows["shared"][positions] = rows["local"]
        return np.ascontiguousarray(rows["id"]), keys, rows["local"] - rows["shared"]

    def receive(self, ids: Ids, values: Floats) -> None:
        """Update the local rows among `ids` from the server's values, keeping unsent changes."""
        positions = self.positions(ids)
        positions, values = positions[positions >= 0], values[positions >= 0]
        unsent = self._rows["local"][positions] - self._rows["shared"][positions]
        self._rows["local"][positions], self._rows["shared"][positions] = values + unsent, values
