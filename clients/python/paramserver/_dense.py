"""The handle of a dense table."""

import math
from operator import itemgetter

import numpy as np
from numpy.typing import ArrayLike

from ._arrays import Floats, as_floats
from ._errors import InvalidInput
from ._modes import Mode, call
from ._table import Op, TrainableTable, nothing


class DenseTable(TrainableTable[Mode]):
    """One flat vector of weights."""

    @property
    def size(self) -> int:
        size: int | None = self.config["size"]
        return size or sum(math.prod(entry["shape"]) for entry in self.config["shapes"])

    @call
    async def pull(self) -> Floats:
        """The weights."""
        size, step = self.size, await self._per_request(0, 4)
        if size <= step:
            return await self._run(self._pull())
        values = np.empty(size, np.float32)
        for start in range(0, size, step):
            op = self._pull()
            op.fields = {"start": start, "count": min(step, size - start)}
            values[start : start + step] = await self._run(op)
        return values

    @call
    async def push(self, grads: ArrayLike) -> None:
        """Take one optimizer step with this gradient."""
        await self._run(self._push(grads))

    @call
    async def assign(self, values: ArrayLike, *, if_unset: bool = False) -> bool:
        """Set the weights and keep the optimizer's state. Returns whether they were set.

        With `if_unset`, a table that was already written is left alone.
        """
        whole, step = self._assign(values, if_unset=if_unset), await self._per_request(4, 0)
        if self.size <= step:
            return await self._run(whole)
        self._check_before_splitting(whole.fields["values"])
        applied = False
        for start in range(0, self.size, step):
            part = {"start": start, "values": whole.fields["values"][start : start + step]}
            applied |= await self._run(Op(whole.name, whole.fields | part, whole.read, True))
        return applied

    def _pull(self) -> Op[Floats]:
        return Op("pull_dense", {}, itemgetter("values"))

    def _push(self, grads: ArrayLike) -> Op[None]:
        return Op("push_dense", {"grads": self._flat(grads, "grads")}, nothing, writes=True)

    def _assign(self, values: ArrayLike, *, if_unset: bool = False) -> Op[bool]:
        fields = {"values": self._flat(values, "values"), "if_unset": if_unset}
        return Op("push_dense_param", fields, itemgetter("applied"), writes=True)

    def _flat(self, values: ArrayLike, name: str) -> Floats:
        array = as_floats(values, name)
        if array.size != self.size:
            raise InvalidInput(
                f"table {self.name!r}: {name} has {array.size} values, but the size is {self.size}"
            )
        return array.reshape(-1)
