"""How one operation divides. Its fields must have been checked."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from ..layout import LEAD
from ..wire import Message

ByRank = Mapping[int, Message]


class TableLayout(NamedTuple):
    """A table in a cluster."""

    config: Message
    home: int | None  # the rank that has all of it, if one does
    servers: int

    def everywhere(self, fields: Message) -> ByRank:
        return dict.fromkeys(range(self.servers), fields)


def first(replies: ByRank) -> Message:
    return replies[min(replies)]


class Split(NamedTuple):
    parts: ByRank  # the fields for each server
    join: Callable[[ByRank], Message] = first
    idle: frozenset[int] = frozenset()  # ranks whose part reads nothing


Splitter = Callable[[Message, TableLayout], Split]
_SPLITTERS: dict[str, Splitter] = {}


def splitter(*ops: str) -> Callable[[Splitter], Splitter]:
    def register(function: Splitter) -> Splitter:
        _SPLITTERS.update(dict.fromkeys(ops, function))
        return function

    return register


def split(op: str, fields: Message, table: TableLayout) -> Split:
    """An operation that has no splitter goes to every server as it is."""
    if table.home is not None:
        return Split({table.home: fields})
    if op in _SPLITTERS:
        return _SPLITTERS[op](fields, table)
    return Split(table.everywhere(fields))


def summing(name: str) -> Callable[[ByRank], Message]:
    return lambda replies: first(replies) | {name: sum(reply[name] for reply in replies.values())}


@splitter("shrink")
def _shrink(fields: Message, table: TableLayout) -> Split:
    return Split(table.everywhere(fields), summing("deleted"))


@splitter("flush")
def _flush(fields: Message, table: TableLayout) -> Split:
    def join(replies: ByRank) -> Message:
        return replies[LEAD] | {"durable": all(reply["durable"] for reply in replies.values())}

    return Split(table.everywhere(fields), join)
