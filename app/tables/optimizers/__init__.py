"""Update rules. Other packages add theirs by the entry point group `paramserver.optimizers`."""

import functools
from importlib.metadata import entry_points

from . import adagrad, adam, ftrl, paddle, sgd  # noqa: F401 (importing them registers their rules)
from .base import OPTIMIZERS, Optimizer, Slot, State

__all__ = ["OPTIMIZERS", "Optimizer", "Slot", "State", "load_plugins"]


@functools.cache
def load_plugins() -> None:
    """Not done at import, since a plugin's own module imports this one."""
    for entry in entry_points(group="paramserver.optimizers"):
        OPTIMIZERS.register(entry.load())
