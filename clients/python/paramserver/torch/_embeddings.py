"""`nn.Embedding` and `nn.EmbeddingBag`, with a table in place of their weight."""

from collections.abc import Sequence
from typing import Any, Literal, Self

import numpy as np
import torch
from torch import Tensor, nn

from ..protocol.bags import not_padding
from ..protocol.errors import InvalidInput
from ..transport.io import Blocking
from . import _stepping
from ._rows import Distinct, Rows, Source, ids_of


class Lookup(nn.Module):
    """Looks each distinct id up once, and leaves repeats and pooling to torch."""

    _like: Tensor

    def __init__(self, table: Source, embedding_dim: int | None, max_accumulation: int) -> None:
        super().__init__()
        self._rows = Rows(table, max_accumulation)
        self.table = self._rows.table
        self.embedding_dim = self.table.dim
        if embedding_dim not in (None, self.embedding_dim):
            raise InvalidInput(
                f"table {self.table.name!r} has rows of {self.embedding_dim}, not {embedding_dim}; "
                f"create one with dim={embedding_dim}"
            )
        # It follows `to()`, which tells the device and the dtype that the model expects.
        self.register_buffer("_like", torch.empty(0), persistent=False)

    def step(self, scale: float | None = None) -> bool:
        """Push what backward gathered, as one update.

        `scale` is what the loss was multiplied by. With it, a step that overflowed is skipped, and
        the result is False. Without it, that is an error. Either way the gradient is dropped.
        """
        return _stepping.step([self._rows], scale)

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Drop what backward gathered. `step` does that too."""
        self._rows.discard()

    def prefetch(self, input: Tensor) -> None:
        """Announce the ids of the next forward call, so that their rows come with `step`."""
        self._rows.announce(ids_of(input))

    def ids(self) -> Tensor:
        """Every id that has a row, as sorted int64."""
        pages = [(page := self.table.scan()).ids]
        while page.cursor is not None:
            pages.append((page := self.table.scan(page.cursor)).ids)
        return torch.from_numpy(np.unique(np.concatenate(pages).view(np.int64)))

    def extra_repr(self) -> str:
        return f"{self.table.name!r}, {self.embedding_dim}"

    def _compute(self, places: Tensor, rows: Tensor, padding: int | None, *rest: Any) -> Tensor:
        raise NotImplementedError

    def _upload(self, module: nn.Embedding | nn.EmbeddingBag, if_unset: bool) -> Self:
        padding_id = self.table.config["padding_id"]
        if module.padding_idx != (None if padding_id is None else int(padding_id)):
            raise InvalidInput(f"create the table with padding_id={module.padding_idx}")
        if module.max_norm is not None or module.scale_grad_by_freq:
            raise InvalidInput("a table has no max_norm or scale_grad_by_freq; turn them off")
        weights = module.weight.detach().float().cpu().numpy()
        self.table.assign(np.arange(len(weights)), weights, if_unset=if_unset)
        return self.to(module.weight.device, module.weight.dtype)

    def _download(self, ids: int | Tensor) -> tuple[Tensor, int | None]:
        wanted = np.arange(ids, dtype=np.uint64) if isinstance(ids, int) else ids_of(ids)
        weights = torch.from_numpy(self.table.pull(wanted, training=False))
        return weights.to(self._like), self._padding_among(wanted)

    def _padding_among(self, ids: Any) -> int | None:
        found = np.flatnonzero(~not_padding(ids, self.table.config["padding_id"]))
        return int(found[0]) if len(found) else None


Feature = tuple[Lookup, Sequence[Any]]  # a module, and the arguments of its forward call


def by_table(features: Sequence[Feature]) -> list[tuple[list[int], Lookup, Any]]:
    """For each table: which features use it, the module that speaks for them, and their ids."""
    numbers: dict[str, list[int]] = {}
    for number, (module, _) in enumerate(features):
        numbers.setdefault(module.table.name, []).append(number)
    return [
        (own, features[own[0]][0], np.concatenate([ids_of(features[n][1][0]) for n in own]))
        for own in numbers.values()
    ]


def look_up(features: Sequence[Feature]) -> list[Tensor]:
    """Each feature's output, from one request."""
    if not features:
        return []
    groups = [(own, first, first._rows.distinct(ids)) for own, first, ids in by_table(features)]
    relay = groups[0][1]._rows.relay
    wanted = [(m.table, m.table._pull(each.ids, training=m.training)) for _, m, each in groups]
    outputs: dict[int, Tensor] = {}
    for (own, first, distinct), pulled in zip(
        groups, Blocking.drive(relay._pull_all(wanted)), strict=True
    ):
        outputs |= zip(
            own, _spread([features[n] for n in own], first, distinct, pulled), strict=True
        )
    return [outputs[number] for number in range(len(features))]


def _spread(
    features: list[Feature], first: Lookup, distinct: Distinct, pulled: Any
) -> list[Tensor]:
    device = first._like.device
    if device.type == "cpu":
        device = features[0][1][0].device
    rows = first._rows.tracked(pulled, distinct, device).to(first._like.dtype)
    sizes = [arguments[0].numel() for _, arguments in features]
    padding, outputs = first._padding_among(distinct.ids), []
    for (module, (input, *rest)), places in zip(
        features, torch.from_numpy(distinct.places).to(device).split(sizes), strict=True
    ):
        outputs.append(module._compute(places.view(input.shape), rows, padding, *rest))
    return outputs


class Embedding(Lookup):
    """As `nn.Embedding`, for any int64 ids. In `eval()`, an id that has no row gives zeros."""

    def __init__(
        self, table: Source, embedding_dim: int | None = None, *, max_accumulation: int = 256
    ) -> None:
        """`max_accumulation` is the backward passes without a `step` that earn a warning."""
        super().__init__(table, embedding_dim, max_accumulation)

    @classmethod
    def from_torch(cls, module: nn.Embedding, table: Source, *, if_unset: bool = False) -> Self:
        """Copy the module's weights into the table, as the ids from 0 up."""
        return cls(table, module.embedding_dim)._upload(module, if_unset)

    def to_torch(self, ids: int | Tensor) -> nn.Embedding:
        """A frozen copy that needs no server: of so many ids from 0 up, or of these in order."""
        weights, padding = self._download(ids)
        module: nn.Embedding = nn.Embedding.from_pretrained(weights, padding_idx=padding)
        return module

    def forward(self, input: Tensor) -> Tensor:
        return look_up([(self, [input])])[0]

    def _compute(self, places: Tensor, rows: Tensor, padding: int | None, *rest: Any) -> Tensor:
        return nn.functional.embedding(places, rows, padding)


class EmbeddingBag(Lookup):
    """As `nn.EmbeddingBag`, for any int64 ids."""

    def __init__(
        self,
        table: Source,
        embedding_dim: int | None = None,
        *,
        mode: Literal["sum", "mean", "max"] = "mean",
        include_last_offset: bool = False,
        max_accumulation: int = 256,
    ) -> None:
        super().__init__(table, embedding_dim, max_accumulation)
        if mode not in ("sum", "mean", "max"):
            raise InvalidInput(f"mode must be sum, mean or max, not {mode!r}")
        self.mode, self.include_last_offset = mode, include_last_offset

    @classmethod
    def from_torch(cls, module: nn.EmbeddingBag, table: Source, *, if_unset: bool = False) -> Self:
        """Copy the module's weights into the table, as the ids from 0 up, and take its options."""
        return cls(table, module.embedding_dim, **_options(module))._upload(module, if_unset)

    def to_torch(self, ids: int | Tensor) -> nn.EmbeddingBag:
        """A frozen copy that needs no server: of so many ids from 0 up, or of these in order."""
        weights, padding = self._download(ids)
        return nn.EmbeddingBag.from_pretrained(weights, padding_idx=padding, **_options(self))

    def forward(
        self, input: Tensor, offsets: Tensor | None = None, per_sample_weights: Tensor | None = None
    ) -> Tensor:
        return look_up([(self, [input, offsets, per_sample_weights])])[0]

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
