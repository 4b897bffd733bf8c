"""A sparse table's contents, as parts that a table with another config can load."""

from collections.abc import Iterator, Sequence
from contextlib import closing

import numpy as np

from ..arrays import F32, U64
from ..plan import Result
from ..rows.codecs import saved_weights
from . import serialization
from .config import SparseConfig
from .shard import SparseShard
from .usage import Usage, WriteContext

_BLOCK_VALUES = 1 << 20  # so that rows which grow much wider still make small parts


def deleted(shards: Sequence[SparseShard], config: SparseConfig, now: int) -> Result:
    """What readers of `changes` have yet to hear of, in order, with a row that becomes padding."""
    floor = max(shard.deletions.floor for shard in shards)
    listed = [shard.deletions.listed(floor) for shard in shards]
    if config.padding_id is not None:
        padding = np.array([config.padding_id], np.uint64)
        if any(shard.rows.find(padding)[0][0] >= 0 for shard in shards):
            listed.append((padding, np.array([now])))
    ids, stamps = map(np.concatenate, zip(*listed, strict=True))
    order = np.argsort(stamps, kind="stable")
    return {"part": "deleted", "ids": ids[order], "stamps": stamps[order]}


def parts(
    shards: Sequence[SparseShard], old: WriteContext, config: SparseConfig, with_open_round: bool
) -> Iterator[Result]:
    kinds = {"rows", "held", *(["pending"] if config.max_pending() else [])}
    step = max(1, _BLOCK_VALUES // config.dim)
    with closing(serialization.view(shards, None, with_open_round)) as view:
        while (part := view.next_part()) is not None:
            if part["part"] not in kinds:
                continue
            if not config.keep_keys:
                part.pop("keys", None)
            if config.padding_id is not None:
                part = serialization.select(part, part["ids"] != np.uint64(config.padding_id))
            if part["part"] == "held":
                yield _held(part, config)
                continue
            for start in range(0, len(part["ids"]), step):
                block = serialization.select(part, slice(start, start + step))
                weights = _weights(block, old.config, config) if "values" in block else {}
                yield block | _usage(block, old, config) | weights


def _weights(part: Result, old: SparseConfig, config: SparseConfig) -> Result:
    """In float32, which `load` narrows. A row that keeps its dim and dtype keeps its bits."""
    count, kept = len(part["ids"]), config.optimizer.slots_kept_from(old.optimizer)
    values = saved_weights(part, old.dim)[:, : config.dim]
    if config.dim > old.dim:
        values = np.hstack([values, _first_values(part["ids"], config)[:, old.dim :]])
    converted: Result = {"values": values}
    for name, slot in config.optimizer.slots().items():
        state = np.full((count, slot.width(config.dim)), slot.initial, slot.dtype)
        if name in kept:
            state[:, : old.dim] = part[f"state_{name}"][:, : config.dim]
        converted[f"state_{name}"] = state
    return converted


def _first_values(ids: U64, config: SparseConfig) -> F32:
    seeds = np.full_like(ids, config.initializer.seed_of(config.name))
    return config.optimizer.bound(config.initializer.rows(seeds, ids, config.dim))


def _usage(part: Result, old: WriteContext, config: SparseConfig) -> Result:
    """Tallies that appear start at 0, and ages from now."""
    fresh = {"shrinks": old.shrinks, "clock": old.clock}
    before, now = old.config.accessor, config.accessor
    if before.tallies and now.tallies and before.retention() != now.retention():
        # Decay is computed from a row's age, so what is due at the old rate is settled first.
        left = before.retention() ** (old.shrinks - part["shrinks"])
        part = part | {name: part[name] * left for name in before.tallies}
        del part["shrinks"]
    shape = len(part["ids"]), 1
    return {
        name: part[name] if name in part else np.full(shape, fresh.get(name, 0), column.dtype)
        for name, column in Usage(config).columns.items()
    }


def _held(part: Result, config: SparseConfig) -> Result:
    """Where occurrences were not being counted, each held gradient stands for one."""
    names = config.pushed_tallies()
    occurrences = part.get("count", np.ones((len(part["ids"]), 1)))
    tallies = {name: part.get(name, occurrences * (name != "clicks")) for name in names}
    kept = ("part", "worker", "ids", "grads", "keys")
    return {name: part[name] for name in kept if name in part} | tallies
