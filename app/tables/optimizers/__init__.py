"""Update rules. Other packages add theirs by the entry point group `paramserver.optimizers`."""

from importlib.metadata import entry_points

from . import adagrad, adam, ftrl, paddle, sgd  # noqa: F401 (importing them registers their rules)
from .base import OPTIMIZERS, Optimizer, Slot, State

__all__ = ["OPTIMIZERS", "Optimizer", "Slot", "State"]

for _entry in entry_points(group="paramserver.optimizers"):
    OPTIMIZERS.register(_entry.load())
