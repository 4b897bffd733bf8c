"""The sparse table."""

import secrets
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np

from ..arrays import I64, U64
from ..base import Plan, Result, Step, Table
from ..rows.hashing import partition
from ..trainable import Trainable
from .config import SparseConfig
from .shard import SparseShard


class SparseTable(Trainable[SparseConfig]):
    def __init__(self, config: SparseConfig, epoch: str, tables: Mapping[str, Table[Any]]) -> None:
        super().__init__(config, epoch, tables)
        self.dim = config.dim
        self.shards = [SparseShard(config) for _ in range(config.shards)]
        # Names this arrangement of rows in memory, which is what a scan's cursor points into.
        self.arrangement = secrets.token_hex(4)

    def reset(self) -> Plan:
        return Plan([Step(shard, shard.reset) for shard in self.shards], cost=self.row_count())

    def row_count(self) -> int:
        return sum(len(shard.rows) for shard in self.shards)

    def stats(self) -> Result:
        size = sum(shard.rows.nbytes for shard in self.shards)
        return super().stats() | {"rows": self.row_count(), "bytes": size}

    def steps(self, ids: U64, work: Callable[[SparseShard, U64, I64], object]) -> list[Step]:
        """`work` for each shard that has some of `ids`, given those and their places in `ids`.

        Padding goes to no shard.
        """
        steps = []
        for shard, (own, places) in zip(self.shards, partition(ids, len(self.shards)), strict=True):
            if self.config.padding_id is not None:
                kept = own != np.uint64(self.config.padding_id)
                own, places = own[kept], places[kept]
            if len(own):
                steps.append(Step(shard, partial(work, shard, own, places)))
        return steps
