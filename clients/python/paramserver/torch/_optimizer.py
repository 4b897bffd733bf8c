"""An optimizer whose arithmetic runs on the server."""

import functools
import math
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from .._client import Client
from .._communicators import Background, Communicator
from .._communicators.base import Handle
from .._tables.catalog import OnChange
from .._tables.operation import Operation
from .._types import CheckpointInfo
from ..protocol.errors import InvalidInput
from . import _ddp, _loads, _stepping
from ._dense import Dense
from ._groups import Group, Server, has_momentum
from ._jobs import DEFAULT_NAME, check_job
from ._mirrors import digest
from ._module import Lookup, join
from ._placeholder import table_of
from ._rows import Rows, is_sync

_loads.watch()


_AFRESH = "To start afresh, give the Optimizer another name=, and the model new sparse tables"


class _State(defaultdict[Tensor, Any]):
    """Empty, since the tables have the state."""

    def clear(self) -> None:
        detail = f"the optimizer's state is on the server, and is not cleared. {_AFRESH}"
        warnings.warn(detail, RuntimeWarning, stacklevel=2)

    def __reduce__(self) -> tuple[Any, ...]:
        return defaultdict, (dict,)


class Optimizer(torch.optim.Optimizer):
    """Steps all of a model's tables in one request, and keeps its dense parameters on the server.

    `param_groups` has the dense parameters first, then a group for each table. Schedulers may
    change their `lr` and options, and `GradScaler` and clipping find every gradient in them.

    Example:
        ```python
        import torch
        from paramserver.torch import Embedding, Optimizer

        items = client.sparse_table("items", dim=16, optimizer={"type": "adagrad", "lr": 0.05})
        model = torch.nn.Sequential(Embedding(items), torch.nn.Linear(16, 1))
        optimizer = Optimizer(model, client, dense={"type": "adam", "lr": 1e-3})

        model(torch.tensor([1, 2])).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        ```
    """

    _rows: tuple[Rows, ...] = ()
    _groups: list[Group] | None = None  # A copy of this optimizer has none.

    def __init__(
        self,
        model: nn.Module,
        server: Client | Communicator[Any],
        dense: Mapping[str, Any] | None = None,
        *,
        name: str = "dense",
        on_change: OnChange = "error",
        **config: Any,
    ) -> None:
        """The first worker's initial weights are kept, and every worker starts from those.

        Args:
            model: The model itself, not its parameters.
            server: The client or the communicator that the model's tables came from.
            dense: The optimizer of the dense parameters, such as `{"type": "adam"}`. With None they
                are left to an optimizer of your own, as under `DistributedDataParallel`.
            name: The name of the dense parameters' table.
            on_change: What to do if that table was declared otherwise. `"update"` changes its
                config, adds the model's new layers, and removes those that the model lacks.
            **config: More of that table's config.

        Raises:
            InvalidInput: The model has no table, and there is no `dense`.
            Conflict: The dense table has other layers or another config.
        """
        if not isinstance(model, nn.Module):
            raise InvalidInput("give Optimizer the model itself, not its parameters")
        communicator = (
            server if isinstance(server, Communicator) else server.communicator("half-async")
        )
        modules = [module for module in model.modules() if isinstance(module, Lookup)]
        self._model, self._communicator, self._server = model, communicator, Server(communicator)
        self._rows = tuple(join(modules, communicator))
        parts: list[tuple[list[Handle], list[Tensor]]] = []
        self._dense = None
        if dense is not None:
            config = {"optimizer": dict(dense), "on_change": on_change, **config}
            self._dense = Dense(model, self._server, name, config)
            is_new_model = on_change == "error" and not self._dense.is_same_model
            parts.append(([each.table for each in self._dense.trained], [*self._dense.parameters]))
            if name == DEFAULT_NAME:
                names = [rows.table.name for rows in self._rows]
                check_job(communicator._session, names, self._dense.is_first)
            if self._dense.has_replaced_a_load:
                warnings.warn(
                    f"the weights of table {name!r} replace those that the model has loaded. To "
                    "keep the loaded ones, call load_state_dict() after making the Optimizer, or "
                    "load the optimizer's state dict too",
                    RuntimeWarning,
                    stacklevel=2,
                )
            elif self._dense.was_trained_here and is_new_model:
                warnings.warn(
                    f"this new model goes on from the weights that an earlier Optimizer trained in "
                    f"table {name!r}. {_AFRESH}. To resume, use a new client",
                    RuntimeWarning,
                    stacklevel=2,
                )
        parts += [([rows.table], [rows.gradient.holder]) for rows in self._rows]
        if not parts:
            raise InvalidInput("the model has no table; give `dense` to keep its parameters in one")
        groups = [{"params": each, **self._server.new_group(tables[0])} for tables, each in parts]
        # Schedulers look here for whether every group has a momentum to cycle.
        shared = {n: groups[0][n] for n in ("momentum", "betas") if all(n in g for g in groups)}
        super().__init__(groups, {"lr": groups[0]["lr"], **shared})
        self._groups = [Group(self._server, tables, len(each)) for tables, each in parts]
        self.state = self._own_state = _State(dict)
        self._row_epochs = [rows.table._epoch for rows in self._rows]
        self._expects_no_state = False
        if self._dense is not None:
            self._dense.on_new_table = functools.partial(_replace_table, self._groups)
            self._expects_no_state = self._dense.is_same_model and self._dense.was_trained_here
            self._expects_no_state &= on_change == "error"
        self._has_all = dense is not None or not self._others()
        for rows in self._rows:
            rows.has_optimizer, rows.gradient.is_public = True, self._has_all
        # GradScaler then calls `step` after an overflow too, which lets it end the round, and drop
        # rows that no `zero_grad` may reach. Lightning will not clip for such an optimizer.
        is_awaited = is_sync(communicator) or getattr(communicator, "_threads", 1) > 1
        self._step_supports_amp_scaling = is_awaited or dense is None

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        """The group of the dense parameters, if there is `dense`, then one for each table."""
        for rows in self._rows:
            rows.gradient.drop_if_zeroed()
        groups: list[dict[str, Any]] = vars(self)["param_groups"]
        return groups

    @param_groups.setter
    def param_groups(self, groups: list[dict[str, Any]]) -> None:
        vars(self)["param_groups"] = groups

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Send every gradient, end the communicator's step, and load the new dense weights.

        In async mode those weights are up to a step old.

        Args:
            closure: A function that computes the loss and calls `backward`. It is called once.

        Returns:
            What `closure` returned, or None.

        Raises:
            InvalidInput: A gradient is not finite. No table has changed.
            BarrierTimeout: In sync mode, some workers did not arrive in time.
        """
        if self._groups is None:
            raise InvalidInput("a copy of an Optimizer cannot step; make one for the copied model")
        loss = None if closure is None else torch.enable_grad()(closure)()
        self._communicator._check()
        if self._expects_no_state or self.state is not self._own_state:
            self._warn_of_kept_state(self._groups)
        # The look-ups may have met a rollback. Then the buffers here must not be sent.
        epochs = [rows.table._epoch for rows in self._rows]
        if self._dense is not None and epochs != self._row_epochs:
            self._row_epochs = epochs
            self._dense.follow_rollback()
        for mirror in self._dense.thaw() if self._dense else ():
            self._groups[0].add(mirror.table)
        groups = self.param_groups
        if len(groups) != len(self._groups):
            raise InvalidInput("param_groups cannot be added to by hand; use add_param_group()")
        for own, group in zip(self._groups, groups, strict=True):
            own.apply(group)
        pushes = list(self._take_pushes(groups)) if self._unscale() else []
        if fault := _stepping.first_fault(pushes):
            raise fault
        self._exchange(pushes)
        if self._dense is not None:
            self._dense.note_stepped()
        return loss

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Drop the gradients of the dense parameters that it steps, and of every table's rows."""
        for rows in self._rows:
            rows.gradient.discard()
        super().zero_grad(set_to_none)

    def clip_grad_norm_(self, max_norm: float, norm_type: float = 2.0) -> Tensor:
        """Clip the gradients of the dense parameters and of all rows, by their joint norm.

        Under `DistributedDataParallel` every rank must call it, and all get the same norm.

        Args:
            max_norm: The norm to scale the gradients down to, if theirs is larger.
            norm_type: The p of the p-norm.

        Returns:
            The norm before clipping.
        """
        others = self._others() if self._dense is None else []
        tensors = [*others, *(p for group in self.param_groups for p in group["params"])]
        tensors = [each for each in tensors if each.grad is not None and each.grad.numel()]
        if not others or (ranks := _ddp.ranks_of(self._model)) is None:
            return nn.utils.clip_grad_norm_(tensors, max_norm, norm_type)
        grads = [each.grad for each in others if each.grad is not None]
        grads += [_ddp.mean_gradient(r.gradient, r.table.dim, others[0], ranks) for r in self._rows]
        norms = [torch.linalg.vector_norm(g.float(), norm_type) for g in grads if g.numel()]
        norm: Tensor = torch.linalg.vector_norm(torch.tensor([0.0, *norms]), norm_type)
        _multiply(tensors, (max_norm / (norm + 1e-6)).clamp(max=1).item())
        return norm

    def refresh(self) -> None:
        """Send all that is queued, and load the latest weights, as before an evaluation."""
        if self._dense is not None:
            self._dense.follow_rollback()
            self._dense.send_edits()
        self._communicator.flush()
        if self._dense is not None:
            self._dense.load_latest()

    def checkpoint(self, name: str, *, meta: Any = None, **options: Any) -> CheckpointInfo:
        """Save a checkpoint together with the other workers. Call it after `step`.

        It takes the arguments of `Communicator.checkpoint`. The checkpoint has the model's tables,
        dense weights and buffers. Rates that a scheduler has set are in `state_dict`.
        """
        self._communicator._session.own_tables.update(rows.table.name for rows in self._rows)
        saved: CheckpointInfo = self._communicator.checkpoint(name, meta=meta, **options)
        return saved

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Start training dense parameters that are new, or were frozen when the job began.

        They get a table of their own on the server.

        Args:
            param_group: `params`, and any options of their own, such as `lr`.

        Raises:
            InvalidInput: The optimizer has no `dense`, or the group has an embedding's weight.
        """
        if self._groups is None:
            super().add_param_group(param_group)
            return
        if self._dense is None:
            raise InvalidInput("without `dense`, add the group to your own torch optimizer")
        given = param_group["params"]
        given = [given] if isinstance(given, Tensor) else given
        given = [each[1] if isinstance(each, tuple) else each for each in given]
        parameters = [each for each in given if table_of(each) is None and each.numel()]
        if len(parameters) < len(given) or not parameters:
            raise InvalidInput(
                "a new group takes dense parameters only. Each of the model's tables has a group "
                "already; for a table that is new to the model, make a new Optimizer"
            )
        groups, moved = self.param_groups, set(parameters)
        tables = [each.table for each in self._dense.add_group(parameters, len(groups))]
        groups[0]["params"] = [each for each in groups[0]["params"] if each not in moved]
        self._groups[0].size = len(groups[0]["params"])
        self._groups[0].tables = [each for each in self._groups[0].tables if each not in tables]
        own = self._server.new_group(tables[0]) | param_group | {"params": parameters}
        super().add_param_group(own)
        self._groups.append(Group(self._server, tables, len(parameters)))

    def state_dict(self) -> dict[str, Any]:
        """Return the groups' rates and options.

        State such as momentum is not in it. That is on the server, so save a checkpoint too.
        """
        state = super().state_dict()
        if self._groups is not None and self._dense is not None:
            weights = {
                "model": digest(self._dense.parameters),
                "table": self._dense.synced_digest(),
            }
            state["param_groups"][0]["weights"] = weights
        return state

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Restore the groups' rates and options. Load the server's checkpoint first.

        It warns if the dense table's optimizer state is not that of the saved step.

        Raises:
            InvalidInput: The state is that of a torch optimizer, or has other groups.
        """
        saved, groups = [dict(each) for each in state_dict["param_groups"]], self.param_groups
        if len(saved) != len(groups) or not all("table" in each for each in saved):
            raise InvalidInput(
                "this is the state of another optimizer: one of torch's, or one with other groups. "
                "Add the same groups first; or load only the model's state, and start this afresh"
            )
        weights = saved[0].pop("weights", None)
        merged = [
            group | each | {"params": list(range(len(group["params"]))), "table": group["table"]}
            for group, each in zip(groups, saved, strict=True)
        ]
        super().load_state_dict(state_dict | {"param_groups": merged})
        self.state = self._own_state = _State(dict)
        self._expects_no_state = False
        if weights is not None and self._dense is not None:
            self._resume(self._dense, weights)

    def _resume(self, dense: Dense, saved: Mapping[str, str]) -> None:
        if dense.replaced and digest(dense.replaced) == saved["model"]:
            with torch.no_grad():
                for parameter, values in zip(dense.parameters, dense.replaced, strict=False):
                    parameter.copy_(values)
        dense.follow_rollback()
        table = dense.trained[0].table
        if _has_state(table) and dense.synced_digest() != saved["table"]:
            warnings.warn(
                f"the optimizer's state is not restored: it is in table {table.name!r}, which has "
                "changed since this was saved. First load a checkpoint of the same step on the "
                "server, with client.load_checkpoint()",
                RuntimeWarning,
                stacklevel=3,
            )

    def _warn_of_kept_state(self, groups: list[Group]) -> None:
        """Not before the step, since a state dict may yet be loaded."""
        self.state, self._expects_no_state = self._own_state, False
        if kept := [table.name for own in groups for table in own.tables if _has_state(table)]:
            warnings.warn(
                f"table {kept[0]!r} keeps the optimizer's state of the earlier steps, such as "
                f"momentum. {_AFRESH}. To go on, load the earlier optimizer's state dict",
                RuntimeWarning,
                stacklevel=2,
            )

    def _others(self) -> list[Tensor]:
        return [parameter for parameter in self._model.parameters() if parameter.numel()]

    def _unscale(self) -> bool:
        """Do what GradScaler leaves to us. False if the step overflowed, and is to be skipped."""
        if (found_inf := getattr(self, "found_inf", None)) is None:
            return True
        overflowed = bool(found_inf)
        if not self._has_all and _ddp.ranks_of(self._model) is not None:
            # The averaged gradient tells every rank of an overflow on any of them.
            norms = (p.grad.abs().max() for p in self._others() if p.grad is not None)
            anywhere = not all(map(math.isfinite, norms))
            if overflowed and not anywhere:
                warnings.warn(
                    "only this rank's rows overflowed, so its GradScaler will now differ from the "
                    "other ranks'. After update(), give all ranks the least of their scales",
                    RuntimeWarning,
                    stacklevel=2,
                )
            overflowed |= anywhere
        if overflowed:
            for rows in self._rows:
                rows.gradient.discard()
        elif (scale := getattr(self, "grad_scale", None)) is not None:
            _multiply([p for group in self.param_groups for p in group["params"]], 1 / float(scale))
        return not overflowed

    def _take_pushes(
        self, groups: list[dict[str, Any]]
    ) -> Iterator[tuple[Handle, Operation[None]]]:
        rates = [self._server.rate_fields(group) for group in groups]
        for mirror in self._dense.trained if self._dense else ():
            op, idle = mirror.push()
            if op is not None:
                op.fields |= rates[mirror.group] | self._server.skip_fields(mirror.table, idle)
                yield mirror.table, op
        for rows, rate in zip(self._rows, rates[self._dense is not None :], strict=False):
            if (op := rows.take_push()) is not None:
                op.fields |= rate
                yield rows.table, op

    def _exchange(self, pushes: _stepping.Pushes) -> None:
        if (dense := self._dense) is None:
            _stepping.send(self._communicator, pushes)
            return
        is_edited, dense.replaced = dense.send_edits(), None
        if not isinstance(self._communicator, Background):
            dense.prefetch()
            _stepping.send(self._communicator, pushes)
            dense.note_round_closed()
            dense.load_prefetched()
            return
        _stepping.send(self._communicator, pushes)
        if is_edited:  # What was prefetched is from before the edit, and a flush drops it.
            self._communicator.flush()
        dense.load_prefetched(or_pull=is_edited)
        dense.prefetch()


def _has_state(table: Handle) -> bool:
    rule = table.config["optimizer"]
    return has_momentum(rule) or rule["type"] == "adagrad"


def _replace_table(groups: list[Group], old: Handle | None, new: Handle) -> None:
    if old is None:
        groups[0].add(new)
    for group in groups:
        if old is not None and old in group.tables:
            group.tables.remove(old)
            group.add(new)


def _multiply(tensors: list[Tensor], factor: float) -> None:
    for tensor in tensors:
        if tensor.grad is not None:
            tensor.grad.mul_(factor)
