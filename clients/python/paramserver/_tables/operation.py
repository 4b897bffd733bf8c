"""An operation on its way to the server."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from ..protocol.arrays import MAX_MAGNITUDE
from ..protocol.errors import InvalidInput
from ..protocol.splitting import Splitter
from ..protocol.wire import Message

T = TypeVar("T")


@dataclass(slots=True)
class Operation(Generic[T]):
    """An operation ready to send, alone or in a batch, and how to read its reply."""

    name: str
    fields: Message
    read: Callable[[Message], T]
    writes: bool = False
    splitter: Splitter | None = None  # Without one, it goes whole to one server.
    group: Sequence[Any] = ()  # the handles of its `tables`, if it is for several


Call = tuple[Any, Operation[Any]]  # with the table's handle
Calls = Sequence[Call]


def without_none(**fields: Any) -> Message:
    return {name: value for name, value in fields.items() if value is not None}


def lr_field(lr: float | None) -> Message:
    if lr is not None and not 0 <= lr <= MAX_MAGNITUDE:  # JSON would turn a NaN into none at all.
        raise InvalidInput(f"lr must be a finite number from 0 up, not {lr}")
    return {} if lr is None else {"lr": float(lr)}


def no_result(reply: Message) -> None:
    return None
