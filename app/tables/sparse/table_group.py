"""A pull or a push whose ids are those of several tables, end to end."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple, Self

import numpy as np
from pydantic import Field, model_validator

from paramserver.protocol.groups import row_spans

from ..arrays import F32, U64, check_magnitudes
from ..model import Index
from ..operation import Operation
from ..plan import ShardTask
from ..refusals import at_fault, invalid
from ..rows.segments import Mask, Segments, partition
from .bags import Bags
from .shard_group import ShardGroup
from .table import SparseTable, group_of


class Alike(NamedTuple):
    """The tables of a group that have one `likeness`."""

    tables: list[SparseTable]
    bounds: list[tuple[int, int, int]]  # for each: where its ids start and stop, and its shards

    def id_count(self) -> int:
        return sum([stop - start for start, stop, _ in self.bounds])

    def tasks(
        self, ids: U64, kept: Mask | None, cost: int, work: Callable[[ShardGroup, Segments], Any]
    ) -> Iterator[ShardTask]:
        shards, segments = group_of(self.tables), partition(ids, self.bounds, kept)
        cuts = shards.cuts(cost)
        for first, stop in cuts:
            part = shards if len(cuts) == 1 else shards.between(first, stop)
            own = segments if len(cuts) == 1 else segments.between(first, stop)
            if len(own.ids):
                yield ShardTask(part.shards, partial(work, part, own))


class OnTables(Bags, Operation[SparseTable]):
    """Without `tables`, the group is the one table that it is sent to."""

    target = SparseTable

    tables: list[str] | None = Field(
        None,
        description="Distinct tables of one dim, the first being the one that this is sent to.",
    )
    lengths: list[Index] | None = Field(None, description="How many of `ids` each table has.")

    @model_validator(mode="after")
    def _lengths_fit_tables(self) -> Self:
        if self.tables is None and self.lengths is None:
            return self
        if not self.tables or len(self.tables) != len(self.lengths or ()):
            raise ValueError("give one or more `tables`, and one of `lengths` for each")
        if len(set(self.tables)) < len(self.tables):
            raise ValueError("`tables` names a table twice; make that two operations")
        if (total := sum(self.lengths or ())) != self.id_count:
            raise ValueError(f"`lengths` add up to {total}, but there are {self.id_count} ids")
        if self.offsets is not None:
            ends = np.cumsum(self.lengths or ())
            if (self.offsets[self.offsets.searchsorted(ends)] != ends).any():
                raise ValueError(
                    "a bag has ids of two tables; `offsets` must have each table's end"
                )
        return self

    def table_names(self) -> Sequence[str] | None:
        return self.tables

    def alike(self, first: SparseTable) -> list[Alike]:
        if self.tables is None or self.lengths is None:
            return [Alike([first], [(0, len(self.ids), len(first.shards))])]
        found: dict[str, Alike] = {}
        start, catalog = 0, first.tables
        for name, length in zip(self.tables, self.lengths, strict=True):
            table: SparseTable = catalog[name]  # type: ignore[assignment]
            if (alike := found.get(likeness := table.likeness)) is None:
                alike = found[likeness] = Alike([], [])
            alike.tables.append(table)
            alike.bounds.append((start, start := start + length, len(table.shards)))
        return list(found.values())

    def spans(self, first: SparseTable) -> Sequence[tuple[SparseTable, slice]]:
        if self.tables is None or self.lengths is None:
            return super().spans(first)
        tables: list[Any] = [first.tables[name] for name in self.tables]
        return list(zip(tables, row_spans(self.lengths, None), strict=True))

    def check_dims(self, first: SparseTable, groups: Sequence[Alike]) -> None:
        for alike in groups:
            if (table := alike.tables[0]).dim != first.dim:
                detail = f"its dim is {table.dim}, and that of {first.name!r} is {first.dim}"
                raise at_fault(invalid(f"{detail}; make that two operations"), table.name)

    def check_row_magnitudes(self, name: str, values: F32) -> None:
        """There is one of `values` for each id or bag. A refusal counts within its own table."""
        ids = self.ids if self.offsets is None else None
        try:
            check_magnitudes(name, values, ids)
        except ValueError:
            if self.tables is None or self.lengths is None:
                raise
            spans = row_spans(self.lengths, self.offsets)
            for table, span in zip(self.tables, spans, strict=True):
                try:
                    check_magnitudes(name, values[span], None if ids is None else ids[span])
                except ValueError as error:
                    raise at_fault(invalid(str(error)), table) from None

    def kept(self, groups: Sequence[Alike]) -> Mask | None:
        """Which ids are not their table's padding, or None if no table has any."""
        kept = None
        for tables, bounds in groups:
            for table, (start, stop, _) in zip(tables, bounds, strict=True):
                if (padding_id := table.config.padding_id) is not None:
                    kept = np.ones(len(self.ids), bool) if kept is None else kept
                    np.not_equal(self.ids[start:stop], np.uint64(padding_id), out=kept[start:stop])
        return kept
