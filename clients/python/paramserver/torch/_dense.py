"""A model's dense parameters and buffers, as an `Optimizer` keeps them on the server."""

import threading
import warnings
import weakref
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .. import _copies
from .._communicators import Background
from .._tables.dense import DenseTable
from ..protocol.arrays import Floats, first_unfit
from ..protocol.errors import InvalidInput
from ..protocol.wire import Message
from ..transport.io import Blocking
from . import _jobs, _layout, _loads, _rounds
from ._groups import Server
from ._layout import beside, claim, shapes_of
from ._mirrors import Getter, Mirror, Trained, Untrained, digest, restore
from ._opening import Opener
from ._rows import is_sync

# By module: the server, the table, and what its last Optimizer knew to be there.
_earlier: weakref.WeakKeyDictionary[nn.Module, tuple[tuple[str, str], list[dict[str, Tensor]]]]
_earlier = weakref.WeakKeyDictionary()


class Dense:
    def __init__(self, model: nn.Module, server: Server, name: str, config: Message) -> None:
        communicator = server.communicator
        self._model, self._communicator, self._name = model, communicator, name
        self._session = communicator._session
        self._shares_rounds = _rounds.has_other_workers(communicator)
        self._holds_edits = self._shares_rounds and "held_sets" in server._features
        self._opener = Opener(communicator, name, config, self._holds_edits)
        self._lock = threading.Lock()  # Threads may share a model. A load must not seem an edit.
        self._is_prefetched = False
        self._times_edited = 0
        self._thread = threading.current_thread()  # the last to step
        self._noted_epoch, self.has_sent_buffers = "", False
        self.on_new_table: Callable[[DenseTable[Any] | None, DenseTable[Any]], None] | None = None
        self._waiting = _layout.parameters_of(model)  # Those that no table steps yet.
        self.parameters = [get() for get in self._waiting.values()]
        if not self.parameters:
            raise InvalidInput("the model has no dense parameters; leave `dense` out")
        tables = self._describe()
        self.trained = [self._opener.first(tables, self._waiting)]
        self._epoch = self.trained[0].table._epoch  # of the values that the model has
        _layout.open_record(communicator._session, name)
        self.is_first = self.trained[0].offer()
        if self.is_first:  # Any tables beside it are left from a job that was dropped or cleared.
            for description in beside(tables, name, "thawed") + beside(tables, name, "buffers"):
                DenseTable(communicator._session, description).clear()
            tables = self._describe()
        self._adopt(tables, self._waiting)
        self._untrained = self._open_untrained(tables)
        own = [parameter.detach().to("cpu", copy=True) for parameter in self.parameters]
        loaded = [_loads.is_as_loaded(parameter) for parameter in self.parameters]
        synced = self._take_over()
        edits = [edit for each in self._mirrors for edit in each.edits_since(synced or {})]
        self.load_latest()
        restore(edits)
        self.is_same_model = synced is not None
        self.was_trained_here = _jobs.was_trained(communicator._session, name, self._epoch)
        self.has_replaced_a_load = any(
            was_loaded and not torch.equal(before, parameter.cpu())
            for was_loaded, before, parameter in zip(loaded, own, self.parameters, strict=True)
        )
        # Lightning loads the model's state before it makes the optimizer, so these may be needed.
        self.replaced = None if digest(own) == digest(self.parameters) else own

    @property
    def _mirrors(self) -> list[Mirror]:
        return [*self.trained, *self._untrained]

    def before_flush(self, owner: object) -> None:
        is_own = owner is self._communicator or owner is self._session
        if is_own and self._is_idle() and self._queue_edits() and owner is not self._communicator:
            self._flush()

    def before_save(self, url: str) -> None:
        if url != self._session.url or not self._is_idle():
            return
        if self._queue_edits():
            self._flush()
        held = [name for mirror in self._mirrors for name in mirror.held]
        if held and not self._communicator._closed:
            warnings.warn(
                f"this checkpoint lacks the edit of {held[0]}, which the server holds until the "
                "round closes. Save after the next step, or after closing the communicator",
                RuntimeWarning,
                stacklevel=2,
            )

    def before_read(self, url: str, name: str, targets: Iterable[object]) -> None:
        """A read into this very model is meant to undo its edits."""
        if (url, name) == (self._session.url, self._name) and self._is_idle():
            is_other = set(self.parameters).isdisjoint(targets)
            if is_other and self._queue_edits():
                self._flush()

    def after_read(self, url: str, name: str, targets: Iterable[object]) -> None:
        """Such values are no edits. Sent back, they would undo other workers' steps."""
        if (url, name) == (self._session.url, self._name):
            read = set(targets)
            with self._lock:
                for each in self._mirrors:
                    each.note_sent([n for n, get in each.tensors.items() if get() in read])

    def after_load(self, url: str) -> None:
        if url == self._session.url and self._is_idle():
            self.follow_rollback(keep_edits=False)

    def follow_rollback(self, keep_edits: bool = True) -> bool:
        """If a checkpoint was loaded, take its weights and buffers. False if the table is gone."""
        tables = self._describe()
        config = tables.get(self._name, {}).get("config", {})
        if config.get("shapes") != self.trained[0].shapes:
            return False
        if tables[self._name]["stats"]["epoch"] == self._epoch:
            return True
        self._epoch = tables[self._name]["stats"]["epoch"]
        edits = [edit for each in self.trained for edit in each.edits_since(each._synced)]
        for mirror in self._mirrors:
            mirror.held.clear()
            if mirror.table.name in tables:
                mirror.table._epoch = tables[mirror.table.name]["stats"]["epoch"]
        if self._communicator._closed:
            _copies.discard(self)  # It will not step again, and its values are of no use now.
            return False
        # The checkpoint has layers that were thawed after it among the frozen ones.
        newer = [each for each in self.trained if each.table.name not in tables]
        thawed = {name: get for each in newer for name, get in each.tensors.items()}
        for description in beside(tables, self._name, "buffers"):
            if found := claim(description["config"], thawed, Untrained):
                Untrained(DenseTable(self._session, description), found).load_latest()
        for mirror in newer:
            old, shapes = mirror.table, shapes_of(mirror.tensors, Mirror)
            kept = [each["config"] for each in beside(tables, self._name, "thawed")]
            name = next((each["name"] for each in kept if each["shapes"] == shapes), None)
            mirror.table = self._opener.thawed(mirror.tensors, self._epoch, name).table
            if self.on_new_table is not None:
                self.on_new_table(old, mirror.table)
        for mirror in self._adopt(tables, self._waiting):
            if self.on_new_table is not None:
                self.on_new_table(None, mirror.table)
        self._untrained = self._open_untrained(tables)
        if not is_sync(self._communicator):  # This drops what was prefetched.
            Blocking.drive(self._communicator._flush())
        self.load_latest()
        restore(edits if keep_edits else [])
        self._remember()
        return True

    def note_stepped(self) -> None:
        self._thread = threading.current_thread()
        if self.trained[0].table._epoch != self._epoch:
            self.follow_rollback()
            if self.has_sent_buffers and not is_sync(self._communicator):
                warnings.warn(
                    f"table {self._name!r} was loaded during this step, whose buffers may have "
                    "replaced the checkpoint's. Load it again, then call optimizer.refresh()",
                    RuntimeWarning,
                    stacklevel=2,
                )
        if self._noted_epoch != self._epoch:
            self._noted_epoch = self._epoch
            _jobs.note_trained(self._session, self._name, self._epoch)

    def _is_idle(self) -> bool:
        """Another thread may be in the middle of a step, which sends the edits anyway."""
        return self._thread is threading.current_thread() or not self._thread.is_alive()

    def _queue_edits(self) -> bool:
        if not any(mirror.edited() for mirror in self._mirrors) or not self.follow_rollback():
            return False
        self.send_edits()
        return True

    def _flush(self) -> None:
        if not self._communicator._closed:
            self._communicator.flush()

    def _take_over(self) -> dict[str, Tensor] | None:
        """If an earlier Optimizer had this model, give what it last loaded or sent."""
        key = self._session.url, self._name
        for copy in _copies.alive():  # What this one loads would seem an edit to that one.
            if isinstance(copy, Dense) and not set(copy.parameters).isdisjoint(self.parameters):
                _copies.discard(copy)
        _copies.add(self)
        records = (_earlier.get(each) for each in self._modules())
        found = next((each[1] for each in records if each and each[0] == key), None)
        self._remember()
        return (
            None
            if found is None
            else {name: values for each in found for name, values in each.items()}
        )

    def _remember(self) -> None:
        record = (self._session.url, self._name), [each._synced for each in self._mirrors]
        for each in self._modules():
            _earlier[each] = record

    def _modules(self) -> list[nn.Module]:
        return [each for each in self._model.modules() if any(p.numel() for p in each.parameters())]

    def _describe(self) -> dict[str, Message]:
        return _layout.describe(self._session, self._name)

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
                if self._communicator._closed:
                    Blocking.drive(table._run(op))
                elif self._holds_edits:
                    _rounds.queue_for_round(self._communicator, table, op)
                else:
                    Blocking.drive(self._communicator._push(table, op))
            for mirror, names in edits:
                mirror.note_sent(names)
                mirror.held.update(names if self._holds_edits else ())
            self.has_sent_buffers = any(names for _, names in edits[len(self.trained) :])
        edited = [name for _, names in edits[: len(self.trained)] for name in names]
        self._times_edited += bool(edited)
        if edited and self._times_edited == 2 and isinstance(self._communicator, Background):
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
            Blocking.drive(self._communicator._prefetch(mirror.table, mirror.table._pull()))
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
            op = mirror.table._pull()
            values: Floats = Blocking.drive(self._communicator._pull(mirror.table, op))
            with self._lock:
                mirror.load(values)

    def _adopt(self, tables: dict[str, Message], tensors: dict[str, Getter]) -> list[Trained]:
        adopted = self._opener.adopt(tables, tensors)
        self.trained += adopted
        return adopted

    def _train(self, names: Collection[str]) -> list[Trained]:
        if not names:
            return []
        left = {name: self._waiting[name] for name in names}
        parameters = {get() for get in left.values()}
        new = self._adopt(self._describe(), left)
        if left:
            new.append(self._opener.thawed(left, self._epoch))
            self.trained.append(new[-1])
        for name in names:
            del self._waiting[name]
        for mirror in self._untrained:
            mirror.tensors = {
                n: get for n, get in mirror.tensors.items() if get() not in parameters
            }
        self._load(new)
        self._remember()
        return new

    def _open_untrained(self, tables: dict[str, Message]) -> list[Untrained]:
        tensors = self._waiting | _layout.buffers_of(self._model)
        return self._opener.untrained(tables, tensors, self._epoch)


def _is_thawed(parameter: Tensor) -> bool:
    return parameter.requires_grad or parameter.grad is not None
