"""An optimizer whose arithmetic runs on the server."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn

from .._client import Client
from .._communicators import Background, Communicator
from .._tables.base import Operation
from ..protocol.arrays import Floats
from ..protocol.errors import InvalidInput
from ..transport.io import Blocking
from . import _stepping
from ._embeddings import Lookup
from ._rows import Rows, share_relay


class Optimizer(torch.optim.Optimizer):
    """Steps all of a model's tables in one request, and keeps its dense parameters on the server.

    `param_groups` has the dense parameters first, then a group for each table. Schedulers may
    change their `lr`, and `GradScaler` and clipping find every gradient in them.
    """

    def __init__(
        self,
        model: nn.Module,
        server: Client | Communicator[Any],
        dense: Mapping[str, Any] | None = None,
        *,
        name: str = "dense",
        **config: Any,
    ) -> None:
        """
        server: the client or the communicator that the model's tables came from.
        dense: the optimizer of the dense parameters, such as `{"type": "adam"}`. With None they
            are left to an optimizer of your own, as under DistributedDataParallel.
        name, and other keywords: the name and the config of their table.

        The first worker's initial weights are kept, and every worker starts from those.
        """
        tables: dict[str, list[Rows]] = {}
        for module in model.modules():
            if isinstance(module, Lookup):
                tables.setdefault(module.table.name, []).append(module._rows)
        self._tables = list(tables.values())
        relay = server if isinstance(server, Communicator) else server.communicator("half-async")
        self._relay = share_relay([rows for each in self._tables for rows in each], relay)
        groups = [
            {"params": [r.holder for r in each], "lr": relay._rate(each[0].table), "table": table}
            for table, each in tables.items()
        ]
        self._dense = None
        if dense is not None:
            self._dense = _Dense(model, relay, name, {"optimizer": dict(dense), **config})
            lr = relay._rate(self._dense.table)
            groups.insert(0, {"params": self._dense.parameters, "lr": lr, "table": name})
        if not groups:
            raise InvalidInput("the model has no table; give `dense` to keep its parameters in one")
        super().__init__(groups, {"lr": groups[0]["lr"]})
        self._first_rates = [group["lr"] for group in groups]

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Send every gradient, and load the new weights: in async mode, up to a step old."""
        loss = None if closure is None else torch.enable_grad()(closure)()
        # Until a scheduler moves it, the rate is the table's own, which a PATCH may change.
        rates = [
            None if group["lr"] == first else float(group["lr"])
            for group, first in zip(self.param_groups, self._first_rates, strict=True)
        ]
        pushes: list[Any] = (
            [(self._dense.table, self._dense.push(rates.pop(0)))] if self._dense else []
        )
        for each, lr in zip(self._tables, rates, strict=True):
            pushes += [(rows.table, rows.take_push(1, lr)) for rows in each]
        if fault := _stepping.first_fault(pushes):
            raise fault
        if self._dense is None:
            _stepping.send(self._relay, pushes)
        elif isinstance(self._relay, Background):
            _stepping.send(self._relay, pushes)
            self._dense.load_prefetched()
            self._dense.prefetch()
        else:
            self._dense.prefetch()
            _stepping.send(self._relay, pushes)
            self._dense.load_prefetched()
        return loss

    def zero_grad(self, set_to_none: bool = True) -> None:
        super().zero_grad(set_to_none)
        for each in self._tables:
            for rows in each:
                rows.discard()

    def refresh(self) -> None:
        """Send all that is queued, and load the latest weights, as before an evaluation."""
        self._relay.flush()
        if self._dense is not None:
            self._dense.load_latest()


class _Dense:
    """A model's trainable parameters, end to end in one table."""

    def __init__(
        self, model: nn.Module, relay: Communicator[Any], name: str, config: dict[str, Any]
    ) -> None:
        named = {n: p for n, p in model.named_parameters() if p.requires_grad and p.numel()}
        if not named:
            raise InvalidInput("the model has no dense parameters; leave `dense` out")
        self.parameters = list(named.values())
        self._relay = relay
        shapes = [{"name": each, "shape": list(p.shape)} for each, p in named.items()]
        self.table = relay.dense_table(name, shapes=shapes, **config).table
        self.table.assign(_flat(self.parameters), if_unset=True)
        self._is_prefetched = False
        self.load_latest()

    def push(self, lr: float | None) -> Operation[None] | None:
        if all(p.grad is None for p in self.parameters):
            return None
        grads = [torch.zeros_like(p) if p.grad is None else p.grad for p in self.parameters]
        op: Operation[None] = self.table._push(_flat(grads), lr=lr)
        return op

    def prefetch(self) -> None:
        Blocking.drive(self._relay._prefetch(self.table, self.table._pull()))
        self._is_prefetched = True

    def load_prefetched(self) -> None:
        if self._is_prefetched:
            self._is_prefetched = False
            self._load(self._pull())

    def load_latest(self) -> None:
        self.load_prefetched()  # or the pull would be answered with that
        self._load(self._pull())

    def _pull(self) -> Floats:
        return Blocking.drive(self._relay._pull(self.table, self.table._pull()))

    def _load(self, weights: Floats) -> None:
        parts = torch.from_numpy(weights).split([p.numel() for p in self.parameters])
        with torch.no_grad():
            for parameter, part in zip(self.parameters, parts, strict=True):
                parameter.copy_(part.view(parameter.shape))


def _flat(tensors: list[Any]) -> Floats:
    flat: Floats = torch.cat(
        [t.detach().to_dense().reshape(-1).float().cpu() for t in tensors]
    ).numpy()
    return flat
