"""The same table in RocksDB, in the trainer's own process, with Adagrad in numpy."""

from pathlib import Path
from typing import Any

import numpy as np
from rocksdict import BlockBasedOptions, Cache, DBCompressionType, Options, Rdict, WriteBatch

from .disk_workload import DIM, RATE, ROW_BYTES, Ids, Values

_NEW_ROW = bytes(ROW_BYTES)


class RocksTable:
    """Like ours, it logs each write without waiting for the disk, and keeps its index in memory.

    Half of `memory` caches blocks, and half takes writes. Its index and filters come on top.
    """

    def __init__(self, folder: Path, memory: int) -> None:
        blocks, options = BlockBasedOptions(), Options(raw_mode=True)
        blocks.set_block_cache(Cache(memory // 2))
        blocks.set_bloom_filter(10, False)
        options.set_block_based_table_factory(blocks)
        options.set_write_buffer_size(memory // 4)
        options.set_max_write_buffer_number(2)
        options.set_memtable_prefix_bloom_ratio(0.02)
        options.set_memtable_whole_key_filtering(True)
        options.set_compression_type(DBCompressionType.none())  # Real weights do not compress.
        options.set_level_compaction_dynamic_level_bytes(True)
        self.database: Any = Rdict(str(folder), options)
        self._pulled = self._read(np.empty(0, np.uint64))

    def push(self, ids: Ids, grads: Values) -> None:
        self._update(*self._read(ids), grads)

    def pull(self, ids: Ids) -> Values:
        _, rows, places = self._read(ids)
        return rows[places, :DIM]

    def step(self, ids: Ids, grads: Values, next_ids: Ids) -> Values:
        """It updates the rows that it pulled last, so it reads each only once."""
        self._update(*self._pulled, grads)
        _, rows, places = self._pulled = self._read(next_ids)
        return rows[places, :DIM]

    def _read(self, ids: Ids) -> tuple[list[bytes], Values, Any]:
        unique, places = np.unique(ids, return_inverse=True)
        keys = unique.astype(">u8").view("V8").tolist()  # in RocksDB's own order
        values = bytearray().join([value or _NEW_ROW for value in self.database.get(keys)])
        return keys, np.frombuffer(values, np.float32).reshape(-1, 2 * DIM), places

    def _update(self, keys: list[bytes], rows: Values, places: Any, grads: Values) -> None:
        total = np.empty((len(keys), DIM), np.float32)
        total[places] = grads
        if len(keys) < len(places):
            kept = np.empty(len(keys), np.int64)
            kept[places] = np.arange(len(places))
            repeats = np.flatnonzero(kept[places] != np.arange(len(places)))
            np.add.at(total, places[repeats], grads[repeats])
        rows[:, DIM:] += np.square(total)
        rows[:, :DIM] -= RATE * total / (np.sqrt(rows[:, DIM:]) + 1e-10)
        batch = WriteBatch(raw_mode=True)
        for key, value in zip(keys, rows.view(f"V{ROW_BYTES}")[:, 0].tolist(), strict=True):
            batch.put(key, value)
        self.database.write(batch)
