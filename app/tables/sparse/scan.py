"""Reading a whole table, a page at a time."""

import re
from abc import abstractmethod
from collections.abc import Callable
from functools import partial
from typing import NotRequired

import numpy as np
from pydantic import Field

from paramserver.protocol.text_keys import Keys

from ..arrays import I64, Ids, Matrix, TextKeys
from ..model import Count
from ..operation import CheckContext, Needs, Operation, public
from ..plan import Plan, Result, ShardTask
from ..refusals import invalid
from .cursors import CURSOR_JOINT, cursor_text, split_scan, stale
from .shard import SparseShard
from .table import SparseTable

_DEFAULT_PAGE_VALUES = 1 << 18


def _row_values(table: SparseTable) -> int:
    return table.dim + 2 + table.key_values()


class Paged(Operation[SparseTable]):
    target = SparseTable
    checked_by_owners = True

    cursor: str | None = Field(None, description="From the reply before.")
    limit: Count | None = Field(None, description="The most rows in the page.")

    def page_size(self, table: SparseTable) -> int:
        return self.limit or max(1, _DEFAULT_PAGE_VALUES // (table.dim + table.key_values()))

    def check(self, table: SparseTable, context: CheckContext) -> Needs:
        if not context.is_whole:
            self.check_cursor(table)
        fitting = max(1, context.max_values // _row_values(table))
        trimmed = self.model_copy(update={"limit": min(self.page_size(table), fitting)})
        return Needs(values=trimmed.values_read(table), instead=trimmed)

    @abstractmethod
    def check_cursor(self, table: SparseTable) -> None: ...

    def values_read(self, table: SparseTable) -> int:
        return min(self.page_size(table), table.row_count()) * _row_values(table)

    def read_cursor(self, table: SparseTable, numbers: int) -> tuple[str, list[int]]:
        """The order of rows that the cursor was made in, and its numbers."""
        match = re.fullmatch(rf"(\w+)-(\w+)((?:-[0-9]{{1,16}}){{{numbers}}})", self.cursor or "")
        if match is None and CURSOR_JOINT in (self.cursor or ""):
            raise stale("the number of servers changed")
        if match is None:
            raise invalid(f"cursor is not one that `{self.op}` returned; pass it on unchanged")
        if match[1] != table.epoch:
            raise stale("the table was cleared, loaded or created anew")
        return match[2], [int(number) for number in match[3][1:].split("-")]


class PageBuilder:
    """Rows collected from one shard after another, until there is no more room."""

    def __init__(self, room: int, table: SparseTable) -> None:
        self.room = room
        self._codec = table.shards[0].codec
        self._read = [table.shards[0].rows.batch(0, "id", *self._codec.names)]
        self._unfinished: list[Callable[[], None]] = []
        self._keys = [Keys.nulls(0)] if table.config.keep_keys else []

    def take(self, shard: SparseShard, rows: I64) -> int | None:
        """Add the rows that fit. Returns the first that does not, if any."""
        taken, left = rows[: self.room], rows[self.room :]
        batch, finish = shard.rows.read_later(taken, "id", *shard.codec.names)
        self._read.append(batch)
        self._unfinished.append(finish)
        if (keys := shard.rows.keys(taken)) is not None:
            self._keys.append(keys)
        self.room -= len(taken)
        return int(left[0]) if len(left) else None

    def arrays(self) -> Result:
        """It reads the rows that are on disk, now that no shard is locked."""
        for finish in self._unfinished:
            finish()
        ids = np.concatenate([batch["id"].reshape(-1) for batch in self._read])
        values = np.concatenate([self._codec.decode(batch) for batch in self._read])
        named = {"keys": Keys.concatenate(self._keys)} if self._keys else {}
        return {"ids": ids, "values": values, **named}


@public
class Scan(Paged):
    """List rows, until `cursor` is null. A row that is present throughout appears exactly once."""

    op = "scan"
    splitter = split_scan
    reply = {"ids": Ids, "values": Matrix, "keys": NotRequired[TextKeys], "cursor": str | None}
    example = {"limit": 100}

    def check_cursor(self, table: SparseTable) -> None:
        if self.cursor is not None and self.read_cursor(table, 2)[0] != table.row_order:
            raise stale("the server restarted, or a PATCH rewrote the rows")

    def plan(self, table: SparseTable) -> Plan:
        first_shard, first_row = self._start
        page, epoch = PageBuilder(self.page_size(table), table), table.epoch
        cursor = None

        def scan(number: int, shard: SparseShard) -> None:
            nonlocal cursor
            start = first_row if number == first_shard else 0
            for rows in shard.rows.sweep(start, chunk=max(1024, page.room + 1)):
                if cursor is not None:
                    return
                if (row := page.take(shard, rows)) is not None:
                    cursor = cursor_text(epoch, table.row_order, number, row)

        shards = list(enumerate(table.shards))[first_shard:]
        tasks = [ShardTask([shard], partial(scan, number, shard)) for number, shard in shards]
        cost = table.cost_of_reading(self.values_read(table))
        return Plan(tasks, lambda: page.arrays() | {"cursor": cursor}, cost, cost, in_turn=True)

    @property
    def _start(self) -> list[int]:
        return [int(number) for number in (self.cursor or "0-0").split("-")[-2:]]
