"""How one operation divides. Its fields must have been checked."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from ..layout import Share
from ..wire import Message

ByRank = Mapping[int, Message]


class TableLayout(NamedTuple):
    """A table in a cluster."""

    config: Message  # For a group it is the first table's, with a `padding_id` for each table.
    home: int | None  # the rank that has all of it, if one does
    share: Share  # any server's

    @property
    def servers(self) -> int:
        return self.share.servers

    def everywhere(self, fields: Message) -> ByRank:
        return dict.fromkeys(range(self.servers), fields)


def first(replies: ByRank) -> Message:
    return replies[min(replies)]


class Split(NamedTuple):
    parts: ByRank  # the fields for each server
    join: Callable[[ByRank], Message] = first
    idle: frozenset[int] = frozenset()  # ranks whose part reads nothing


Splitter = Callable[[Message, TableLayout], Split]


def split(splitter: Splitter, fields: Message, table: TableLayout) -> Split:
    """A table that is all on one server needs no splitter."""
    return splitter(fields, table) if table.home is None else Split({table.home: fields})


def to_every_server(fields: Message, table: TableLayout) -> Split:
    return Split(table.everywhere(fields))


def summing(name: str) -> Callable[[ByRank], Message]:
    return lambda replies: first(replies) | {name: sum(reply[name] for reply in replies.values())}
