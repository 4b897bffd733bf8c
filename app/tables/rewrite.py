"""Making a table with another config from an existing one: for a PATCH, or as a copy.

The source gives its contents as parts in the new layout, and the new table loads them as it would
a checkpoint's. The source does not change, and nothing may write to it until the end.
"""

from typing import Any, NamedTuple

from .base import TableContext, build
from .operation import Growth, Needs
from .trainable import Trainable, TrainableConfig
from .views import PART_BYTES

_PARTS_AT_ONCE = 4  # as read, as converted, and as divided among the shards


class Conversion(NamedTuple):
    source: Trainable[Any]
    config: TrainableConfig

    @property
    def is_copy(self) -> bool:
        return self.config.name != self.source.name

    @property
    def keeps_round(self) -> bool:
        """Whether the pushes that are held for the open round go along."""
        return not self.is_copy and not self.source.changes_mode(self.config)

    def held_up(self, writes: bool = True) -> list[str]:
        """The tables whose writes, or whose reads, must wait. A barrier's rounds write too."""
        unwritable = [self.source.name, self.source.config.barrier] if writes else []
        return [self.config.name, *filter(None, unwritable)]

    def growth(self) -> Growth:
        """The whole new table, since the old one stays until that is complete."""
        source, config = self.source, self.config
        size = source.bytes_as(config) + config.overhead()
        # A dense sum that changes shards gains a count for each element.
        held = 2 * source.bytes_held() * self.keeps_round
        return Growth(new=size + held, mapped=min(size, 4 * PART_BYTES * config.shards))

    def needs(self, is_decided: bool) -> Needs:
        on_disk = 0 if is_decided else self.source.disk_bytes_as(self.config)
        self.config.check_storage(self.source.disk, on_disk)
        size = self.growth().new
        return Needs(growth=size, scratch=_PARTS_AT_ONCE * min(size, PART_BYTES), rewrites=True)


class Rewrite:
    """Make it on the event loop, while no write to the source runs. Then `run` it in a thread."""

    def __init__(self, conversion: Conversion, epoch: str) -> None:
        source, config = self.conversion = conversion
        table = build(config, epoch, TableContext(source.tables, source.share, source.disk))
        assert isinstance(table, Trainable)
        self.table = table
        state = source.state(conversion.keeps_round) | {"epoch": epoch}
        if conversion.is_copy:
            state["ancestry"] = {}
        else:
            table.created_with, table.activity = source.created_with, source.activity
            table.held_cost = source.held_cost
        table.inherit(source, state)
        self._received = source.received
        replaced = source.nbytes() + source.bytes_held() + source.bytes_promised()
        # All the memory that this takes, until it ends.
        self.nbytes = conversion.growth().new + replaced * (not conversion.is_copy)

    def run(self) -> None:
        source, config = self.conversion
        own = source.converted(config, source.share, self.conversion.keeps_round)
        self.table.fill(own, self._received)
        if source.disk is not None and (source.verification() or self.table.verification()):
            source.disk.wants_snapshot = True  # Otherwise a restart would do all this again.
