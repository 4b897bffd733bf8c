"""The handle of a dense table."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from operator import itemgetter
from typing import Any, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from .._arrays import as_floats, as_integers
from .._modes import Mode, call
from .._types import DenseConfig, DenseStats
from ..protocol.arrays import Floats
from ..protocol.errors import Conflict, InvalidInput
from ..protocol.splitting.dense import split_pull_dense, split_push_dense, split_push_dense_param
from .operation import Operation, lr_field, no_result, without_none
from .staleness import STALE_CODES
from .trainable import TrainableTable

T = TypeVar("T")


class DenseTable(TrainableTable[Mode]):
    """One flat vector of float32 weights, such as a network's layers.

    If the config has `shapes`, the vector is those named entries laid end to end. A call with
    `name` works on that entry alone.

    Example:
        ```python
        tower = client.dense_table("tower", size=2, optimizer={"type": "sgd", "lr": 0.5})
        tower.push([1, -1])
        assert tower.pull().tolist() == [-0.5, 0.5]
        ```
    """

    config: DenseConfig
    stats: "call[[], DenseStats]"
    copy: "call[..., DenseTable[Mode]]"
    """`copy(name, **changes)` makes a new table with this one's weights and optimizer state."""

    @property
    def size(self) -> int:
        """The number of weights."""
        shapes = self.config["shapes"] or ()
        return self.config["size"] or sum(math.prod(entry["shape"]) for entry in shapes)

    @call
    async def pull(self, name: str | None = None) -> Floats:
        """Read the weights.

        Args:
            name: An entry of `shapes`, to read only that.

        Returns:
            A float32 array: the whole table, flat, or the entry in its shape.

        Raises:
            InvalidInput: There is no such entry.
        """
        await self._made(partial(self._shape, name))
        op = self._pull(name)
        try:
            return await self._fetch(op)
        except Conflict as error:
            if error.code not in STALE_CODES or op.fields.get("layout") == self._layout:
                raise
        return await self._fetch(self._pull(name))  # It changed between two of the parts.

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
        """Send a gradient, for one optimizer step. A sync table holds it until the round closes.

        Args:
            grads: A value for each weight of the table, of the entry, or of its `rows`.
            name: An entry of `shapes`. Nothing else moves or decays.
            rows: With `name`, the rows of that entry that `grads` is for.
            batch_size: The number of examples, for `scale_data_norm`.
            scale_data_norm: From 0 up, it scales the gradients of data-norm entries as Paddle's
                push_dense operator does.
            lr: A learning rate that replaces the optimizer's, for this step only.

        Raises:
            InvalidInput: `grads` has the wrong shape, or a value that is not finite or is beyond
                ±1e15. Nothing changed.
            TooLarge: The push is over the server's limit. It is never split.
        """
        options = without_none(name=name, batch_size=batch_size, scale_data_norm=scale_data_norm)
        await self._run(await self._made(partial(self._push, grads, rows=rows, lr=lr, **options)))

    @call
    async def assign(
        self, values: ArrayLike, *, name: str | None = None, if_unset: bool = False
    ) -> bool:
        """Set the weights. The optimizer's state is kept.

        A call that is too large for one request goes in parts, and is then not atomic.

        Args:
            values: A value for each weight of the table, or of the entry.
            name: An entry of `shapes`, to set only that.
            if_unset: Set nothing if the table has ever been written. Every trainer can then offer
                its initial weights. With the `name` of an entry that was added to a live table,
                only writes to that entry count.

        Returns:
            Whether the weights were set.
        """
        whole = await self._made(partial(self._assign, values, name=name, if_unset=if_unset))
        step = await self._items_per_request(4, 0)
        flat = whole.fields["values"]
        if len(flat) <= step:
            return await self._run(whole)
        self._check_magnitudes("values", flat)
        starts = range(0, len(flat), step)
        parts = (whole.fields | {"start": n, "values": flat[n : n + step]} for n in starts)
        return await self._assign_in_parts(replace(whole, fields=part) for part in parts)

    async def _made(self, make: Callable[[], T]) -> T:
        """Arguments that do not fit this handle's shapes may fit the table's present ones."""
        try:
            return make()
        except InvalidInput:
            if self._layout is None:
                raise
        await self._refresh()
        return make()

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
        fields = without_none(name=name, layout=self._layout)
        return Operation("pull_dense", fields, itemgetter("values"), splitter=split_pull_dense)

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
        fields |= without_none(layout=self._layout)
        if rows is None:
            fields["grads"] = self._flat(grads, "grads", name)
        else:
            fields |= {"rows": as_integers(rows, "rows"), "grads": as_floats(grads, "grads")}
        return Operation("push_dense", fields | lr_field(lr), no_result, True, split_push_dense)

    def _assign(
        self, values: ArrayLike, *, name: str | None = None, if_unset: bool = False
    ) -> Operation[bool]:
        flat = self._flat(values, "values", name)
        fields = without_none(values=flat, name=name, if_unset=if_unset, layout=self._layout)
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
