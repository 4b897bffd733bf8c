"""Opening the tables that hold a model's dense tensors. `_layout.py` says which there are."""

from typing import Any

from .._communicators import Communicator
from .._communicators.modes import open_in_mode
from .._tables.dense import DenseTable
from ..protocol.errors import Conflict
from ..protocol.wire import Message
from ..transport.io import Blocking
from . import _rounds
from ._layout import add_to_record, beside, claim, name_beside, shapes_of
from ._mirrors import Getter, Mirror, Trained, Untrained

Tables = dict[str, Message]  # the server's descriptions, by name
Tensors = dict[str, Getter]

# Beyond so many values, buffers and frozen parameters stay in the model alone, the largest first.
_MAX_UNTRAINED = 2**24


class Opener:
    def __init__(
        self, communicator: Communicator[Any], name: str, config: Message, holds_edits: bool
    ) -> None:
        self._communicator, self._name = communicator, name
        self._config, self._holds_edits = config, holds_edits

    def first(self, tables: Tables, waiting: Tensors) -> Trained:
        """Open the main table, and take its parameters out of `waiting`.

        An earlier run of this job may have begun with other layers frozen. Its table stands.
        """
        if self._name in tables and (mirror := self._existing(tables, waiting)):
            return mirror
        names = [name for name, get in waiting.items() if get().requires_grad]
        own = {name: waiting.pop(name) for name in names or list(waiting)}
        return self._trained(self._name, shapes_of(own, Mirror), own)

    def adopt(self, tables: Tables, tensors: Tensors) -> list[Trained]:
        """Open the tables that some worker has made for these already, and take them out."""
        adopted = []
        for config in (each["config"] for each in beside(tables, self._name, "thawed")):
            left = dict(tensors)
            found = claim(config, left, Mirror)
            if len(found) == len(config["shapes"]):
                adopted.append(self._trained(config["name"], config["shapes"], found))
                adopted[-1].offer()
                for name in tensors.keys() - left.keys():
                    del tensors[name]
        return adopted

    def thawed(self, tensors: Tensors, epoch: str, name: str | None = None) -> Trained:
        shapes = shapes_of(tensors, Mirror)
        name = name or name_beside(self._name, "thawed", shapes, epoch)
        self._offer(mirror := self._trained(name, shapes, tensors))
        return mirror

    def untrained(self, tables: Tables, tensors: Tensors, epoch: str) -> list[Untrained]:
        left, mirrors, room = dict(tensors), [], _MAX_UNTRAINED
        for description in beside(tables, self._name, "buffers"):
            if found := claim(description["config"], left, Untrained):
                config = description["config"]
                mirrors.append(Untrained(self._buffers(config["name"], config["shapes"]), found))
                room -= mirrors[-1].table.size
        for name in sorted(left, key=lambda name: left[name]().numel()):
            if (room := room - left[name]().numel()) < 0:
                del left[name]
        if left:
            shapes = shapes_of(left, Untrained)
            name = name_beside(self._name, "buffers", shapes, epoch)
            mirrors.append(Untrained(self._buffers(name, shapes), left))
        for mirror in mirrors:
            self._offer(mirror)
        return mirrors

    def _existing(self, tables: Tables, waiting: Tensors) -> Trained | None:
        """None if the model's layers are not the table's, and may not change them."""
        config, left = tables[self._name]["config"], dict(waiting)
        found, rest = claim(config, left, Mirror), dict(left)
        for role in ("thawed", "buffers"):
            for description in beside(tables, self._name, role):
                claim(description["config"], rest, Mirror)
        new = {name: get for name, get in rest.items() if get().requires_grad}
        if self._config.get("on_change") != "update":
            if not found or new or len(found) < len(config["shapes"]):
                return None
        elif not found:
            detail = (
                f"table {self._name!r} has none of this model's layers, so an update would keep "
                "nothing of it. Give the Optimizer another name=, or drop the table"
            )
            raise Conflict(detail, {"status": 409, "code": "config_conflict", "field": "shapes"})
        for name in waiting.keys() - (left.keys() - new.keys()):
            del waiting[name]
        kept = [entry for entry in config["shapes"] if entry["name"] in found]
        return self._trained(self._name, kept + shapes_of(new, Mirror), found | new)

    def _trained(self, name: str, shapes: list[Message], tensors: Tensors) -> Trained:
        config = {"shapes": shapes, **self._config}
        if self._holds_edits:
            table = _rounds.open_table(self._communicator, name, config)
        else:
            table = self._communicator.dense_table(name, **config).table
        if table.config.get("frozen"):
            for get in tensors.values():
                get().requires_grad_(False)
                get().grad = None
        return Trained(table, tensors)

    def _buffers(self, name: str, shapes: list[Message]) -> DenseTable[Any]:
        session = self._communicator._session
        config = {"shapes": shapes, "optimizer": {"type": "sum"}}
        if self._holds_edits:
            return _rounds.open_table(self._communicator, name, config)
        return DenseTable(session, Blocking.drive(open_in_mode(session, name, "dense", config)))

    def _offer(self, mirror: Mirror) -> None:
        mirror.offer()
        add_to_record(mirror.table, self._name)
