"""The handle of a tensor table."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from .._arrays import as_array, as_integers
from .._modes import Mode, call
from .._types import TensorStats
from ..protocol.errors import InvalidInput
from .base import Operation, Table, no_result, without_none

_DTYPES = ("float32", "float64", "int32", "int64", "bool")


class Variable(NamedTuple):
    """A tensor: plain, with LoD offsets, or as some `rows` of one that is `height` tall."""

    values: NDArray[Any]
    lod: list[list[int]] | None
    rows: NDArray[np.int64] | None
    height: int | None


class TensorTable(Table[Mode]):
    """Named variables, which come back exactly as they were sent."""

    stats: "call[[], TensorStats]"

    @call
    async def send(
        self,
        name: str,
        values: ArrayLike,
        *,
        lod: Sequence[ArrayLike] | None = None,
        rows: ArrayLike | None = None,
        height: int | None = None,
    ) -> None:
        """Store a variable, in the dtype that numpy gives `values`."""
        array = as_array(values, "values")
        if array.dtype.name not in _DTYPES:
            raise InvalidInput(f"values are {array.dtype}; convert them to one of {_DTYPES}")
        fields = without_none(
            name=name, values=array.astype(array.dtype.name, copy=False), height=height
        )
        if lod is not None:
            fields["lod"] = [as_integers(level, "lod").tolist() for level in lod]
        if rows is not None:
            fields["rows"] = as_integers(rows, "rows")
        await self._run(Operation("send", fields, no_result, writes=True))

    @call
    async def recv(self, name: str) -> Variable:
        """The variable last sent under this name."""
        reply = await self._run(Operation("recv", {"name": name}, dict))
        return Variable(reply["values"], *map(reply.get, ["lod", "rows", "height"]))
