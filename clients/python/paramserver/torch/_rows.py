"""A module's dealings with its table: the ids it asks for, and the gradient it gathers."""

import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from .._communicators import Communicator, Parameters, Stepwise
from .._tables.base import Operation
from .._tables.sparse import SparseTable
from ..protocol.arrays import Floats, Ids
from ..protocol.errors import InvalidInput
from ..transport.io import Blocking

Source = SparseTable[Any] | Parameters[Any]


def ids_of(tensor: torch.Tensor) -> Ids:
    if not isinstance(tensor, torch.Tensor):
        raise InvalidInput(
            f"ids must be a tensor, not {type(tensor).__name__}; use torch.as_tensor"
        )
    if tensor.is_floating_point() or tensor.is_complex() or tensor.dtype == torch.bool:
        raise InvalidInput(
            f"ids must be integers, not {tensor.dtype}, which loses digits; keep them as "
            "torch.int64 from the start, and use hash_ids for text"
        )
    ids: Ids = tensor.cpu().numpy().astype(np.uint64).reshape(-1)
    return ids


class Distinct(NamedTuple):
    all: Ids
    ids: Ids  # sorted
    places: NDArray[np.intp]  # of each of `all` in `ids`
    counts: NDArray[np.intp]

    @classmethod
    def of(cls, ids: Ids) -> "Distinct":
        return cls(ids, *np.unique(ids, return_inverse=True, return_counts=True))


class Rows:
    def __init__(self, source: Source, max_accumulation: int) -> None:
        self.table: SparseTable[Any] = source.table if isinstance(source, Parameters) else source
        if not isinstance(self.table, SparseTable) or self.table._mode is not Blocking:
            raise InvalidInput(f"give a sparse table of a blocking Client, not {self.table!r}")
        self.chosen = source._communicator if isinstance(source, Parameters) else None
        self._relay = self.chosen
        self._max_accumulation = max_accumulation
        self._announced: Distinct | None = None
        # The gathered gradient is this tensor's `grad`, where GradScaler and clipping find it.
        self.holder = torch.empty(0)
        self._ids: Ids = np.empty(0, np.uint64)
        self._counts: NDArray[Any] = np.empty(0)
        self._passes = 0
        self._gathered_since_pull = False

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_relay": self.chosen}

    @property
    def relay(self) -> Communicator[Any]:
        """The communicator that the table came from, or else one that waits for the server."""
        self._relay = self._relay or Stepwise(self.table._session, 1, None)
        return self._relay

    def distinct(self, ids: Ids) -> Distinct:
        known = self._announced
        return known if known is not None and np.array_equal(known.all, ids) else Distinct.of(ids)

    def announce(self, ids: Ids) -> None:
        self._announced = Distinct.of(ids)
        Blocking.drive(self.relay._prefetch(self.table, self.table._pull(self._announced.ids)))

    def tracked(self, pulled: Floats, wanted: Distinct, device: torch.device) -> torch.Tensor:
        """The pulled rows, as a tensor whose gradient is gathered here."""
        rows = torch.from_numpy(pulled).to(device)
        if torch.is_grad_enabled():
            self._count_pass()
            rows.requires_grad_().register_post_accumulate_grad_hook(
                lambda leaf: self._gather(leaf, wanted)
            )
        return rows

    def take_push(self, scale: float, lr: float | None) -> Operation[None] | None:
        """What was gathered, which is then forgotten."""
        grads = self.holder.grad
        self.discard()
        if grads is None or len(grads) == 0:
            return None
        config = self.table.config
        is_counting = config["admission"] or config["reduce"] == "mean_per_id"
        counts = self._counts if is_counting or config["accessor"]["type"] != "default" else None
        values = (grads if scale == 1 else grads / scale).cpu().numpy()
        return self.table._push(self._ids, values, counts=counts, lr=lr)

    def discard(self) -> None:
        self.holder.grad = None

    def _gather(self, leaf: torch.Tensor, wanted: Distinct) -> None:
        grads, leaf.grad = leaf.grad, None
        assert grads is not None
        ids, counts, earlier = wanted.ids, wanted.counts, self.holder.grad
        if earlier is not None:
            merged = Distinct.of(np.concatenate([self._ids, ids]))
            places = torch.from_numpy(merged.places).to(grads.device)
            both = torch.cat([earlier.to(grads.device), grads])
            grads = grads.new_zeros(len(merged.ids), grads.shape[1]).index_add_(0, places, both)
            ids, counts = merged.ids, np.bincount(merged.places, np.append(self._counts, counts))
        self._ids, self._counts, self._gathered_since_pull = ids, counts, True
        self.holder.grad = None
        self.holder.data = grads.new_empty(()).expand(grads.shape)
        self.holder.grad = grads

    def _count_pass(self) -> None:
        self._passes = 0 if self.holder.grad is None else self._passes + self._gathered_since_pull
        if self._passes == self._max_accumulation and self._gathered_since_pull:
            warnings.warn(
                f"table {self.table.name!r} has gathered {self._passes} backward passes, and none "
                "has reached the server. Call step() on the embedding or on paramserver's "
                "Optimizer, since torch's own do not; or raise max_accumulation",
                RuntimeWarning,
                stacklevel=2,
            )
        self._gathered_since_pull = False


def share_relay(everyone: Sequence[Rows], relay: Communicator[Any] | None = None) -> Any:
    """Have these travel together, and return the communicator that carries them."""
    chosen = [rows.chosen for rows in everyone if rows.chosen is not None]
    relay = relay or (chosen[0] if chosen else everyone[0].relay)
    for rows in everyone:
        is_own = rows.chosen is relay or (rows.chosen is None and _is_plain(relay))
        if not is_own or rows.table._session.url != relay._session.url:
            raise InvalidInput(
                f"table {rows.table.name!r} is reached another way than the rest; "
                "open them all from one communicator, or all from one client"
            )
        rows._relay = relay
    return relay


def _is_plain(relay: Communicator[Any]) -> bool:
    return isinstance(relay, Stepwise) and relay._barrier_config is None
