"""What the handles of dense and sparse tables share."""

from collections.abc import Iterable
from operator import itemgetter
from typing import Any, cast

from .._modes import Mode, call
from .._types import Activity, TrainableConfig
from ..protocol.arrays import MAX_MAGNITUDE, Floats, first_unfit
from ..protocol.errors import Error, InvalidInput
from .base import Table
from .catalog import joined, send_change
from .operation import Operation, no_result


class TrainableTable(Table[Mode]):
    """A table of weights."""

    config: TrainableConfig

    @call
    async def clear(self) -> None:
        """Return the table to its state at creation: initial weights, and no optimizer state.

        This begins a new epoch, so other handles of the table give an `EpochWarning`.
        """
        await self._run(Operation("clear", {}, no_result, writes=True))

    @call
    async def copy(self, /, name: str, **changes: Any) -> Any:
        """Make a new table with this one's weights and optimizer state.

        It may take longer than the client's `timeout`. Writes to this table wait meanwhile.

        Args:
            name: The new table's name.
            **changes: Fields in which it differs, as for `update`. With another `dim`, columns are
                cut, or added from the initializer.

        Returns:
            The new table's handle.

        Raises:
            Conflict: A table has this name already.
            OutOfSpace: The server lacks the memory for it. Nothing changed.

        Example:
            ```python
            items = client.sparse_table("items", dim=2, optimizer={"type": "adagrad"})
            trial = items.copy("items_v2", dim=4, optimizer={"type": "adam"})
            assert trial.pull([7]).shape == (1, 4)
            ```
        """
        fields = {"name": name, **changes}
        description = await send_change(self._session, "POST", f"{self._path}/copy", fields)
        return type(self)(self._session, description)

    @call
    async def activity(self) -> Activity:
        """Fetch counts of pulls and pushes, sampled gradient and weight norms, and hot ids."""
        return cast(Activity, await self._run(Operation("activity", {}, dict)))

    @call
    async def pour(self) -> int:
        """Apply the pushes that a sync table holds, as one optimizer step.

        Call it only on a sync table without a barrier. A barrier pours its tables itself.

        Returns:
            The number of pushes that were applied.
        """
        return await self._run(Operation("pour", {}, itemgetter("pushes"), writes=True))

    async def _before_send(self, op: Operation[Any]) -> None:
        is_held = op.name in ("push_dense", "push_sparse") or "round" in op.fields
        if is_held and (barrier := self.config["barrier"]):
            membership = await joined(self._session, barrier)
            op.fields |= membership.fields(self._session.worker)

    async def _assign_in_parts(self, parts: Iterable[Operation[bool]]) -> bool:
        applied = False
        for number, part in enumerate(parts):
            try:
                applied |= await self._run(part)
            except Error as error:
                if number == 0:
                    raise
                detail = (
                    f"table {self.name!r} was too large to assign in one request, and only the "
                    f"first {part.fields['start']:,} of its rows or values were set. Repeat the "
                    f"call once this is mended: {error}"
                )
                raise type(error)(detail, error.problem) from None
        return applied

    def _check_magnitudes(self, name: str, values: Floats) -> None:
        """Check values early, for a call that will be sent in parts or merged with others."""
        position = first_unfit(values)
        if position is not None:
            raise InvalidInput(
                f"table {self.name!r}: {name}{list(position)} is {values[position]}; "
                f"send finite numbers within ±{MAX_MAGNITUDE:g}"
            )
