"""How each id has been used: tallies, age and time, each kept only where it is configured."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..arrays import F64, I64
from ..optimizers import Optimizer
from ..rows.records import Column, RowBatch
from .accessors import Tallies
from .config import SparseConfig


class WriteContext(NamedTuple):
    """The table as it was when an operation was committed."""

    config: SparseConfig
    stamp: int
    optimizer: Optimizer
    factor: float
    shrinks: int
    clock: float


class Usage:
    """Ages and decay are computed from when a row was last written, so `shrink` rewrites no row."""

    def __init__(self, config: SparseConfig) -> None:
        self.columns = {name: Column(np.float64) for name in config.tallies()}
        if config.accessor.tallies or config.eviction.max_unseen:
            self.columns["shrinks"] = Column(np.int64)
        if config.eviction.ttl_seconds:
            self.columns["clock"] = Column(np.float64)

    def start(self, batch: RowBatch, new: I64) -> None:
        for name in self.columns:
            batch[name][new] = 0

    def record(self, batch: RowBatch, pushed: Tallies, write: WriteContext) -> None:
        for name, total in self.tallies(batch, write).items():
            batch[name][:] = total + pushed.get(name, 0)
        for name in self.columns.keys() & {"shrinks", "clock"}:
            batch[name].fill(getattr(write, name))

    def tallies(self, batch: RowBatch, write: WriteContext) -> dict[str, F64]:
        """As they stand now, after the decay of the shrinks since they were stored."""
        tallies = {name: batch[name] for name in write.config.tallies()}
        accessor = write.config.accessor
        if accessor.tallies:
            left = accessor.retention() ** (write.shrinks - batch["shrinks"])
            tallies |= {name: batch[name] * left for name in accessor.tallies}
        return tallies

    def outlasts_shrink(self, batch: RowBatch, write: WriteContext) -> NDArray[np.bool_]:
        kept = np.ones((batch.count, 1), bool)
        kept &= write.config.accessor.keeps(self.tallies(batch, write))
        if max_unseen := write.config.eviction.max_unseen:
            kept &= write.shrinks - batch["shrinks"] < max_unseen
        return kept.reshape(-1)

    def describe(self, batch: RowBatch, write: WriteContext) -> dict[str, NDArray[Any]]:
        facts: dict[str, NDArray[Any]] = self.tallies(batch, write)
        facts |= write.config.accessor.derived(facts)
        if "shrinks" in self.columns:
            facts["unseen"] = write.shrinks - batch["shrinks"]
        if "clock" in self.columns:
            facts["idle_seconds"] = write.clock - batch["clock"]
        return {name: values.reshape(-1) for name, values in facts.items()}
