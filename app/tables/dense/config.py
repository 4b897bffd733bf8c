"""The config of a dense table."""

import math
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import Field, model_validator

from paramserver.protocol.layout import Share

from ..initializers import Constant
from ..model import Count, Model
from ..trainable import AnyInitializer, TrainableConfig

SMALLEST_SHARD = 65_536
_SHARD_OVERHEAD, _ENTRY_OVERHEAD = 2048, 2048


class Shape(Model):
    name: str = Field(min_length=1, max_length=256)
    shape: list[Count] = Field(max_length=16)


class Entry(NamedTuple):
    start: int
    size: int
    shape: tuple[int, ...]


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

    def entries(self) -> dict[str, Entry]:
        found, start = {}, 0
        for entry in self.shapes or ():
            found[entry.name] = Entry(start, math.prod(entry.shape), tuple(entry.shape))
            start += found[entry.name].size
        return found

    def home(self, share: Share) -> int | None:
        return share.home_of(self.name) if self.optimizer.needs_whole_rows() else None

    def section(self, share: Share) -> range:
        if (home := self.home(share)) is None:
            return share.section(self.length)
        return range(self.length if home == share.rank else 0)

    def places(self, share: Share) -> list[range]:
        return [self.section(share)]

    def bytes_needed(self, share: Share) -> int:
        section = self.section(share)
        size = section.stop - section.start  # which may be too large for len()
        return 4 * (size + sum(slot.width(size) for slot in self.optimizer.slots().values()))

    def overhead(self) -> int:
        # By `size`, since adding up the shapes would be slow.
        shards = 1 + min(self.shards, (self.size or 2**63) // SMALLEST_SHARD)
        entries = len(self.shapes or ())
        return super().overhead() + _SHARD_OVERHEAD * shards + _ENTRY_OVERHEAD * entries
