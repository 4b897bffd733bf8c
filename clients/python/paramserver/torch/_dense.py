"""A model's dense parameters and buffers, as an `Optimizer` keeps them on the server."""

import threading
import warnings
from collections.abc import Collection, Iterable, Sequence
from typing import Any

import numpy as np
import torch
import xxhash
from torch import Tensor, nn

from .._communicators import Background
from .._communicators.modes import open_in_mode
from .._tables.base import Operation
from .._tables.dense import DenseTable
from ..protocol.arrays import Floats, first_unfit
from ..protocol.errors import InvalidInput
from ..protocol.wire import Message
from ..transport.io import Blocking
from . import _layout, _loads, _rounds
from ._groups import Server
from ._layout import beside, claim, name_beside, shapes_of
from ._mirrors import Getter, Mirror, Untrained, flat

# Beyond so many values, buffers and frozen parameters stay in the model alone, the largest first.
_MAX_UNTRAINED = 2**24


class Trained(Mirror):
    """Parameters that the table's optimizer steps."""

    group = 0  # in `param_groups`

    @property
    def parameters(self) -> list[Tensor]:
        return [get() for get in self.tensors.values()]

    def push(self) -> tuple[Operation[None] | None, list[str]]:
        """The gradient, and the entries that have none."""
        grads = {name: get().grad for name, get in self.tensors.items()}
        idle = [name for name in self._spans if grads.get(name) is None]
        if len(idle) == len(self._spans):
            return None, idle
        values = np.zeros(self.table.size, np.float32) if idle else np.empty(self.table.size, "f4")
        for name, grad in grads.items():
            if grad is not None:
                values[self._spans[name]] = flat(grad)
        return self.table._push(values), idle


class Dense:
    def __init__(self, model: nn.Module, server: Server, name: str, config: Message) -> None:
        relay = server.relay
        self._model, self._relay, self._name, self._config = model, relay, name, config
        self._shares_rounds = _rounds.has_other_workers(relay)
        self._holds_edits = self._shares_rounds and "held_sets" in server._features
        self._lock = threading.Lock()  # Threads may share a model. A load must not seem an edit.
        self._is_prefetched = False
        self._times_edited = 0
        self._waiting = _layout.parameters_of(model)  # Those that no table steps yet.
        self.parameters = [get() for get in self._waiting.values()]
        if not self.parameters:
            raise InvalidInput("the model has no dense parameters; leave `dense` out")
        tables = _layout.describe(relay._session)
        self.trained = [self._open_first(tables)]
        self.is_first = self.trained[0].offer()
        if self.is_first:  # Any tables beside it are left from a job that was dropped or cleared.
            for description in beside(tables, name, "thawed") + beside(tables, name, "buffers"):
                DenseTable(relay._session, description).clear()
            tables = _layout.describe(relay._session)
        self._adopt(tables, self._waiting)
        self._untrained = self._open_untrained(tables)
        own = [parameter.detach().to("cpu", copy=True) for parameter in self.parameters]
        loaded = [_loads.is_as_loaded(parameter) for parameter in self.parameters]
        self.load_latest()
        self.has_replaced_a_load = any(
            was_loaded and not torch.equal(before, parameter.cpu())
            for was_loaded, before, parameter in zip(loaded, own, self.parameters, strict=True)
        )
        # Lightning loads the model's state before it makes the optimizer, so these may be needed.
        self.replaced = None if digest(own) == digest(self.parameters) else own

    def thaw(self) -> list[Trained]:
        """Open tables for the parameters that have begun to train, and return those."""
        waiting = self._waiting
        return self._train([name for name in waiting if _is_thawed(waiting[name]())])

    def add_group(self, parameters: Sequence[Tensor], group: int) -> list[Trained]:
        """Give these parameters tables that have no others, and return those."""
        wanted = set(parameters)
        own = [mirror for mirror in self.trained if not wanted.isdisjoint(mirror.parameters)]
        for mirror in own:
            if mirror is self.trained[0] or mirror.group or not wanted >= set(mirror.parameters):
                raise InvalidInput(
                    f"table {mirror.table.name!r} already steps one of these parameters. For a "
                    "layer with a rate of its own, freeze it until the Optimizer is made"
                )
        names: dict[Tensor, str] = {
            parameter: name for name, parameter in self._model.named_parameters()
        }
        known = set(self.parameters)
        for parameter in (each for each in parameters if each not in known):
            self._waiting[names.get(parameter, f"added.{len(self.parameters)}")] = _layout.constant(
                parameter
            )
            self.parameters.append(parameter)
        own += self._train([name for name, get in self._waiting.items() if get() in wanted])
        for mirror in own:
            mirror.group = group
        return own

    def send_edits(self) -> bool:
        """Queue what the model has changed by itself. Returns whether that includes weights."""
        with self._lock:
            edits = [(each, each.edited()) for each in (*self.trained, *self._untrained)]
            assigns = [(each.table, op) for each, names in edits for op in each.assigns(names)]
            for table, op in assigns:
                if first_unfit(op.fields["values"]) is not None:
                    raise InvalidInput(
                        f"a weight of table {table.name!r} was set to NaN or to too large a "
                        "number, so the step was dropped. Set it to another"
                    )
            for table, op in assigns:
                if self._holds_edits:
                    _rounds.queue_for_round(self._relay, table, op)
                else:
                    Blocking.drive(self._relay._push(table, op))
            for mirror, names in edits:
                mirror.note_sent(names)
                mirror.held.update(names if self._holds_edits else ())
        edited = [name for _, names in edits[: len(self.trained)] for name in names]
        self._times_edited += bool(edited)
        if edited and self._times_edited == 2 and isinstance(self._relay, Background):
            warnings.warn(
                f"{edited[0]} is edited between steps again. In async mode each edit overwrites "
                "what other workers have added meanwhile. Use sync mode, or to clamp weights, the "
                "optimizer's weight_bounds",
                RuntimeWarning,
                stacklevel=2,
            )
        if edited and self._times_edited == 1 and self._shares_rounds and not self._holds_edits:
            warnings.warn(
                f"{edited[0]} was edited, and this server applies that at once. A slower worker "
                "may see it and repeat it, so `w *= 0.5` may count twice. Upgrade the server, or "
                "make only edits that may be repeated, such as clamping",
                RuntimeWarning,
                stacklevel=2,
            )
        return bool(edited)

    def note_round_closed(self) -> None:
        with self._lock:
            for mirror in (*self.trained, *self._untrained):
                mirror.held.clear()

    def prefetch(self) -> None:
        for mirror in self.trained:
            Blocking.drive(self._relay._prefetch(mirror.table, mirror.table._pull()))
        self._is_prefetched = True

    def load_prefetched(self, or_pull: bool = False) -> None:
        if self._is_prefetched or or_pull:
            self._is_prefetched = False
            self._load(self.trained)

    def load_latest(self) -> None:
        """Call it after a flush, which drops what was prefetched."""
        self._is_prefetched = False
        self._load(self.trained)
        with self._lock:
            for mirror in self._untrained:
                mirror.load_latest()

    def synced_digest(self) -> str:
        """Of the weights that the server last had, as far as this worker knows."""
        return digest(
            mirror._synced[name] for mirror in self.trained[:1] for name in mirror.tensors
        )

    def _load(self, mirrors: Sequence[Trained]) -> None:
        for mirror in mirrors:
            values: Floats = Blocking.drive(self._relay._pull(mirror.table, mirror.table._pull()))
            with self._lock:
                mirror.load(values)

    def _open_first(self, tables: dict[str, Message]) -> Trained:
        """An earlier run of this job may have begun with other layers frozen. Its table stands."""
        if self._name in tables:
            config, left = tables[self._name]["config"], dict(self._waiting)
            found, rest = claim(config, left, Mirror), dict(left)
            for role in ("thawed", "buffers"):
                for description in beside(tables, self._name, role):
                    claim(description["config"], rest, Mirror)
            is_whole = found and len(found) == len(config["shapes"])
            if is_whole and not any(get().requires_grad for get in rest.values()):
                self._waiting = left
                return self._open(self._name, config["shapes"], found)
        names = [name for name, get in self._waiting.items() if get().requires_grad]
        own = {name: self._waiting.pop(name) for name in names or list(self._waiting)}
        return self._open(self._name, shapes_of(own, Mirror), own)

    def _open(self, name: str, shapes: list[Message], tensors: dict[str, Getter]) -> Trained:
        config = {"shapes": shapes, **self._config}
        if self._holds_edits:
            return Trained(_rounds.open_table(self._relay, name, config), tensors)
        return Trained(self._relay.dense_table(name, **config).table, tensors)

    def _adopt(self, tables: dict[str, Message], tensors: dict[str, Getter]) -> list[Trained]:
        """Open the tables that some worker has made for these already, and take them out."""
        adopted = []
        for config in (each["config"] for each in beside(tables, self._name, "thawed")):
            left = dict(tensors)
            found = claim(config, left, Mirror)
            if len(found) == len(config["shapes"]):
                adopted.append(self._open(config["name"], config["shapes"], found))
                adopted[-1].offer()
                for name in tensors.keys() - left.keys():
                    del tensors[name]
        self.trained += adopted
        return adopted

    def _train(self, names: Collection[str]) -> list[Trained]:
        if not names:
            return []
        left = {name: self._waiting[name] for name in names}
        parameters = {get() for get in left.values()}
        new = self._adopt(_layout.describe(self._relay._session), left)
        if left:
            shapes = shapes_of(left, Mirror)
            new.append(self._open(name_beside(self._name, "thawed", shapes), shapes, left))
            new[-1].offer()
            self.trained.append(new[-1])
        for name in names:
            del self._waiting[name]
        for mirror in self._untrained:
            mirror.tensors = {
                n: get for n, get in mirror.tensors.items() if get() not in parameters
            }
        self._load(new)
        return new

    def _open_untrained(self, tables: dict[str, Message]) -> list[Untrained]:
        left = self._waiting | _layout.buffers_of(self._model)
        mirrors, room = [], _MAX_UNTRAINED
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
            name = name_beside(self._name, "buffers", shapes)
            mirrors.append(Untrained(self._buffers(name, shapes), left))
        for mirror in mirrors:
            mirror.offer()
        return mirrors

    def _buffers(self, name: str, shapes: list[Message]) -> DenseTable[Any]:
        session, config = self._relay._session, {"shapes": shapes, "optimizer": {"type": "sum"}}
        if self._holds_edits:
            return _rounds.open_table(self._relay, name, config)
        return DenseTable(session, Blocking.drive(open_in_mode(session, name, "dense", config)))


def _is_thawed(parameter: Tensor) -> bool:
    return parameter.requires_grad or parameter.grad is not None


def digest(tensors: Iterable[Tensor]) -> str:
    hasher = xxhash.xxh64()
    for tensor in tensors:
        hasher.update(flat(tensor).tobytes())
    return hasher.hexdigest()
