"""A model's dealings with one table: the ids it asks for, and the gradient it sends."""

import secrets
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._communicators import Communicator, Geo, Parameters, Stepwise, Team
from .._tables.operation import Operation, no_result
from .._tables.sparse import SparseTable
from ..protocol.arrays import Ids
from ..protocol.errors import InvalidInput
from ..protocol.splitting.sparse import split_push_sparse
from ..protocol.text_keys import Keys
from ..transport.io import Blocking
from ..transport.tokens import is_carried
from ._gradient import Gradient
from ._ids import Distinct as Distinct  # Old pickles name it here.
from ._ids import Tallies
from ._versions import has_moved, version_of

Source = SparseTable[Any] | Parameters[Any]

MAX_ACCUMULATION = 256


class Rows:
    """The modules of a collection or an optimizer that use one table share one of these."""

    def __init__(self, source: Source, max_accumulation: int) -> None:
        table = source.table if isinstance(source, Parameters) else source
        if not isinstance(table, SparseTable) or table._mode is not Blocking:
            raise InvalidInput(f"give a sparse table of a blocking Client, not {table!r}")
        chosen = source._communicator if isinstance(source, Parameters) else None
        self._start(table, chosen, max_accumulation)

    def _start(
        self, table: SparseTable[Any], chosen: Communicator[Any] | None, max_accumulation: int
    ) -> None:
        self.table, self.chosen, self.max_accumulation = table, chosen, max_accumulation
        self.gradient = Gradient(table.name)
        self.takes_clicks = table.config["accessor"]["type"] != "default"
        self.has_optimizer = False
        self.has_left_run = False  # It was pickled without its sync communicator.
        self._communicator = chosen
        self.announced: Distinct | None = None
        self._passes = 0
        self._gathered_since_pull = False
        self._identity, self._steps = secrets.token_hex(8), 0

    def __deepcopy__(self, memo: dict[int, Any]) -> "Rows":
        warnings.warn(
            f"a copy of the model shares the live table {self.table.name!r}, so its rows go on "
            "changing, and are not averaged. To keep rows as they are, save a checkpoint on the "
            "server, or use to_torch()",
            RuntimeWarning,
            stacklevel=2,
        )
        copy = Rows.__new__(Rows)
        copy._start(self.table, self.chosen, self.max_accumulation)
        return copy

    def __getstate__(self) -> dict[str, Any]:
        """Only a geo communicator can go along. The others have threads, or a place in a run."""
        return {
            "table": self.table,
            "chosen": self.chosen if isinstance(self.chosen, Geo) else None,
            "_max_accumulation": self.max_accumulation,
            "has_left_run": self.has_left_run or is_sync(self.chosen),
            "version": None if is_carried() else version_of(self.table),
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._start(state["table"], state["chosen"], state["_max_accumulation"])
        self.has_left_run = state.get("has_left_run", False)
        if has_moved(self.table, state.get("version")):
            self._warn_not_restored()

    @property
    def communicator(self) -> Communicator[Any]:
        """The communicator that the table came from, or else one that waits for the server."""
        self._communicator = self._communicator or Stepwise(self.table._session, Team(), 1, None)
        return self._communicator

    def stamp(self) -> dict[str, Any]:
        """What a state dict records in place of the rows."""
        return {"by": self._identity, "steps": self._steps, "version": version_of(self.table)}

    def check_stamp(self, saved: dict[str, Any] | None) -> None:
        if saved is None:
            is_stale = self._steps > 0
        else:
            is_fresh = (saved["by"], saved["steps"]) == (self._identity, self._steps)
            is_stale = not is_fresh and has_moved(self.table, saved["version"])
        if is_stale:
            self._warn_not_restored()

    def distinct(self, ids: Ids, given: Sequence[int]) -> Distinct:
        """For a group of tables of which this is the first."""
        known = self.announced
        if known is not None and known.given == given and np.array_equal(known.all, ids):
            return known
        return Distinct.of(ids, given)

    def gather(
        self,
        ids: Ids,
        keys: Keys | None,
        grads: Tensor,
        tallies: Tallies,
        placeholders: list[Tensor],
    ) -> None:
        self.gradient.add(ids, keys, grads, tallies, placeholders)
        self._gathered_since_pull = True

    def take_push(self, scale: float = 1) -> Operation[None] | None:
        """What was gathered, which is then forgotten."""
        if self.has_left_run:
            raise InvalidInput(
                f"table {self.table.name!r} was pickled without its sync communicator, so this "
                "copy only reads. To train, build the model from a communicator of this process"
            )
        gradient = self.gradient
        grads, ids, keys, tallies = gradient.values, gradient.ids, gradient.keys, gradient.tallies
        gradient.discard()
        if grads is None or len(ids) == 0:
            return None
        self._steps += 1
        config = self.table.config
        is_counted = config["accessor"]["type"] != "default" or config["admission"]
        if not (is_counted or config["reduce"] == "mean_per_id"):
            tallies = {}
        elif isinstance(self.communicator, Geo):
            tallies = {"counts": tallies["counts"]}
        if scale != 1 or grads.dtype is not torch.float32 or not grads.is_cpu:
            grads = (grads / scale).float().cpu()
        if tallies or keys is not None:
            return self.table._push(ids, grads.numpy(), keys=keys, **tallies)  # type: ignore[arg-type]
        fields = {"ids": ids, "grads": grads.numpy()}  # They need none of `_push`'s conversions.
        return Operation("push_sparse", fields, no_result, True, split_push_sparse)

    def count_pass(self) -> None:
        has_gathered, self._gathered_since_pull = self._gathered_since_pull, False
        if self.gradient.values is None:
            self._passes = 0
            return
        self._passes += has_gathered
        # A torch optimizer steps the rest of the model, and nothing has ever stepped this.
        is_forgotten = self._passes == 2 and self._steps == 0 and self.gradient.is_owed
        is_forgotten &= self.max_accumulation == MAX_ACCUMULATION
        if has_gathered and (is_forgotten or self._passes == self.max_accumulation):
            warnings.warn(
                f"table {self.table.name!r} has gathered {self._passes} backward passes, and none "
                "has reached the server. Call step() on the embedding or on paramserver's "
                "Optimizer, since torch's own do not; or raise max_accumulation",
                RuntimeWarning,
                stacklevel=2,
            )

    def _warn_not_restored(self) -> None:
        warnings.warn(
            f"the rows of table {self.table.name!r} are not restored: a saved model does not hold "
            "them, and it has been written since. First load a checkpoint of the same step "
            "there, with client.load_checkpoint()",
            RuntimeWarning,
            stacklevel=3,
        )


def share_communicator(
    everyone: Sequence[Rows], communicator: Communicator[Any] | None = None
) -> Any:
    """Have these travel together, and return the communicator that carries them."""
    chosen = [rows.chosen for rows in everyone if rows.chosen is not None]
    communicator = communicator or (chosen[0] if chosen else everyone[0].communicator)
    is_plain = isinstance(communicator, Stepwise) and not is_sync(communicator)
    for rows in everyone:
        is_own = rows.chosen is communicator or (rows.chosen is None and is_plain)
        if not is_own or rows.table._session.url != communicator._session.url:
            raise InvalidInput(
                f"table {rows.table.name!r} is reached another way than the rest; "
                "open them all from one communicator, or all from one client"
            )
        rows._communicator = communicator
    return communicator


def is_sync(communicator: Communicator[Any] | None) -> bool:
    return isinstance(communicator, Stepwise) and communicator._barrier_config is not None
