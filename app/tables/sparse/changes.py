"""Reading what has changed.

A reader goes through passes, each covering the stamps after `since` and up to `until`. A pass
visits the shards in turn, and lists first a shard's deleted ids, then its written rows.
"""

from collections.abc import Iterable
from functools import partial
from typing import NamedTuple, NotRequired

import numpy as np

from ..arrays import I64, U64, Ids, Matrix, TextKeys
from ..operation import public
from ..plan import Plan, Result, ShardTask
from .cursors import LATEST, cursor_text, split_changes, stale
from .scan import PageBuilder, Paged
from .shard import SparseShard
from .table import SparseTable


class CursorPosition(NamedTuple):
    since: int = -1  # -1 in a first pass, which lists every row
    until: int = -1  # -1 until the pass has begun
    shard: int = 0
    deletion: int = 0
    row: int = 0


class _ChangesPage(PageBuilder):
    def __init__(self, room: int, table: SparseTable, start: CursorPosition) -> None:
        super().__init__(room, table)
        self.start = start
        self.lists_all = start.since < table.recoded
        self.stop: CursorPosition | None = None  # where the next page starts, if this pass has one
        self.deleted: list[U64] = [np.empty(0, np.uint64)]

    def visit(self, number: int, shard: SparseShard) -> None:
        if self.stop is not None:
            return
        place = (
            self.start if number == self.start.shard else CursorPosition(*self.start[:2], number)
        )
        if place.since >= 0:
            if place.since < shard.deletions.floor:
                # Forgotten since the cursor was checked. The next call is refused.
                self.stop = place
                return
            deleted = shard.deletions.between(place.since, place.until)
            taken = deleted[place.deletion :][: self.room]
            self.deleted.append(taken[shard.rows.find(taken)[2]])  # but not those that are back
            self.room -= len(taken)
            place = place._replace(deletion=place.deletion + len(taken))
            if place.deletion < len(deleted):
                self.stop = place
                return
        for rows in self._written(shard, place):
            if (row := self.take(shard, rows)) is not None:
                self.stop = place._replace(row=row)
                return

    def _written(self, shard: SparseShard, place: CursorPosition) -> Iterable[I64]:
        if self.lists_all or place.since < shard.writes.floor:
            since = 0 if self.lists_all else max(0, place.since)
            return shard.rows.sweep(place.row, since, max(4096, self.room + 1))
        rows = shard.writes.between(place.since, place.until)
        rows = rows[np.searchsorted(rows, place.row) :]
        return [rows[shard.rows.stamps(rows) > 0]]


@public
class Changes(Paged):
    """List the rows written and the ids deleted since `cursor`, or without one every row.

    The cursor "latest" lists nothing, and gives a cursor for what changes from now on.
    """

    op = "changes"
    splitter = split_changes
    reply = {
        "ids": Ids,
        "values": Matrix,
        "keys": NotRequired[TextKeys],
        "deleted": Ids,
        "cursor": str,
        "more": bool,
    }

    def check_cursor(self, table: SparseTable) -> None:
        since = self._place(table).since
        if any(0 <= since < shard.deletions.floor for shard in table.shards):
            raise stale("more ids were deleted than the table remembers")

    def plan(self, table: SparseTable) -> Plan:
        epoch = table.epoch
        if self.cursor not in (None, LATEST) and not str(self.cursor).startswith(epoch):
            # Cleared earlier in this batch. The next call is refused.
            empty = PageBuilder(0, table).arrays()
            rest = {"deleted": empty["ids"], "cursor": self.cursor, "more": True}
            return Plan(result=lambda: empty | rest)
        start = self._place(table)
        if start.until < 0:
            start = start._replace(until=table.version)
        reading = _ChangesPage(self.page_size(table), table, start)

        def result() -> Result:
            place = reading.stop or CursorPosition(since=start.until)
            return reading.arrays() | {
                "deleted": np.concatenate(reading.deleted),
                "cursor": cursor_text(epoch, table.row_order, *(n + 1 for n in place)),
                "more": reading.stop is not None,
            }

        shards = list(enumerate(table.shards))[start.shard :]
        tasks = [
            ShardTask([shard], partial(reading.visit, number, shard)) for number, shard in shards
        ]
        cost = table.cost_of_reading(self.values_read(table))
        return Plan(tasks, result, cost, cost, in_turn=True)

    def _place(self, table: SparseTable) -> CursorPosition:
        if self.cursor is None:
            return CursorPosition()
        if self.cursor == LATEST:
            return CursorPosition(since=table.version)
        row_order, numbers = self.read_cursor(table, len(CursorPosition._fields))
        since, until, *position = (number - 1 for number in numbers)
        if max(since, until) > table.version:
            raise stale("the server lost writes")
        if row_order != table.row_order and table.has_own_stamps:
            raise stale("another replica answered, or this one copied the table again")
        # After a restart the rows lie elsewhere, so the pass starts over.
        if row_order != table.row_order or min(position) < 0:
            return CursorPosition(since, until)
        return CursorPosition(since, until, *position)
