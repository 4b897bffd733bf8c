"""The keyword arguments of the tables' methods, for the batch and communicators to declare."""

from typing import Literal, TypedDict

from numpy.typing import ArrayLike

from .._arrays import KeysLike

Combiner = Literal["sum", "mean", "sqrtn"]


class _BagOptions(TypedDict, total=False):
    keys: KeysLike | None
    offsets: ArrayLike | None
    combiner: Combiner | None
    weights: ArrayLike | None


class SparsePullOptions(_BagOptions, total=False):
    training: bool


class SparsePushOptions(_BagOptions, total=False):
    shows: ArrayLike | None
    clicks: ArrayLike | None
    counts: ArrayLike | None
    lr: float | None


class DensePushOptions(TypedDict, total=False):
    name: str | None
    rows: ArrayLike | None
    batch_size: int | None
    scale_data_norm: float | None
    lr: float | None
