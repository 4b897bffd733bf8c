"""Lets objects that release 0.1.0 pickled load, though their private names have changed.

A pickle names each object's module, class and attributes. When you rename one, add it here.
"""

import importlib
import sys
from typing import Any

_MODULES = {
    "_barrier": "_tables.barrier",
    "_batch": "_tables.batch",
    "_dense": "_tables.dense",
    "_errors": "protocol.errors",
    "_global_step": "_tables.global_step",
    "_layout": "protocol.layout",
    "_sparse": "_tables.sparse",
    "_table": "_tables.base",
    "_tensor": "_tables.tensor",
}
# By module: the old name of a class that was there, and its name now.
_CLASSES = {"_session": {"Place": "Membership"}}
_ATTRIBUTES = {
    "places": "memberships",
    "_half": "_half_precision",
    "_keepers": "_supervisors",
    "_sorted_places": "_sorted_positions",
}


def register_old_names() -> None:
    for old, new in _MODULES.items():
        sys.modules[f"{__package__}.{old}"] = importlib.import_module(f".{new}", __package__)
    for name, classes in _CLASSES.items():
        module = importlib.import_module(f".{name}", __package__)
        for old, new in classes.items():
            setattr(module, old, getattr(module, new))


def restore_attributes(self: object, state: dict[str, Any]) -> None:
    """The `__setstate__` of a class whose attributes were renamed."""
    vars(self).update({_ATTRIBUTES.get(name, name): value for name, value in state.items()})
