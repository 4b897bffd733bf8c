"""`nn.Embedding` and `nn.EmbeddingBag`, with a table in place of their weight."""

from typing import Any, Literal, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from ..protocol.errors import InvalidInput
from ._ids import per_id
from ._look_up import announce, look_up
from ._module import Lookup
from ._rows import MAX_ACCUMULATION, Source
from ._spread import Output


class _Prefetching(Lookup):
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def prefetch(self, input: Tensor) -> None:
        """Announce the ids of the next forward call, so that their rows come with `step`."""
        announce([(self, [input])])


class Embedding(_Prefetching):
    """As `nn.Embedding`, for any int64 ids. In `eval()`, an id that has no row gives zeros."""

    def __init__(
        self,
        table: Source,
        embedding_dim: int | None = None,
        *,
        max_accumulation: int = MAX_ACCUMULATION,
        freeze: bool = False,
        **options: Any,
    ) -> None:
        """
        max_accumulation: the backward passes without a `step` that earn a warning.
        freeze: the same as `requires_grad_(False)`. Nothing is gathered, and no row is made.
        Other keywords are those of torch's module, such as `dtype` and `padding_idx`.
        """
        super().__init__(table, embedding_dim, max_accumulation, freeze, options)

    @classmethod
    def from_torch(
        cls,
        module: nn.Embedding,
        table: Source,
        *,
        if_unset: bool = False,
        freeze: bool | None = None,
    ) -> Self:
        """Copy the module's weights into the table, as the ids from 0 up.

        The result is frozen if the module is, unless `freeze` says otherwise.
        """
        return cls(table, module.embedding_dim)._take_over(module, if_unset, freeze)

    def to_torch(self, ids: int | Tensor) -> nn.Embedding:
        """A frozen copy that needs no server: of so many ids from 0 up, or of these in order."""
        weights, padding = self._download(ids)
        module: nn.Embedding = nn.Embedding.from_pretrained(weights, padding_idx=padding)
        return module

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def forward(
        self, input: Tensor, *, shows: Tensor | None = None, clicks: Tensor | None = None
    ) -> Tensor:
        """`shows` and `clicks`, one for each example or each id, are for the ctr accessor."""
        return look_up([(self, [input])], shows, clicks)[0]

    def _compute(self, places: Tensor, rows: Tensor, padding: int | None, *rest: Any) -> Tensor:
        return nn.functional.embedding(places, rows, padding)


class EmbeddingBag(_Prefetching):
    """As `nn.EmbeddingBag`, for any int64 ids."""

    def __init__(
        self,
        table: Source,
        embedding_dim: int | None = None,
        *,
        mode: Literal["sum", "mean", "max"] = "mean",
        include_last_offset: bool = False,
        max_accumulation: int = MAX_ACCUMULATION,
        freeze: bool = False,
        **options: Any,
    ) -> None:
        """The other keywords are as for `Embedding`."""
        super().__init__(table, embedding_dim, max_accumulation, freeze, options)
        if mode not in ("sum", "mean", "max"):
            raise InvalidInput(f"mode must be sum, mean or max, not {mode!r}")
        self.mode, self.include_last_offset = mode, include_last_offset

    @classmethod
    def from_torch(
        cls,
        module: nn.EmbeddingBag,
        table: Source,
        *,
        if_unset: bool = False,
        freeze: bool | None = None,
    ) -> Self:
        """As `Embedding.from_torch`. It takes the module's options too."""
        bag = cls(table, module.embedding_dim, **_options(module))
        return bag._take_over(module, if_unset, freeze)

    def to_torch(self, ids: int | Tensor) -> nn.EmbeddingBag:
        """A frozen copy that needs no server: of so many ids from 0 up, or of these in order."""
        weights, padding = self._download(ids)
        return nn.EmbeddingBag.from_pretrained(weights, padding_idx=padding, **_options(self))

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def forward(
        self,
        input: Tensor,
        offsets: Tensor | None = None,
        per_sample_weights: Tensor | None = None,
        *,
        shows: Tensor | None = None,
        clicks: Tensor | None = None,
    ) -> Tensor:
        """`shows` and `clicks`, one for each bag or each id, are for the ctr accessor."""
        return look_up([(self, [input, offsets, per_sample_weights])], shows, clicks)[0]

    def _per_id(self, name: str, given: Any, input: Tensor, *rest: Any) -> NDArray[Any]:
        if not rest or rest[0] is None:
            return per_id(name, given, input)
        starts = rest[0].cpu().numpy()[: -1 if self.include_last_offset else None]
        return per_id(name, given, input, np.diff(starts, append=input.numel()))

    def _output(self, input: Tensor, *rest: Any) -> Output | None:
        """Anything odd is left to torch, which knows its result or its error."""
        offsets, weights = (*rest, None, None)[:2]
        if self.mode == "max" or weights is not None or super()._output(input) is None:
            return None
        if offsets is None and input.ndim == 2:
            sizes = np.full(len(input), input.shape[1])
        elif input.ndim == 1 and isinstance(offsets, Tensor) and offsets.ndim == 1:
            if offsets.dtype not in (torch.int32, torch.int64):
                return None
            bounds = offsets.cpu().numpy().astype(np.intp)
            bounds = bounds if self.include_last_offset else np.append(bounds, len(input))
            sizes = np.diff(bounds)
            if len(sizes) == 0 or bounds[0] != 0 or bounds[-1] != len(input) or sizes.min() < 0:
                return None
        else:
            return None
        return Output((len(sizes),), len(sizes), sizes, self.mode == "mean")

    def _shows_padding(self) -> bool:
        return False

    def _compute(self, places: Tensor, rows: Tensor, padding: int | None, *rest: Any) -> Tensor:
        offsets, weights = (*rest, None, None)[:2]
        return nn.functional.embedding_bag(
            places,
            rows,
            None if offsets is None else offsets.to(places),
            per_sample_weights=None if weights is None else weights.to(rows),
            padding_idx=padding,
            **_options(self),
        )


def _options(module: nn.EmbeddingBag | EmbeddingBag) -> dict[str, Any]:
    return {"mode": module.mode, "include_last_offset": module.include_last_offset}
