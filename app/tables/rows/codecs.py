"""How a row's weights lie in its record: as float32, or narrower. Everyone else sees float32."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from typing import Any, ClassVar, Literal

import numpy as np
from numpy.typing import NDArray

from paramserver.protocol.wire import DTYPES

from ..arrays import F32, I64, U64
from . import rounding
from .lookup import NONE
from .records import Column, Records, Words

RowType = Literal["float32", "bfloat16", "float16", "int8"]
Arrays = Mapping[str, NDArray[Any]]
Find = Callable[[I64, Words, I64], tuple[I64, I64]]  # `find_rows`, once it has the ids

# The dots keep these apart from the names of any optimizer's state.
_SCALE, _ROUNDINGS = "weights.scale", "weights.roundings"
STORED_NAMES = {"weights": "values", _SCALE: "scales", _ROUNDINGS: "roundings"}
_NEAREST = np.empty(0, np.uint64)


class Codec:
    """For float32, where the optimizer works in the batch itself and nothing is rounded."""

    element: ClassVar[Any] = np.float32

    def __init__(self, dim: int) -> None:
        self.dim = dim
        in_a_word = 4 // np.dtype(self.element).itemsize
        self.columns = {"weights": Column(self.element, dim + -dim % in_a_word)}
        self.names: tuple[str, ...] = ("weights",)  # the columns that `decode` reads

    def gather(self, like: Records, find: Find, places: I64, out: F32) -> I64:
        """Put each id's weights at its place in `out`. Returns where the unknown ids are."""
        return find(like.spans("weights"), out.reshape(-1).view(np.uint32), places)[1]

    def decode(self, batch: Arrays) -> F32:
        return batch["weights"]

    def start(self, batch: Arrays, new: I64) -> None:
        """Prepare these rows of the batch, which had no record."""

    def encode(self, weights: F32, batch: Arrays) -> None:
        """Store weights that were set, rounded to nearest."""
        batch["weights"][:] = weights

    def encode_step(
        self, weights: F32, batch: Arrays, ids: U64, ends: I64, seeds: Iterable[int]
    ) -> None:
        """Store what `decode` gave, after an update. Each segment of `ids` has one of `seeds`."""

    def rounded(self, weights: F32) -> F32:
        """What a set of these weights would pull as."""
        return weights

    def encoded(self, weights: F32) -> dict[str, NDArray[Any]]:
        """The columns of new rows with these weights."""
        return {"weights": weights}


class _Narrow(Codec, ABC):
    """A row counts its own updates, and that count keys their rounding.

    A table's version would not do: it counts requests, so it differs with the number of servers,
    with how pushes were split, and with rounds that were started again.
    """

    def __init__(self, dim: int) -> None:
        super().__init__(dim)
        self.columns[_ROUNDINGS] = Column(np.uint32)

    @abstractmethod
    def _narrow(self, weights: F32, keys: U64, batch: Arrays) -> None: ...

    @abstractmethod
    def _widen(self, batch: Arrays, places: I64, out: F32) -> None: ...

    def gather(self, like: Records, find: Find, places: I64, out: F32) -> I64:
        batch = like.batch(len(places), *self.names)
        _, unknown = find(batch.spans, batch.words, NONE)
        self._widen(batch, places, out)
        return unknown

    def decode(self, batch: Arrays) -> F32:
        weights = np.empty((len(batch["weights"]), self.dim), np.float32)
        self._widen(batch, NONE, weights)
        return weights

    def start(self, batch: Arrays, new: I64) -> None:
        batch[_ROUNDINGS][new] = 0
        batch["weights"][new, self.dim :] = 0

    def encode(self, weights: F32, batch: Arrays) -> None:
        self._narrow(np.ascontiguousarray(weights), _NEAREST, batch)

    def encode_step(
        self, weights: F32, batch: Arrays, ids: U64, ends: I64, seeds: Iterable[int]
    ) -> None:
        keys = rounding.next_keys(np.fromiter(seeds, np.uint64), ends, ids, batch[_ROUNDINGS])
        self._narrow(weights, keys, batch)

    def rounded(self, weights: F32) -> F32:
        return self.decode(self.encoded(weights))

    def encoded(self, weights: F32) -> dict[str, NDArray[Any]]:
        columns = self.columns.items()
        batch = {name: np.zeros((len(weights), width), dtype) for name, (dtype, width) in columns}
        self.encode(weights, batch)
        return batch


class _BFloat16(_Narrow):
    element = DTYPES["BF16"]

    def _narrow(self, weights: F32, keys: U64, batch: Arrays) -> None:
        rounding.to_bfloat16(weights, keys, batch["weights"].view(np.uint16))

    def _widen(self, batch: Arrays, places: I64, out: F32) -> None:
        rounding.from_bfloat16(batch["weights"].view(np.uint16), places, out)


class _Float16(_Narrow):
    element = np.float16

    def _narrow(self, weights: F32, keys: U64, batch: Arrays) -> None:
        rounding.to_float16(weights, keys, batch["weights"].view(np.uint16))

    def _widen(self, batch: Arrays, places: I64, out: F32) -> None:
        rounding.from_float16(batch["weights"].view(np.uint16), places, out)


class _Int8(_Narrow):
    element = np.int8

    def __init__(self, dim: int) -> None:
        super().__init__(dim)
        self.columns[_SCALE] = Column(np.float32)
        self.names += (_SCALE,)

    def _narrow(self, weights: F32, keys: U64, batch: Arrays) -> None:
        rounding.to_int8(weights, keys, batch["weights"], batch[_SCALE])

    def _widen(self, batch: Arrays, places: I64, out: F32) -> None:
        rounding.from_int8(batch["weights"], batch[_SCALE], places, out)


CODECS: dict[RowType, type[Codec]] = {
    "float32": Codec,
    "bfloat16": _BFloat16,
    "float16": _Float16,
    "int8": _Int8,
}
_BY_ELEMENT = {np.dtype(codec.element): codec for codec in CODECS.values()}


def saved_weights(part: Mapping[str, Any], dim: int) -> F32:
    """The weights of a saved part of rows, as float32. Its tensors tell their own type."""
    codec, count = _BY_ELEMENT[part["values"].dtype](dim), len(part["ids"])
    # The kernels trust these shapes, and `reshape` checks them.
    shapes = {name: (count, codec.columns[name].width) for name in codec.names}
    return codec.decode({name: part[STORED_NAMES[name]].reshape(shapes[name]) for name in shapes})


def recoded(part: Mapping[str, Any], codec: Codec) -> dict[str, Any]:
    """A saved part of rows, with its weights as `codec` stores them."""
    if part["values"].dtype == codec.element:
        return dict(part)
    columns = codec.encoded(saved_weights(part, codec.dim))
    stored = {STORED_NAMES[name]: values for name, values in columns.items()}
    # Rows that were narrow before go on counting.
    return {**part, **stored, **{name: part[name] for name in part.keys() & {"roundings"}}}
