"""Ending a step: all gradients go to the server together, or none does."""

from collections.abc import Sequence
from typing import Any

from .._communicators import Communicator, Geo
from .._communicators.base import Handle
from .._tables.operation import Operation
from ..protocol.arrays import MAX_MAGNITUDE, first_unfit
from ..protocol.errors import InvalidInput, TooLarge
from ..transport.io import Blocking
from ._rows import Rows

Pushes = Sequence[tuple[Handle, Operation[None] | None]]


def first_fault(pushes: Pushes) -> InvalidInput | None:
    for table, op in pushes:
        if op is not None and (place := first_unfit(op.fields["grads"])) is not None:
            return InvalidInput(
                f"table {table.name!r}: the gradient of {_owner(op, place[0])} has "
                f"{op.fields['grads'][place]}, which is not a number within ±{MAX_MAGNITUDE:g}. "
                "The step was dropped, and no table changed. If the loss is NaN, check the inputs "
                "or lower the learning rate; if it is scaled, pass scale="
            )
    return None


def _owner(op: Operation[None], row: int) -> str:
    if "keys" in op.fields and (key := op.fields["keys"].tolist()[row]) is not None:
        return f"key {key!r}"
    return f"id {op.fields['ids'][row]}" if "ids" in op.fields else f"weight {row}"


def send(communicator: Communicator[Any], pushes: Pushes) -> None:
    communicator._check()
    _check_sizes(communicator, pushes)

    async def push_all() -> None:
        for table, op in pushes:
            if op is not None:
                await communicator._push(table, op)

    Blocking.drive(push_all())
    communicator.step()


def _check_sizes(communicator: Communicator[Any], pushes: Pushes) -> None:
    """A push that no request can hold would be refused after the others were applied."""
    session = communicator._session
    limit = Blocking.drive(session.limits())["max_body_size"]
    limit *= session.layout.servers if session.layout else 1
    limit *= 2 if session._half_precision else 1
    for table, op in () if isinstance(communicator, Geo) else pushes:
        if op is not None and _size(op) > limit:
            raise TooLarge(
                f"table {table.name!r}: its gradient is too large for one request. The step was "
                "dropped, and no table changed. Use smaller batches, or raise --max-body-size",
                {"code": "body_too_large", "status": 413},
            )


def _size(op: Operation[None]) -> int:
    size: int = op.fields["grads"].nbytes + 8 * len(op.fields.get("ids", ()))
    return size + op.fields["keys"].nbytes if "keys" in op.fields else size


def step(everyone: Sequence[Rows], scale: float | None) -> bool:
    if scale is not None and not scale > 0:
        raise InvalidInput(f"scale is what the loss was multiplied by, so above 0, not {scale}")
    pushes = [(rows.table, rows.take_push(scale or 1)) for rows in everyone]
    fault = first_fault(pushes)
    if fault is not None and scale is None:
        raise fault
    # A skipped step still ends its round, so that the other workers go on.
    send(everyone[0].communicator, [] if fault else pushes)
    return fault is None
