"""The handle of a dense table."""

import math
from dataclasses import replace
from operator import itemgetter
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from .._arrays import as_floats, as_integers
from .._modes import Mode, call
from .._types import DenseConfig, DenseStats
from ..protocol.arrays import Floats
from ..protocol.errors import InvalidInput
from ..protocol.splitting.dense import split_pull_dense, split_push_dense, split_push_dense_param
from .base import Operation, TrainableTable, lr_field, no_result, without_none


class DenseTable(TrainableTable[Mode]):
    """One flat vector of weights. With `name`, a call is for that entry of `shapes` alone."""

    config: DenseConfig
    stats: "call[[], DenseStats]"

    @property
    def size(self) -> int:
        """The number of weights."""
        shapes = self.config["shapes"] or ()
        return self.config["size"] or sum(math.prod(entry["shape"]) for entry in shapes)

    @call
    async def pull(self, name: str | None = None) -> Floats:
        """The weights: all of them, flat, or one entry in its shape."""
        return await self._fetch(self._pull(name))

    @call
    async def push(
        self,
        grads: ArrayLike,
        *,
        name: str | None = None,
        rows: ArrayLike | None = None,
        batch_size: int | None = None,
        scale_data_norm: float | None = None,
        lr: float | None = None,
    ) -> None:
        """Take one optimizer step. With `name` and `rows`, only those rows of that entry move."""
        options = without_none(name=name, batch_size=batch_size, scale_data_norm=scale_data_norm)
        await self._run(self._push(grads, rows=rows, lr=lr, **options))

    @call
    async def assign(
        self, values: ArrayLike, *, name: str | None = None, if_unset: bool = False
    ) -> bool:
        """Set the weights and keep the optimizer's state. Returns whether they were set.

        With `if_unset`, a table that was already written is left alone.
        """
        whole, step = (
            self._assign(values, name=name, if_unset=if_unset),
            await self._items_per_request(4, 0),
        )
        flat = whole.fields["values"]
        if len(flat) <= step:
            return await self._run(whole)
        self._check_magnitudes("values", flat)
        starts = range(0, len(flat), step)
        parts = (whole.fields | {"start": n, "values": flat[n : n + step]} for n in starts)
        return await self._assign_in_parts(replace(whole, fields=part) for part in parts)

    def _reply_size(self, op: Operation[Any]) -> int:
        size: int = op.fields.get("count") or math.prod(self._shape(op.fields.get("name")))
        return 0 if op.writes else 4 * size

    async def _fetch(self, op: Operation[Floats]) -> Floats:
        shape, step = self._shape(op.fields.get("name")), await self._items_per_request(0, 4)
        size = math.prod(shape)
        if size <= step:
            return await self._run(op)
        values = np.empty(size, np.float32)
        for start in range(0, size, step):
            part = op.fields | {"start": start, "count": min(step, size - start)}
            values[start : start + step] = await self._run(replace(op, fields=part))
        return values.reshape(shape)

    def _pull(self, name: str | None = None) -> Operation[Floats]:
        return Operation(
            "pull_dense", without_none(name=name), itemgetter("values"), splitter=split_pull_dense
        )

    def _push(
        self,
        grads: ArrayLike,
        *,
        name: str | None = None,
        rows: ArrayLike | None = None,
        batch_size: int | None = None,
        scale_data_norm: float | None = None,
        lr: float | None = None,
    ) -> Operation[None]:
        fields = without_none(name=name, batch_size=batch_size, scale_data_norm=scale_data_norm)
        if rows is None:
            fields["grads"] = self._flat(grads, "grads", name)
        else:
            fields |= {"rows": as_integers(rows, "rows"), "grads": as_floats(grads, "grads")}
        return Operation("push_dense", fields | lr_field(lr), no_result, True, split_push_dense)

    def _assign(
        self, values: ArrayLike, *, name: str | None = None, if_unset: bool = False
    ) -> Operation[bool]:
        fields = without_none(
            values=self._flat(values, "values", name), name=name, if_unset=if_unset
        )
        return Operation(
            "push_dense_param", fields, itemgetter("applied"), True, split_push_dense_param
        )

    def _shape(self, name: str | None) -> tuple[int, ...]:
        if name is None:
            return (self.size,)
        shapes = {entry["name"]: tuple(entry["shape"]) for entry in self.config["shapes"] or ()}
        if name not in shapes:
            raise InvalidInput(f"table {self.name!r} has no entry {name!r}, only {list(shapes)}")
        return shapes[name]

    def _flat(self, values: ArrayLike, field: str, name: str | None) -> Floats:
        array, shape = as_floats(values, field), self._shape(name)
        if array.size != math.prod(shape) or (name and array.ndim > 1 and array.shape != shape):
            raise InvalidInput(
                f"table {self.name!r}: {field} has {array.size} values in the shape {array.shape}, "
                f"but should have the shape {shape}"
            )
        return array.reshape(-1)
