"""How each id has been used: tallies, age and time, each kept only where it is configured."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..arrays import F64, I64
from ..optimizers import Optimizer
from ..rows.records import Column, Slab
from .accessors import Tallies
from .config import SparseConfig


class Moment(NamedTuple):
    """The table as it was when an operation was committed."""

    config: SparseConfig
    stamp: int
    optimizer: Optimizer
    factor: float
    shrinks: int
    clock: float


class Usage:
    """Ages and decay are reckoned from when a row was last written, so `shrink` rewrites no row."""

    def __init__(self, config: SparseConfig) -> None:
        self.columns = {name: Column(np.float64) for name in config.tallies()}
        if config.accessor.tallies or config.eviction.max_unseen:
            self.columns["shrinks"] = Column(np.int64)
        if config.eviction.ttl_seconds:
            self.columns["clock"] = Column(np.float64)

    def start(self, slab: Slab, new: I64) -> None:
        for name in self.columns:
            slab[name][new] = 0

    def record(self, slab: Slab, pushed: Tallies, now: Moment) -> None:
        for name, total in self.tallies(slab, now).items():
            slab[name][:] = total + pushed.get(name, 0)
        for name in self.columns.keys() & {"shrinks", "clock"}:
            slab[name].fill(getattr(now, name))

    def tallies(self, slab: Slab, now: Moment) -> dict[str, F64]:
        """As they stand now, after the decay of the shrinks since they were stored."""
        tallies = {name: slab[name] for name in now.config.tallies()}
        accessor = now.config.accessor
        if accessor.tallies:
            left = accessor.retention() ** (now.shrinks - slab["shrinks"])
            tallies |= {name: slab[name] * left for name in accessor.tallies}
        return tallies

    def outlasts_shrink(self, slab: Slab, now: Moment) -> NDArray[np.bool_]:
        kept = np.ones((slab.count, 1), bool)
        kept &= now.config.accessor.keeps(self.tallies(slab, now))
        if max_unseen := now.config.eviction.max_unseen:
            kept &= now.shrinks - slab["shrinks"] < max_unseen
        return kept.reshape(-1)

    def describe(self, slab: Slab, now: Moment) -> dict[str, NDArray[Any]]:
        facts: dict[str, NDArray[Any]] = self.tallies(slab, now)
        facts |= now.config.accessor.derived(facts)
        if "shrinks" in self.columns:
            facts["unseen"] = now.shrinks - slab["shrinks"]
        if "clock" in self.columns:
            facts["idle_seconds"] = now.clock - slab["clock"]
        return {name: values.reshape(-1) for name, values in facts.items()}
