"""An operation on its way to the server."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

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
