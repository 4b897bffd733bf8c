"""What the source says of a table, and the config that a replica of it has."""

from typing import NamedTuple, Self

import numpy as np

from paramserver.protocol.wire import Message

from ..engine.catalog import parse_config
from ..tables.base import TableConfig
from ..tables.rows.codecs import CODECS, RowType

# The fields that decide what a read gives. All others are about training.
_FOR_READS = (
    *("name", "kind", "initializer"),
    *("size", "shapes"),
    *("dim", "dtype", "padding_id", "namespace", "keep_keys", "workers"),
)


class Original(NamedTuple):
    """A table on the source, at one moment."""

    fields: Message  # those of its config that matter to a replica
    epoch: str
    revision: int
    layout: str | None
    versions: list[int | None]  # of each server's share
    seen_at: float  # on the monotonic clock, no later than that moment

    @classmethod
    def described(cls, description: Message, seen_at: float) -> Self:
        config, stats = description["config"], description["stats"]
        fields = {name: config[name] for name in _FOR_READS if name in config}
        # `sum` keeps no state. The bounds still apply to the first values of unknown ids.
        fields["optimizer"] = {"type": "sum", "weight_bounds": config["optimizer"]["weight_bounds"]}
        versions = [share.get("version") for share in stats.get("servers", [stats])]
        revision, layout = description.get("revision", 0), description.get("layout")
        return cls(fields, stats["epoch"], revision, layout, versions, seen_at)

    def is_same_table(self, other: Self) -> bool:
        """Whether a replica of one can be brought up to the other, and need not be built anew."""
        return (self.epoch, self.fields) == (other.epoch, other.fields)

    def has_same_weights(self, other: Self) -> bool:
        """A cluster of release 0.1.0 does not give each server's version, so it never has."""
        is_unwritten = None not in self.versions and self.versions == other.versions
        return is_unwritten and self.is_same_table(other)

    def replica_config(self, dtype: RowType | None) -> TableConfig:
        """Rows are never widened, which would take memory and could only add rounding."""
        own = self.fields.get("dtype", "float32")
        narrows = dtype is not None and "dim" in self.fields and _width(dtype) < _width(own)
        return parse_config(self.fields | ({"dtype": dtype} if narrows else {}))


def _width(dtype: RowType) -> int:
    return int(np.dtype(CODECS[dtype].element).itemsize)
