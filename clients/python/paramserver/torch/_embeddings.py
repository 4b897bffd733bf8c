"""`nn.Embedding` and `nn.EmbeddingBag`, with a table in place of their weight."""

from collections.abc import Sequence
from itertools import accumulate, chain
from typing import Any, Literal, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from ..protocol.errors import InvalidInput
from ..protocol.text_keys import Keys
from ._ids import per_id
from ._look_up import announce, look_up
from ._module import Lookup
from ._rows import MAX_ACCUMULATION, Source
from ._spread import Output
from ._text import Input, list_lengths


class _Prefetching(Lookup):
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def prefetch(self, input: Input) -> None:
        """Announce the input of the next forward call, so that its rows come with `step`.

        Call it between `backward` and `step`. It saves a round trip.
        """
        announce([(self, [input])])


class Embedding(_Prefetching):
    """`nn.Embedding` with its weight in a sparse table, for any int64 ids or text keys.

    `backward` gathers the gradients, and `step` or an `Optimizer` sends them. In `eval()`, an id
    that has no row gives zeros.

    Example:
        ```python
        import torch
        from paramserver.torch import Embedding

        embedding = Embedding(client.sparse_table("items", dim=16, optimizer={"type": "adagrad"}))
        embedding(torch.tensor([7, 2**62])).sum().backward()
        embedding.step()
        ```
    """

    def __init__(
        self,
        table: Source,
        embedding_dim: int | None = None,
        *,
        max_accumulation: int = MAX_ACCUMULATION,
        freeze: bool = False,
        **options: Any,
    ) -> None:
        """The table's config sets the optimizer and the initial weights.

        Args:
            table: A sparse table, from a client or from a communicator.
            embedding_dim: If given, it must be the table's `dim`.
            max_accumulation: How many backward passes without a `step` earn a warning.
            freeze: The same as `requires_grad_(False)`. No gradient is kept, and no row is made.
            **options: Those of torch's module, such as `dtype` and `device`. `padding_idx` must be
                the table's `padding_id`.

        Raises:
            InvalidInput: An argument disagrees with the table, or `max_norm` or
                `scale_grad_by_freq` is on.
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
        """Copy a plain module's weights into a table, as the ids from 0 up.

        Args:
            module: The module to copy. Its optimizer's state does not move.
            table: A sparse table with the same `dim`.
            if_unset: Leave a table alone that has ever been written, so that every trainer can make
                this call.
            freeze: Whether the result is frozen. By default it is if `module` is.

        Returns:
            A module on the table, with the dtype and the device of `module`.
        """
        return cls(table, module.embedding_dim)._take_over(module, if_unset, freeze)

    def to_torch(self, ids: int | Input) -> nn.Embedding:
        """Copy rows into a plain, frozen `nn.Embedding` that needs no server.

        Args:
            ids: A number n, for the ids 0 to n - 1. Or a tensor of ids or a list of keys, whose
                rows the copy has in that order. An id without a row gives zeros.
        """
        weights, padding = self._download(ids)
        module: nn.Embedding = nn.Embedding.from_pretrained(weights, padding_idx=padding)
        return module

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def forward(
        self, input: Input, *, shows: Tensor | None = None, clicks: Tensor | None = None
    ) -> Tensor:
        """Look ids up on the server. Each distinct id travels once.

        Args:
            input: A tensor of ids in any shape, or text keys in a list, nested lists or an array.
            shows: For the ctr accessor, a count for each example or each id. The default is 1.
            clicks: Likewise, with a default of 0.

        Returns:
            A tensor of the shape `input.shape + (dim,)`.
        """
        return look_up([(self, [input])], shows, clicks)[0]

    def _compute(self, places: Tensor, rows: Tensor, padding: int | None, *rest: Any) -> Tensor:
        return nn.functional.embedding(places, rows, padding)


class EmbeddingBag(_Prefetching):
    """`nn.EmbeddingBag` with its weight in a sparse table, for any int64 ids or text keys.

    It has the methods and properties of `Embedding`.

    Example:
        ```python
        import torch
        from paramserver.torch import EmbeddingBag

        seen = EmbeddingBag(client.sparse_table("items", dim=16, optimizer={"type": "adagrad"}))
        bags = seen(torch.tensor([3, 4, 5]), torch.tensor([0, 2]))  # [3, 4] and [5]
        assert bags.shape == (2, 16)
        ```
    """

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
        """The arguments that are not listed here are those of `Embedding`.

        Args:
            mode: How a bag's rows are pooled.
            include_last_offset: Whether `offsets` ends with the end of the last bag.
        """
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
        """Copy a plain module's weights into a table, as `Embedding.from_torch` does.

        The result also has the module's `mode` and `include_last_offset`.
        """
        bag = cls(table, module.embedding_dim, **_options(module))
        return bag._take_over(module, if_unset, freeze)

    def to_torch(self, ids: int | Input) -> nn.EmbeddingBag:
        """Copy rows into a plain, frozen `nn.EmbeddingBag`, as `Embedding.to_torch` does."""
        weights, padding = self._download(ids)
        return nn.EmbeddingBag.from_pretrained(weights, padding_idx=padding, **_options(self))

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def forward(
        self,
        input: Input,
        offsets: Tensor | None = None,
        per_sample_weights: Tensor | None = None,
        *,
        shows: Tensor | None = None,
        clicks: Tensor | None = None,
    ) -> Tensor:
        """Look ids up on the server, and pool each bag's rows.

        Args:
            input: Flat ids or keys with `offsets`, or a matrix with a bag in each row. Lists of
                keys, one for each bag, may differ in length.
            offsets: Where each bag starts in `input`.
            per_sample_weights: A factor for each id, with the mode `"sum"`.
            shows: For the ctr accessor, a count for each bag or each id. The default is 1.
            clicks: Likewise, with a default of 0.

        Returns:
            A tensor of the shape `(bags, dim)`.
        """
        return look_up([(self, [input, offsets, per_sample_weights])], shows, clicks)[0]

    def _hashed(self, text: Any, *rest: Any) -> tuple[Sequence[Any], Keys]:
        offsets, weights = (*rest, None, None)[:2]
        lengths = list_lengths(text) if offsets is None else None
        # torch takes a matrix only if it has columns.
        if lengths is not None and (len(set(lengths)) > 1 or not any(lengths)):
            bounds = [0, *accumulate(lengths)]
            offsets = np.array(bounds if self.include_last_offset else bounds[:-1], np.int64)
            text = [*chain.from_iterable(text)]
        return super()._hashed(text, None if offsets is None else torch.as_tensor(offsets), weights)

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
