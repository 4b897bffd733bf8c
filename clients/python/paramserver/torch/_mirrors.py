"""A model's dense tensors and the table that holds them, kept equal in both directions."""

import math
from collections.abc import Callable, Iterable, Mapping
from operator import itemgetter
from typing import Any

import numpy as np
import torch
import xxhash
from torch import Tensor

from .._tables.dense import DenseTable
from .._tables.operation import Operation, without_none
from ..protocol.arrays import MAX_MAGNITUDE, Floats
from ..protocol.errors import Conflict
from ..protocol.splitting.dense import split_push_dense_param
from ..transport.io import Blocking

Getter = Callable[[], Tensor]  # `to()` and assignments replace a buffer, so it is looked up anew.

_WIDE_INTEGERS = (torch.int32, torch.int64)


class Mirror:
    """`tensors` are some or all of the table's entries, by the names that they have there."""

    def __init__(self, table: DenseTable[Any], tensors: Mapping[str, Getter]) -> None:
        self.table, self.tensors = table, dict(tensors)
        self._spans: dict[str, slice] = {}
        self.shapes, start = table.config["shapes"], 0
        for entry in self.shapes or ():
            self._spans[entry["name"]] = slice(start, start := start + math.prod(entry["shape"]))
        # Edits through `.data` and batch norm's updates leave no mark, so values are compared.
        self._synced: dict[str, Tensor] = {}
        self.held: set[str] = set()  # Edits that the server keeps back until the round closes.

    @staticmethod
    def shape_of(tensor: Tensor) -> list[int]:
        return list(tensor.shape)

    def offer(self) -> bool:
        """Set the table to the model's values, unless another worker was first.

        Entries that were added since are likewise set by the first worker that has them.
        """
        table = self.table
        if table.config.get("frozen") and table.stats()["version"]:
            return False
        values = np.zeros(table.size, np.float32)
        for name, tensor in self.tensors.items():
            values[self._spans[name]] = self._encode(tensor())
        self.check_shapes()
        is_first: bool = table.assign(values, if_unset=True)
        for name in table.stats().get("new_entries", ()) if table._revision else ():
            if name in self.tensors:
                table.assign(values[self._spans[name]], name=name, if_unset=True)
        return is_first

    def check_shapes(self) -> None:
        """The handle follows a change of the table's layers, and the model cannot."""
        if (shapes := self.table.config["shapes"]) is not self.shapes and shapes != self.shapes:
            raise Conflict(
                f"the layers of table {self.table.name!r} were changed while this model was using "
                "it. Build the model with the table's layers, and make a new Optimizer",
                {"status": 409, "code": "stale_layout"},
            )

    def load(self, values: Floats) -> None:
        self.check_shapes()
        with torch.no_grad():
            for name, get in self.tensors.items():
                if name not in self.held:
                    self._synced[name] = self._store(get(), values[self._spans[name]])

    def edits_since(self, synced: Mapping[str, Tensor]) -> list[tuple[Tensor, Tensor]]:
        """Each tensor that is not as `synced` has it, with a copy of its values."""
        now = ((get(), synced.get(name)) for name, get in self.tensors.items())
        return [
            (tensor, tensor.detach().clone())
            for tensor, old in now
            if old is not None and not torch.equal(old.to(tensor), tensor)
        ]

    def edited(self) -> list[str]:
        """The entries that the model has changed since they were last loaded or sent."""
        return [name for name, get in self.tensors.items() if self._differs(name, get())]

    def assigns(self, names: list[str]) -> list[Operation[Any]]:
        """Operations that set these entries. Neighbours go together."""
        self.check_shapes()
        runs: list[tuple[int, list[Floats]]] = []
        stop = None
        for name in sorted(names, key=lambda name: self._spans[name].start):
            if self._spans[name].start != stop:
                runs.append((self._spans[name].start, []))
            runs[-1][1].append(self._encode(self.tensors[name]()))
            stop = self._spans[name].stop
        most = Blocking.drive(self.table._items_per_request(4, 0)) if runs else 1
        return [
            _assign(start + n, values[n : n + most], self.table._layout)
            for start, values in ((start, np.concatenate(parts)) for start, parts in runs)
            for n in range(0, len(values), most)
        ]

    def note_sent(self, names: list[str]) -> None:
        self._synced |= {name: self.tensors[name]().detach().clone() for name in names}

    def _differs(self, name: str, tensor: Tensor) -> bool:
        return not torch.equal(self._synced[name].to(tensor), tensor)

    def _encode(self, tensor: Tensor) -> Floats:
        return flat(tensor)

    def _store(self, tensor: Tensor, values: Floats) -> Tensor:
        """Set the tensor, and return a copy of it."""
        loaded = torch.from_numpy(values).view(tensor.shape).to(tensor)
        tensor.copy_(loaded)
        return loaded


class Trained(Mirror):
    """Parameters that the table's optimizer steps."""

    group = 0  # in `param_groups`

    @property
    def parameters(self) -> list[Tensor]:
        return [get() for get in self.tensors.values()]

    def push(self) -> tuple[Operation[None] | None, list[str]]:
        """The gradient, and the entries that have none."""
        self.check_shapes()
        grads = {name: get().grad for name, get in self.tensors.items()}
        idle = [name for name in self._spans if grads.get(name) is None]
        if len(idle) == len(self._spans):
            return None, idle
        values = np.zeros(self.table.size, np.float32) if idle else np.empty(self.table.size, "f4")
        for name, grad in grads.items():
            if grad is not None:
                values[self._spans[name]] = flat(grad)
        return self.table._push(values), idle


class Untrained(Mirror):
    """Buffers and frozen parameters. Unlike weights, they may hold infinities and wide integers."""

    @staticmethod
    def shape_of(tensor: Tensor) -> list[int]:
        """A wide integer is four pieces of 16 bits, the lowest first, which float32 holds."""
        return [*tensor.shape, 4] if tensor.dtype in _WIDE_INTEGERS else list(tensor.shape)

    def load_latest(self) -> None:
        session = self.table._session
        if session._half_precision is None:
            self.load(self.table.pull())
        else:  # JSON is never narrowed.
            reply = Blocking.drive(session.request("POST", f"{self.table._path}/pull_dense", {}))
            self.load(np.asarray(reply["values"], np.float32))

    def _differs(self, name: str, tensor: Tensor | None) -> bool:
        """One that has changed its shape no longer fits. NaN is not worth keeping."""
        if tensor is None or tensor.shape != self._synced[name].shape:
            return False
        return super()._differs(name, tensor) and not tensor.isnan().any()

    def _encode(self, tensor: Tensor) -> Floats:
        if tensor.dtype in _WIDE_INTEGERS:
            integers = tensor.cpu().numpy().astype("<i8").reshape(-1)
            return integers.view("<u2").astype(np.float32)
        return np.nan_to_num(flat(tensor)).clip(-MAX_MAGNITUDE, MAX_MAGNITUDE)

    def _store(self, tensor: Tensor, values: Floats) -> Tensor:
        own = self._encode(tensor)
        if own.shape == values.shape and (own != values).any():
            if tensor.dtype in _WIDE_INTEGERS:
                loaded = torch.from_numpy(values.astype("<u2").view("<i8"))
                tensor.copy_(loaded.view(tensor.shape))
            else:  # Where the two agree, the model's own value is the more exact.
                differs = torch.from_numpy(own != values).view(tensor.shape).to(tensor.device)
                values = np.where(abs(values) < MAX_MAGNITUDE, values, np.copysign(np.inf, values))
                loaded = torch.from_numpy(values).view(tensor.shape).to(tensor)
                tensor.copy_(torch.where(differs, loaded, tensor))
        return tensor.detach().clone()


def restore(edits: list[tuple[Tensor, Tensor]]) -> None:
    for tensor, values in edits:
        tensor.data.copy_(values)


def flat(tensor: Tensor) -> Floats:
    values: Floats = tensor.detach().to_dense().reshape(-1).float().cpu().numpy()
    return values


def digest(tensors: Iterable[Tensor]) -> str:
    hasher = xxhash.xxh64()
    for tensor in tensors:
        hasher.update(flat(tensor).tobytes())
    return hasher.hexdigest()


def _assign(start: int, values: Floats, layout: str | None) -> Operation[bool]:
    fields = without_none(start=start, values=values, layout=layout)
    return Operation(
        "push_dense_param", fields, itemgetter("applied"), True, split_push_dense_param
    )
