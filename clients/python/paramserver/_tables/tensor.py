"""The handle of a tensor table."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from .._arrays import as_array, as_integers
from .._modes import Mode, call
from .._types import TensorStats
from ..protocol.errors import InvalidInput
from .base import Table
from .operation import Operation, no_result, without_none

_DTYPES = ("float32", "float64", "int32", "int64", "bool")


class Variable(NamedTuple):
    """What `TensorTable.recv` returns. A field that was not sent is None.

    Attributes:
        values: The array, in the dtype that it was sent with.
        lod: The offsets of nested sequences, outermost level first.
        rows: For some rows of a taller tensor, the place of each.
        height: The number of rows in that tensor.
    """

    values: NDArray[Any]
    lod: list[list[int]] | None
    rows: NDArray[np.int64] | None
    height: int | None


class TensorTable(Table[Mode]):
    """Named arrays that trainers share, which come back exactly as they were sent.

    Example:
        ```python
        shared = client.tensor_table("shared")
        shared.send("buckets", [10, 100, 1000])
        assert shared.recv("buckets").values.tolist() == [10, 100, 1000]
        ```
    """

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
        """Store a variable, in place of any that has its name.

        Args:
            name: The variable's name.
            values: An array of float32, float64, int32, int64 or bool. Floats must be finite.
            lod: For nested sequences, lists of offsets, outermost level first.
            rows: For some rows of a taller tensor, the place of each row of `values`.
            height: With `rows`, the number of rows in that tensor.

        Raises:
            InvalidInput: `values` has another dtype.
        """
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
        """Read the variable that was last sent under this name. It does not wait for one.

        Raises:
            NotFound: There is no such variable.
        """
        reply = await self._run(Operation("recv", {"name": name}, dict))
        return Variable(reply["values"], *map(reply.get, ["lod", "rows", "height"]))
