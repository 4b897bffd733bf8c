"""The gradient that backward passes gather for one table, until a step takes it."""

import numpy as np
import torch
from torch import Tensor

from ..protocol.arrays import Ids
from ..protocol.text_keys import Keys, with_nulls
from ._ids import Distinct, Tallies
from ._placeholder import EmptyGradient, set_grad
from ._torch_optimizers import is_held


class Gradient:
    """One row for each distinct id, whichever of the table's modules it came through."""

    def __init__(self, table: str) -> None:
        self._table = table
        # The values are this tensor's `grad`, where GradScaler and clipping find them.
        self.holder = torch.empty(0, requires_grad=True)
        self.ids: Ids = np.empty(0, np.uint64)
        self.keys: Keys | None = None  # of the ids, if any came as text
        self.tallies: Tallies = {}
        # Whether `model.parameters()` may have the values too. Beside another optimizer it may
        # not: that one's GradScaler would unscale them, and DDP's ranks would clip differently.
        self.is_public = False
        self._shown: list[tuple[Tensor, Tensor]] = []  # placeholders, and the `grad` given to each
        self._version = 0

    @property
    def values(self) -> Tensor | None:
        """None if there is none, or if a `zero_grad` of any kind has dropped it."""
        if self._shown:
            self.drop_if_zeroed()
        return self.holder.grad if self._shown else None

    @property
    def is_owed(self) -> bool:
        return any(isinstance(grad, EmptyGradient) and grad.is_owed for _, grad in self._shown)

    def add(
        self,
        ids: Ids,
        keys: Keys | None,
        values: Tensor,
        tallies: Tallies,
        placeholders: list[Tensor],
    ) -> None:
        is_owed = False
        if (earlier := self.values) is not None:
            is_owed = self.is_owed
            merged = Distinct.of(np.concatenate([self.ids, ids]))
            places = torch.from_numpy(merged.places).to(values.device)
            both = torch.cat([earlier.to(values), values])
            values = values.new_zeros(len(merged.ids), values.shape[1]).index_add_(0, places, both)
            if (named := with_nulls([(self.keys, len(self.ids)), (keys, len(ids))])) is not None:
                keys = named.of_groups(merged.places, len(merged.ids))
            ids = merged.ids
            tallies = {n: merged.sums(np.append(self.tallies[n], t)) for n, t in tallies.items()}
            placeholders = [*{*placeholders, *(each for each, _ in self._shown)}]
            self.discard()
        self.ids, self.keys, self.tallies, self._version = ids, keys, tallies, values._version
        self.holder.data = values.new_empty_strided(values.shape, (0, 0))
        self.holder.grad = values
        if self.is_public and not any(map(is_held, placeholders)):
            self._shown = [(placeholders[0], values)]  # Once, or it would count twice in a norm.
        else:
            self._shown = [(p, EmptyGradient.of(p, self._table, is_owed)) for p in placeholders]
        for placeholder, grad in self._shown:
            set_grad(placeholder, grad)

    def drop_if_zeroed(self) -> None:
        """`zero_grad` on a parent or on a torch optimizer reaches only the placeholders."""
        if not self._shown:
            return
        if (
            (values := self.holder.grad) is None
            or (values._version != self._version and not values.any())
            or (any(map(_is_zeroed, self._shown)) and not self.is_owed)
        ):
            self.discard()
        else:
            self._version = values._version

    def discard(self) -> None:
        self.holder.grad = self.keys = None
        for placeholder, _ in self._shown:
            set_grad(placeholder, None)
        self._shown = []


def _is_zeroed(shown: tuple[Tensor, Tensor]) -> bool:
    placeholder, grad = shown
    return placeholder.grad is None or (isinstance(grad, EmptyGradient) and grad.is_zeroed)
