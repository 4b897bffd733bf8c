"""The dense table and its config."""

import math
from collections.abc import Sequence
from functools import partial
from itertools import pairwise
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import Field, model_validator

from paramserver.protocol.layout import Share, home_of, overlap

from ..activity import mean_square
from ..base import TableContext, kind
from ..initializers import Constant
from ..model import Count, Model
from ..plan import Plan, Result, ShardTask
from ..refusals import invalid, quoted
from ..trainable import AnyInitializer, Pour, Trainable, TrainableConfig
from ..views import View
from .shard import DenseShard

_SMALLEST_SHARD = 65_536
_SHARD_OVERHEAD, _ENTRY_OVERHEAD = 2048, 2048


class Shape(Model):
    name: str = Field(min_length=1, max_length=256)
    shape: list[Count] = Field(max_length=16)


class DenseConfig(TrainableConfig):
    kind: Literal["dense"] = "dense"
    size: Count | None = None
    shapes: Annotated[list[Shape], Field(min_length=1)] | None = None
    initializer: AnyInitializer = Constant()
    examples = {
        "tower": {"size": 3, "optimizer": {"type": "adam"}},
        "held": {"size": 3, "optimizer": {"type": "sgd"}, "mode": "sync"},
    }

    @model_validator(mode="before")
    @classmethod
    def _without_accessor(cls, fields: Any) -> Any:
        """Paddle's configs name one for every table. A dense table always merges by sum."""
        if isinstance(fields, dict) and fields.get("accessor") in ("CommMergeAccessor", "default"):
            return {name: value for name, value in fields.items() if name != "accessor"}
        return fields

    @model_validator(mode="after")
    def _has_one_size(self) -> Self:
        if self.size is None and self.shapes is None:
            raise ValueError("give either `size` or `shapes`")
        if self.size not in (None, self.length):
            raise ValueError(f"size is {self.size} but shapes hold {self.length}; give only one")
        if self.shapes and len({entry.name for entry in self.shapes}) < len(self.shapes):
            raise ValueError("shapes: two entries have the same name")
        return self

    @property
    def length(self) -> int:
        return sum(math.prod(entry.shape) for entry in self.shapes or ()) or self.size or 0

    def with_own_seeds(self) -> Self:
        return self.model_copy(update={"initializer": self.initializer.seeded(self.name)})

    def home(self, servers: int) -> int | None:
        return home_of(self.name, servers) if self.optimizer.needs_whole_rows() else None

    def section(self, share: Share) -> range:
        home = self.home(share.servers)
        if home is None:
            return share.section(self.length)
        return range(self.length if home == share.rank else 0)

    def sources(self, share: Share, saved_by: int) -> list[int]:
        sections = (self.section(Share(rank, saved_by)) for rank in range(saved_by))
        found = [rank for rank, saved in enumerate(sections) if overlap(saved, self.section(share))]
        return found or super().sources(share, saved_by)

    def bytes_needed(self, share: Share) -> int:
        section = self.section(share)
        size = section.stop - section.start  # which may be too large for len()
        return 4 * (size + sum(slot.width(size) for slot in self.optimizer.slots().values()))

    def overhead(self) -> int:
        # By `size`, since adding up the shapes would be slow.
        shards = 1 + min(self.shards, (self.size or 2**63) // _SMALLEST_SHARD)
        entries = len(self.shapes or ())
        return super().overhead() + _SHARD_OVERHEAD * shards + _ENTRY_OVERHEAD * entries


class Entry(NamedTuple):
    start: int
    size: int
    shape: tuple[int, ...]


@kind(DenseConfig)
class DenseTable(Trainable[DenseConfig]):
    shards: list[DenseShard]

    def __init__(self, config: DenseConfig, epoch: str, context: TableContext) -> None:
        super().__init__(config, epoch, context)
        self.size = config.length
        self._nbytes = config.bytes_needed(self.share)
        self.section = section = config.section(self.share)
        most = 1 if config.optimizer.needs_whole_rows() else config.shards
        count = min(most, math.ceil(len(section) / _SMALLEST_SHARD))
        bounds = [section.start + len(section) * n // max(count, 1) for n in range(count + 1)]
        self.shards = [DenseShard(*span, config.optimizer) for span in pairwise(bounds)]
        self.entries: dict[str, Entry] = {}
        start = 0
        for entry in config.shapes or ():
            self.entries[entry.name] = Entry(start, math.prod(entry.shape), tuple(entry.shape))
            start += self.entries[entry.name].size

    def entry(self, name: str | None) -> Entry:
        """Where the entry of `shapes` with this name lies, or without a name the whole table."""
        if name is None:
            return Entry(0, self.size, (self.size,))
        if name not in self.entries:
            known = quoted(list(self.entries)) if self.entries else "no `shapes`"
            raise invalid(f"name: there is no entry {quoted(name)}; the table has {known}")
        return self.entries[name]

    @classmethod
    def apply_held(cls, pours: Sequence[tuple[Self, Pour]]) -> list[ShardTask]:
        return [
            ShardTask([shard], partial(shard.pour, workers, divisor, optimizer, factor))
            for table, (workers, divisor, optimizer, factor, _) in pours
            for shard in table.shards
        ]

    def mean_square(self, shard: DenseShard) -> float | None:
        return mean_square(shard.weights)

    def norm_length(self) -> int:
        return len(self.section)

    def nbytes(self) -> int:
        return self._nbytes

    def reset(self) -> Plan:
        initializer = self.config.initializer
        tasks = [
            ShardTask([shard], partial(shard.reset, self.name, initializer))
            for shard in self.shards
        ]
        return Plan(tasks, cost=4 * len(self.section))

    def view(self, since: int | None, with_open_round: bool) -> View:
        held = [part for shard in self.shards if with_open_round for part in shard.held_parts()]
        return View(held, [shard.view() for shard in self.shards], copied_at_once=self._nbytes)

    def load(self, part: Result, origin: Share) -> None:
        for shard in self.shards:
            shard.load(part)

    def stats(self) -> Result:
        return super().stats() | {"rows": len(self.section)}
