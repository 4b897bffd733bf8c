"""Carries what is set in `param_groups` to the tables: the rate, and the optimizer's options."""

import warnings
from collections.abc import Sequence
from functools import cached_property
from typing import Any

from .._communicators import Background, Communicator, Geo
from .._communicators.base import Handle
from .._tables.operation import lr_field
from ..protocol.errors import InvalidInput
from ..protocol.wire import Message
from ..transport.io import Blocking

# Other keys are labels, schedulers' notes, or choices of kernel, which change no result.
_TORCH_OPTIONS = {"weight_decay", "momentum", "dampening", "nesterov", "betas", "eps", "amsgrad"}
_TORCH_OPTIONS |= {"maximize", "lr_decay", "initial_accumulator_value", "decoupled_weight_decay"}
_TORCH_OPTIONS |= {"alpha", "centered", "rho", "momentum_decay", "lambd", "etas", "step_sizes"}


class Server:
    """The communicator, and the fields that a push may have there."""

    def __init__(self, communicator: Communicator[Any]) -> None:
        self.communicator = communicator
        self._has_warned = False

    @cached_property
    def _features(self) -> frozenset[str]:
        if isinstance(self.communicator, Geo):
            return frozenset()
        return Blocking.drive(self.communicator._session.features())

    def new_group(self, table: Handle) -> dict[str, Any]:
        """`lr` over `table_lr` is what the table's present rate is multiplied by."""
        lr = self.communicator._rate(table)
        return {"lr": lr, "table": table.name, "table_lr": lr, **self.options(table)}

    def options(self, table: Handle) -> dict[str, Any]:
        rule = {} if isinstance(self.communicator, Geo) else table.config["optimizer"]
        return {name: _plain(value) for name, value in rule.items() if name not in ("type", "lr")}

    def rate_fields(self, group: dict[str, Any]) -> Message:
        lr, base = float(group["lr"]), group["table_lr"]
        if lr == base:
            return {}
        fields = lr_field(lr)
        return {"lr_scale": lr / base} if base and "lr_scale" in self._features else fields

    def skip_fields(self, table: Handle, idle: list[str]) -> Message:
        """A parameter without a gradient stays as it is. To many rules, zeros would do as well."""
        rule = table.config["optimizer"]
        if not idle or not (has_momentum(rule) or rule.get("weight_decay")):
            return {}
        if "skip" in self._features:
            return {"skip": idle}
        if not self._has_warned:
            self._has_warned = True
            warnings.warn(
                f"{idle[0]} is frozen or unused, but momentum or decay still moves it, since this "
                "server can only step a whole table. Upgrade the server",
                RuntimeWarning,
                stacklevel=2,
            )
        return {}


class Group:
    """The tables of one entry of `param_groups`, and the options that they were last given."""

    def __init__(self, server: Server, tables: Sequence[Handle], size: int) -> None:
        self._server, self.tables, self.size = server, list(tables), size
        self._options = server.options(tables[0])
        self._changed: dict[str, Any] = {}
        self._checked: dict[str, Any] = {}

    def add(self, table: Handle) -> None:
        self._patch([table], self._changed)
        self.tables.append(table)

    def apply(self, group: dict[str, Any]) -> None:
        """Patch the tables with the options that have changed since the last call."""
        if len(group["params"]) != self.size:
            raise InvalidInput(
                "the params of a group cannot be edited; use requires_grad_() or add_param_group()"
            )
        self._checked["lr"] = group["lr"]
        if len(group) == len(self._checked) and all(
            self._checked.get(name) is value for name, value in group.items()
        ):
            return
        given = {
            n: _plain(v) for n, v in group.items() if n in _TORCH_OPTIONS or n in self._options
        }
        changes = {n: value for n, value in given.items() if value != self._options.get(n, 0)}
        self._patch(self.tables, changes)
        self._options |= changes
        self._changed |= changes
        self._checked = dict(group)

    def _patch(self, tables: Sequence[Handle], changes: dict[str, Any]) -> None:
        if not changes:
            return
        remedy = "Set it in the table's own optimizer, or give the scheduler cycle_momentum=False"
        if unknown := sorted(changes.keys() - self._options.keys()):
            raise InvalidInput(f"table {tables[0].name!r} cannot be given {unknown[0]}. {remedy}")
        if isinstance(self._server.communicator, Background):
            self._server.communicator.flush()  # Earlier steps are for the earlier options.
        for table in tables:
            try:
                table.update(optimizer=changes)
            except InvalidInput as error:
                detail = f"param_groups changes {', '.join(changes)}, but {error}. {remedy}"
                raise InvalidInput(detail, error.problem) from None


def has_momentum(rule: Message) -> bool:
    """Whether zeros as a gradient may change the weights or the state."""
    is_plain = rule["type"] in ("sum", "sgd", "adagrad")
    return not is_plain or bool(rule.get("momentum"))


def _plain(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return tuple(map(_plain, value))
    return value.item() if hasattr(value, "item") else value
