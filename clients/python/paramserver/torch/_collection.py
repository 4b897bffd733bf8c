"""Many features and tables, served together."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from ..protocol.errors import InvalidInput
from . import _stepping
from ._embeddings import Embedding, Feature, Lookup, by_table, look_up
from ._rows import Rows, Source, share_relay

Inputs = Mapping[str, Tensor | Sequence[Any]]


class EmbeddingCollection(nn.Module):
    """Looks all features up in one request, in which each table's distinct ids go once.

    It is called with each feature's ids, or for a bag with a tuple of `EmbeddingBag`'s arguments.
    """

    def __init__(self, features: Mapping[str, Lookup | Source]) -> None:
        """Each is an `Embedding`, an `EmbeddingBag`, or a table. Several may share a table."""
        super().__init__()
        if not features:
            raise InvalidInput("give at least one feature")
        self._by_name = {
            name: each if isinstance(each, Lookup) else Embedding(each)
            for name, each in features.items()
        }
        # A list, since a ModuleDict would refuse names such as "items" and "user.age".
        self.features = nn.ModuleList(self._by_name.values())
        share_relay(self._all_rows)

    def __getitem__(self, name: str) -> Lookup:
        if name not in self._by_name:
            raise InvalidInput(f"there is no feature {name!r}, only {list(self._by_name)}")
        return self._by_name[name]

    def forward(self, inputs: Inputs) -> dict[str, Tensor]:
        return dict(zip(inputs, look_up(self._features(inputs)), strict=True))

    def prefetch(self, inputs: Inputs) -> None:
        """Announce the next call's inputs, so that their rows come with `step`."""
        for _, module, ids in by_table(self._features(inputs)):
            module._rows.announce(ids)

    def step(self, scale: float | None = None) -> bool:
        """`Embedding.step`, for all tables in one request."""
        return _stepping.step(self._all_rows, scale)

    def zero_grad(self, set_to_none: bool = True) -> None:
        for rows in self._all_rows:
            rows.discard()

    @property
    def _all_rows(self) -> list[Rows]:
        return [module._rows for module in self._by_name.values()]

    def _features(self, inputs: Inputs) -> list[Feature]:
        share_relay(self._all_rows)  # A copy of this module starts without one.
        return [
            (self[name], each if isinstance(each, tuple | list) else [each])
            for name, each in inputs.items()
        ]
