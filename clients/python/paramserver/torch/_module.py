"""What `Embedding` and `EmbeddingBag` share: a table, behind the manners of an `nn.Module`."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from .._communicators import Communicator
from .._tables.sparse import SparseTable
from ..protocol.bags import not_padding
from ..protocol.errors import InvalidInput
from ..protocol.text_keys import Keys
from . import _placeholder, _stepping
from ._ids import ids_of, per_id
from ._placeholder import Weight
from ._rows import Rows, Source, share_communicator
from ._spread import Output
from ._text import Input, hashed, is_text

NO_TRACING = (
    "a look-up in a table calls the server, so it cannot be scripted, traced, exported or "
    "transformed. Replace the module with its to_torch(), or pass its output in as an argument"
)


class _NoSuchAttribute(InvalidInput, AttributeError):
    """It says what to do, and `hasattr` still works."""


class Lookup(nn.Module):
    """A module whose weight is a table."""

    max_norm, scale_grad_by_freq, sparse = None, False, True
    _watched: Tensor | None = None

    def __init__(
        self,
        table: Source,
        embedding_dim: int | None,
        max_accumulation: int,
        freeze: bool,
        options: dict[str, Any],
    ) -> None:
        super().__init__()
        self._rows = Rows(table, max_accumulation)
        self.embedding_dim = self.table.dim
        if embedding_dim not in (None, self.embedding_dim):
            raise InvalidInput(
                f"table {self.table.name!r} has rows of {self.embedding_dim}, not {embedding_dim}; "
                f"create one with dim={embedding_dim}"
            )
        freeze = freeze or self._is_frozen
        self._add_placeholder(options.pop("device", None), options.pop("dtype", None), not freeze)
        for name, value in options.items():
            if name not in ("padding_idx", "max_norm", "norm_type", "scale_grad_by_freq", "sparse"):
                raise TypeError(f"{type(self).__name__} takes no argument {name!r}")
            if value is not None:
                setattr(self, name, value)

    @property
    def table(self) -> SparseTable[Any]:
        """The handle of the table that holds the rows."""
        return self._rows.table

    @property
    def weight(self) -> Tensor:
        """A stand-in for the rows. It has `requires_grad`, a dtype and a device, but no values."""
        return Weight.of(self._placeholder, self.table.name)

    @property
    def padding_idx(self) -> int | None:
        """The table's `padding_id`, as int64."""
        padding_id = self.table.config["padding_id"]
        return None if padding_id is None else int(np.uint64(padding_id).view(np.int64))

    def step(self, scale: float | None = None) -> bool:
        """Push the gradients that `backward` gathered, as one update, and drop them.

        You need not call it if the model has an `Optimizer`.

        Args:
            scale: What the loss was multiplied by, as by a `GradScaler`. With it, a step that
                overflowed is skipped.

        Returns:
            False if the step was skipped.

        Raises:
            InvalidInput: A gradient is not finite, and there is no `scale`.
        """
        return _stepping.step([self._rows], scale)

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Drop what backward gathered. `step` does that too."""
        self._rows.gradient.discard()

    def ids(self) -> Tensor:
        """Fetch every id that has a row, as sorted int64. It reads the whole table."""
        pages = [(page := self.table.scan()).ids]
        while page.cursor is not None:
            pages.append((page := self.table.scan(page.cursor)).ids)
        return torch.from_numpy(np.unique(np.concatenate(pages).view(np.int64)))

    def reset_parameters(self) -> None:
        """It only warns, since other workers share the rows. `table.clear()` resets them."""
        _placeholder.warn_of_initializing(self.table.name)

    def extra_repr(self) -> str:
        return f"{self.table.name!r}, {self.embedding_dim}"

    def parameters(self, recurse: bool = True) -> Iterator[nn.Parameter]:
        return (parameter for _, parameter in super().named_parameters(recurse=recurse))

    def named_parameters(
        self, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True
    ) -> Iterator[tuple[str, nn.Parameter]]:
        """DistributedDataParallel asks without `recurse`, and must not wait for the placeholder."""
        named = super().named_parameters(prefix, recurse, remove_duplicate)
        return (each for each in named if recurse or each[1] is not self._placeholder)

    def __getattr__(self, name: str) -> Any:
        if name == "num_embeddings":
            raise _NoSuchAttribute("a table takes any id, so it has no num_embeddings; see ids()")
        return super().__getattr__(name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "weight" and value is not self._placeholder:
            raise InvalidInput(
                f"the weight is table {self.table.name!r} on the server. Set rows with "
                "table.assign() or from_torch(). To tie weights, give two modules one table"
            )
        if name in ("max_norm", "scale_grad_by_freq") and value:
            raise InvalidInput("a table has no max_norm or scale_grad_by_freq; turn them off")
        if name == "padding_idx" and value != self.padding_idx:
            raise InvalidInput(f"create the table with padding_id={value}")
        if name not in ("weight", "padding_idx"):
            super().__setattr__(name, value)

    def __getstate__(self) -> dict[str, Any]:
        state: dict[str, Any] = nn.Module.__getstate__(self)
        return state | {"_watched": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        nn.Module.__setstate__(self, state)
        if (like := self._buffers.pop("_like", None)) is not None:  # from release 0.1.0
            del vars(self)["table"]
            self._add_placeholder(like.device, like.dtype, True)
        _placeholder.mark(self._placeholder, self.table.name)

    def __prepare_scriptable__(self) -> Self:
        raise InvalidInput(NO_TRACING)

    def _replicate_for_data_parallel(self) -> Self:
        raise InvalidInput("DataParallel cannot copy a table; use DistributedDataParallel")

    def _apply(self, fn: Any, recurse: bool = True) -> Self:
        _placeholder.unmark(self._placeholder)
        try:
            nn.Module._apply(self, fn, recurse)
        finally:
            _placeholder.mark(self._placeholder, self.table.name)  # It may be a new one.
        return self

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        del destination[f"{prefix}weight"]
        if (metadata := getattr(destination, "_metadata", None)) is not None:
            metadata[prefix[:-1]]["table"] = self._rows.stamp()

    def _load_from_state_dict(
        self, state_dict: Any, prefix: str, local_metadata: Any, *rest: Any, **options: Any
    ) -> None:
        """The `weight` of a plain module's state dict goes into the table."""
        key, placeholder = f"{prefix}weight", self._placeholder
        if (weights := state_dict.get(key)) is not None and weights.numel():
            self._upload(weights)
        else:
            self._rows.check_stamp(local_metadata.get("table"))
        own = {**state_dict, key: placeholder}
        super()._load_from_state_dict(own, prefix, local_metadata, *rest, **options)

    @property
    def _is_frozen(self) -> bool:
        return self.table.config.get("frozen", False)

    @property
    def _placeholder(self) -> Tensor:
        """It follows `to()`, which tells the device and the dtype that the model expects."""
        return self._parameters["weight"]  # type: ignore[return-value]

    def _add_placeholder(self, device: Any, dtype: Any, requires_grad: bool) -> None:
        empty = torch.empty(0, self.embedding_dim, device=device, dtype=dtype)
        own = _placeholder.Parameters(self._parameters, weight=nn.Parameter(empty, requires_grad))
        vars(self)["_parameters"] = own
        _placeholder.mark(self._placeholder, self.table.name)

    def _is_training_rows(self) -> bool:
        placeholder = self._placeholder
        is_training = placeholder.requires_grad and self._rows.gradient.holder.requires_grad
        if placeholder is not self._watched:
            if placeholder.numel() or not placeholder.is_leaf:  # as by torch.func.functional_call
                raise InvalidInput(NO_TRACING)
            if is_training:
                _placeholder.warn_if_differentiated(placeholder)
                vars(self)["_watched"] = placeholder
        return is_training

    def _hashed(self, text: Any, *rest: Any) -> tuple[Sequence[Any], Keys]:
        """The arguments of a forward call with ids in place of text, and the keys flat."""
        ids, keys = hashed(text, self.table)
        return [ids, *rest], keys

    def _output(self, input: Tensor, *rest: Any) -> Output | None:
        """None if only `_compute` can make it."""
        if self._placeholder.dtype is not torch.float32 or not (count := input.numel()):
            return None
        return Output(input.shape, count)

    def _compute(self, places: Tensor, rows: Tensor, padding: int | None, *rest: Any) -> Tensor:
        raise NotImplementedError

    def _per_id(self, name: str, given: Any, input: Tensor, *rest: Any) -> NDArray[Any]:
        return per_id(name, given, input)

    def _take_over(
        self, module: nn.Embedding | nn.EmbeddingBag, if_unset: bool, freeze: bool | None
    ) -> Self:
        for name in ("padding_idx", "max_norm", "scale_grad_by_freq"):
            setattr(self, name, getattr(module, name))
        if if_unset and self._is_frozen and self.table.stats()["rows"]:
            freeze = freeze is not False
        else:
            self._upload(module.weight, if_unset)
        self.requires_grad_(module.weight.requires_grad if freeze is None else not freeze)
        return self.to(module.weight.device, module.weight.dtype)

    def _upload(self, weight: Tensor, if_unset: bool = False) -> None:
        weights, ids = weight.detach().float().cpu().numpy(), np.arange(len(weight), dtype="u8")
        padding = self._padding_among(ids)
        if padding is not None and weights[padding].any() and self._shows_padding():
            raise InvalidInput(
                f"a table's padding row is zeros, and row {padding} of this weight is not. Zero "
                "it, or use a table without a padding_id"
            )
        self.table.assign(ids, weights, if_unset=if_unset)

    def _shows_padding(self) -> bool:
        return True

    def _download(self, ids: int | Input) -> tuple[Tensor, int | None]:
        ids = hashed(ids, self.table)[0] if is_text(ids) else ids
        wanted = np.arange(ids, dtype=np.uint64) if isinstance(ids, int) else ids_of(ids)
        weights = torch.from_numpy(self.table.pull(wanted, training=False))
        return weights.to(self._placeholder), self._padding_among(wanted)

    def _padding_among(self, ids: Any) -> int | None:
        if (padding_id := self.table.config["padding_id"]) is None:
            return None
        found = np.flatnonzero(~not_padding(ids, padding_id))
        return int(found[0]) if len(found) else None


def join(modules: Iterable[Lookup], communicator: Communicator[Any] | None = None) -> list[Rows]:
    """Give these modules one communicator and one gradient a table, and list those."""
    by_table: dict[str, list[Lookup]] = {}
    for module in modules:
        by_table.setdefault(module.table.name, []).append(module)
    share_communicator(
        [module._rows for each in by_table.values() for module in each], communicator
    )
    for sharers in by_table.values():
        kept = max((module._rows for module in sharers), key=lambda rows: rows.has_optimizer)
        for module in (module for module in sharers if module._rows is not kept):
            own, module._rows = module._rows, kept
            kept.max_accumulation = max(kept.max_accumulation, own.max_accumulation)
            if (values := (gradient := own.gradient).values) is not None:
                ids, keys, tallies = gradient.ids, gradient.keys, gradient.tallies
                gradient.discard()
                kept.gradient.add(ids, keys, values, tallies, [module._placeholder])
    return [sharers[0]._rows for sharers in by_table.values()]
