"""Many features and tables, served together."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..protocol.errors import InvalidInput
from . import _stepping
from ._embeddings import Embedding, EmbeddingBag
from ._look_up import Feature, announce, look_up
from ._module import NO_TRACING, Lookup, join
from ._rows import Rows, Source
from ._text import Input, is_text

Inputs = Mapping[str, Input]

_PLAIN_FORWARDS = (Embedding.forward, EmbeddingBag.forward)


class EmbeddingCollection(nn.Module):
    """Looks many features up in one request, in which each table's distinct ids go once.

    `collection[name]` is a feature's own module.

    Example:
        ```python
        import torch
        from paramserver.torch import EmbeddingBag, EmbeddingCollection

        items = client.sparse_table("items", dim=16, optimizer={"type": "adagrad"})
        features = EmbeddingCollection({"item": items, "seen": EmbeddingBag(items)})
        seen = torch.tensor([3, 4, 5]), torch.tensor([0, 2])
        outputs = features({"item": torch.tensor([1, 2]), "seen": seen})
        assert outputs["item"].shape == outputs["seen"].shape == (2, 16)
        ```
    """

    def __init__(self, features: Mapping[str, Lookup | Source]) -> None:
        """Several features may share a table.

        Args:
            features: For each name, an `Embedding`, an `EmbeddingBag`, or a sparse table, which
                stands for an `Embedding` of it.
        """
        super().__init__()
        if not features:
            raise InvalidInput("give at least one feature")
        self._by_name = {
            name: each if isinstance(each, Lookup) else Embedding(each)
            for name, each in features.items()
        }
        # A list, since a ModuleDict would refuse names such as "items" and "user.age".
        self.features = nn.ModuleList(self._by_name.values())
        join(self._by_name.values())

    def __setstate__(self, state: dict[str, Any]) -> None:
        nn.Module.__setstate__(self, state)
        join(self._by_name.values())  # A copy's tables start without a common communicator.

    def __getitem__(self, name: str) -> Lookup:
        if name not in self._by_name:
            raise InvalidInput(f"there is no feature {name!r}, only {list(self._by_name)}")
        return self._by_name[name]

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def forward(
        self, inputs: Inputs, *, shows: Tensor | None = None, clicks: Tensor | None = None
    ) -> dict[str, Tensor]:
        """Look up the features that `inputs` names.

        Args:
            inputs: Each feature's ids or text keys. For a bag that has offsets or weights, a tuple
                of `EmbeddingBag.forward`'s arguments.
            shows: A count for each example, for the tables that have the ctr accessor.
            clicks: Likewise.

        Returns:
            Each feature's output, in the order of `inputs`.

        Raises:
            InvalidInput: The collection has no feature of one of the names.
        """
        features = self._features(inputs)
        together = {name: each for name, each in features.items() if _is_plain(each[0])}
        counted = shows is not None or clicks is not None
        feedback = {"shows": shows, "clicks": clicks} if counted else {}
        outputs = {
            name: module(*arguments, **(feedback if module._rows.takes_clicks else {}))
            for name, (module, arguments) in features.items()
            if name not in together
        }
        if outputs and not any(module._rows.takes_clicks for module, _ in together.values()):
            feedback = {}
        outputs |= zip(together, look_up([*together.values()], **feedback), strict=True)
        return {name: outputs[name] for name in features}

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def prefetch(self, inputs: Inputs) -> None:
        """Announce the next call's inputs, so that their rows come with `step`."""
        announce([each for each in self._features(inputs).values() if _is_plain(each[0])])

    def step(self, scale: float | None = None) -> bool:
        """Push every table's gradients in one request. It is otherwise as `Embedding.step`."""
        return _stepping.step(self._all_rows, scale)

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Drop the gradients that `backward` gathered for every table. `step` does that too."""
        super().zero_grad(set_to_none)
        for rows in self._all_rows:
            rows.gradient.discard()

    @property
    def _all_rows(self) -> list[Rows]:
        return list(dict.fromkeys(module._rows for module in self._by_name.values()))

    def _features(self, inputs: Inputs) -> dict[str, Feature]:
        if isinstance(inputs, torch.fx.Proxy):
            raise InvalidInput(NO_TRACING)
        return {name: (self[name], _arguments(each)) for name, each in inputs.items()}


def _arguments(given: Any) -> Sequence[Any]:
    """A list or a tuple is the arguments of `forward`, unless it is itself keys or bags of keys."""
    if not isinstance(given, tuple | list) or not given or isinstance(given[0], str):
        return [given]
    first, *rest = given
    if isinstance(first, Tensor) or (rest and not any(map(is_text, rest))):
        return given
    return [given]


def _is_plain(module: Lookup) -> bool:
    """A module with hooks or its own `forward` must be called, which costs a request."""
    return type(module).forward in _PLAIN_FORWARDS and not (
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
    )
