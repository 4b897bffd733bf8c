"""The sparse table."""

import secrets
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, Self

import numpy as np

from paramserver.protocol.layout import Share, overlaps
from paramserver.protocol.text_keys import Keys

from ..activity import mean_square
from ..arrays import I64, U64
from ..base import SavedCounts, TableContext, kind
from ..disk.store import DiskStore
from ..operation import Claims, Fetch, Growth, Operation, internal
from ..plan import THREAD_COST, Plan, Result, ShardTask
from ..refusals import invalid
from ..rows.recency import SCRATCH_A_ROW
from ..rows.segments import Mask, distinct, partition
from ..trainable import HELD_OVERHEAD, PUSHER_OVERHEAD, PourStep, Trainable
from ..views import View
from . import conversion, moving, serialization
from .config import SparseConfig
from .fetching import Hits, Verification
from .gradients import held_key_bytes
from .shard import SparseShard
from .shard_group import ShardGroup
from .storage import OnDisk
from .usage import Usage, WriteContext

_TICK_SLACK = 0.1
_SAMPLED_VALUES = 8192
_ALIKE = {
    "dim",
    "dtype",
    "keep_keys",
    "optimizer",
    "mode",
    "barrier",
    "reduce",
    "global_step",
    "shards",
    "frozen",
}


@kind(SparseConfig)
class SparseTable(Trainable[SparseConfig]):
    shards: list[SparseShard]
    has_own_stamps = False  # On a replica, they mean nothing to other tables of the same epoch.

    def __init__(self, config: SparseConfig, epoch: str, context: TableContext) -> None:
        super().__init__(config, epoch, context)
        self.dim = config.dim
        self._divide(config.shard_count())
        self.row_bytes = self.shards[0].most_row_bytes()
        self._deleted_later: serialization.DeletedLater | None = None  # while it is being loaded
        # Rows lie in another order after a restart, and this tells a cursor so.
        self.row_order = secrets.token_hex(4)
        self._likeness: tuple[SparseConfig | None, str] = None, ""  # and the config it is for
        self.shrinks = 0
        # Seconds that the table has been served. It stands still while the server is down.
        self.clock = 0.0
        self._last_tick: float | None = None
        self._rewritten = 0  # the version at which its rows got their present layout
        self.recoded = 0  # the version at which its dtype changed, which rounds rows unstamped
        self.hits = Hits()
        self.survey: moving.Survey | None = None  # for the next step of a resize
        self._rows_coming = 0  # while a rewrite fills it

    def _divide(self, count: int) -> None:
        config, (rank, servers, *_) = self.config, self.share
        self.shards = [
            SparseShard(config, rank * count + n, servers * count, count, self.disk)
            for n in range(count)
        ]
        moving.apportion(self.shards, self.share)

    @classmethod
    def bytes_to_load(
        cls, config: SparseConfig, share: Share, saved: Mapping[Share, SavedCounts]
    ) -> int:
        """By the count of rows, since the saved bytes include those of deleted ones."""
        shard, total = SparseShard(config, 0, 1), 0
        for origin, counts in saved.items():
            size = shard.least_bytes(counts.rows, counts.state.get("pending", 0))
            size += counts.state.get("key_bytes", 0)
            slots = sum(map(len, overlaps(origin.slots(), share.slots())))
            total += size * slots // max(1, origin.slot_count())
        return total

    @property
    def held_id_bytes(self) -> int:
        """The most memory that a held push takes for each id."""
        if (config := self.config).mode != "sync":
            return 0
        return 8 * (1 + len(config.pushed_tallies())) + 4 * config.dim

    @property
    def held_overhead(self) -> int:
        return (HELD_OVERHEAD * len(self.shards) + PUSHER_OVERHEAD) * (self.config.mode == "sync")

    def write_context(self, lr: float | None = None) -> WriteContext:
        optimizer = self.optimizer_at(lr)
        return WriteContext(
            self.config, self.version, optimizer, self.factor(), self.shrinks, self.clock
        )

    def reset(self) -> Plan:
        return Plan(self.on_every_shard(SparseShard.reset), cost=self.row_count())

    @property
    def likeness(self) -> str:
        """Tables that agree in this can be read and updated together."""
        if self._likeness[0] is not (config := self.config):
            # Such tables keep a clock, a count or a bound of their own.
            is_apart = (
                self.shards[0].usage.columns or config.max_pending() or config.eviction.max_rows
            )
            apart = (config.name if is_apart else "") + f"/{config.storage.type}"
            self._likeness = config, sys.intern(apart + config.model_dump_json(include=_ALIKE))
        return self._likeness[1]

    @classmethod
    def apply_held(cls, pours: Sequence[tuple[Self, PourStep]]) -> list[ShardTask]:
        alike: dict[object, list[tuple[Self, PourStep]]] = {}
        for table, pour in pours:
            key = table.likeness, pour.divisor, pour.optimizer.lr, pour.factor
            alike.setdefault(key, []).append((table, pour))
        tasks = []
        for own in alike.values():
            table, (workers, divisor, optimizer, factor, _) = own[0]
            write = table.write_context()._replace(optimizer=optimizer, factor=factor)
            group, cost = group_of([each for each, _ in own]), sum(pour.cost for _, pour in own)
            for first, stop in group.cuts(cost):
                part = group.between(first, stop)
                tasks.append(ShardTask(part.shards, partial(part.pour, workers, divisor, write)))
        return tasks

    def _take_pour(self, workers: Sequence[int], mean_over: int, factor: float) -> PourStep:
        pour = super()._take_pour(workers, mean_over, factor)
        return pour._replace(cost=self.cost_of_reading(pour.cost))

    def cost_of_reading(self, cost: int) -> int:
        """For work whose rows were not fetched. It may wait for the disk, so it needs a thread."""
        return max(cost, THREAD_COST) if self.config.is_on_disk else cost

    def disk_stores(self) -> list[DiskStore]:
        return [shard.rows for shard in self.shards if isinstance(shard.rows, DiskStore)]

    def verification(self) -> Sequence[Fetch]:
        return [Verification(self.disk_stores())] if self.config.is_on_disk else ()

    def disk_bytes_as(self, config: SparseConfig) -> int:
        store = SparseShard(config, 0, 1).rows
        return self.row_count() * store.slot_size if isinstance(store, DiskStore) else 0

    def reconfigure(self, config: SparseConfig) -> Plan:
        storage, tasks = config.storage, []
        if isinstance(storage, OnDisk) and storage != self.config.storage:
            tasks = self.on_every_shard(lambda shard: shard.set_storage(storage))
        return Plan.of_all([Plan(tasks), super().reconfigure(config)])

    def timed_operation(self, now: float) -> Operation[Any] | None:
        ttl = self.config.eviction.ttl_seconds
        if ttl is None or self.config.frozen:
            self._last_tick = None
            return None
        if self._last_tick is None or self.row_count() == 0:
            self._last_tick = now
        if now - self._last_tick < _longest_tick(ttl) - _TICK_SLACK:
            return None
        seconds, self._last_tick = now - self._last_tick, now
        return Tick(seconds=min(seconds, _longest_tick(ttl)))

    def must_rewrite(self, config: SparseConfig) -> bool:
        return _row_format(self.config) != _row_format(config) or super().must_rewrite(config)

    def check_conversion(self, config: SparseConfig) -> None:
        if config.namespace != self.config.namespace and config.keep_keys and self.config.keep_keys:
            raise invalid(
                "rows keep their ids, which their keys would not give in another namespace; "
                "`scan` the table, and set its rows by `keys` in a new one"
            )
        super().check_conversion(config)

    def bytes_as(self, config: SparseConfig) -> int:
        count = config.shard_count()
        empty = SparseShard(config, 0, 1, count)
        pending = sum(len(shard.pending.rows) for shard in self.shards)
        rows = count * empty.nbytes(config, -(-self.row_count() // count))
        rows += self.key_bytes() * config.keep_keys
        return rows + (pending * empty.pending_bytes() if config.max_pending() else 0)

    def converted(
        self, config: SparseConfig, share: Share, with_open_round: bool
    ) -> Iterator[Result]:
        if config.name == self.name:
            yield conversion.deleted(self.shards, config, self.version)
        yield from conversion.parts(self.shards, self.write_context(), config, with_open_round)

    def inherit(self, source: Self, state: Result) -> None:
        saved, is_copy = state["shards"], source.name != self.name
        floor = state["version"] if is_copy else max(shard["floor"] for shard in saved)
        shards = [_new_shard_state(floor) for _ in self.shards]
        for number, shard in enumerate(() if is_copy else saved):
            for count in ("evicted", "forgotten"):
                shards[number % len(shards)][count] += shard[count]
        self.restore(state | {"shards": shards, "rewritten": state["version"]})
        if self.config.dtype != source.config.dtype:
            self.recoded = self.version
        self._rows_coming = source.row_count()

    def fill(self, *parts: Iterable[Result]) -> None:
        super().fill(*parts)
        self._rows_coming = 0

    def start_like(self, state: Result) -> None:
        shards = [_new_shard_state(state["version"]) for _ in state["shards"]]
        self.prepare_load(state)
        self.restore(state | {"shards": shards, "rewritten": state["version"]})

    def departure(self, taker: Share) -> Iterable[Result]:
        survey, slots = self.survey, overlaps(self.share.slots(), taker.slots())
        return moving.departure(
            self.shards, survey if survey and slots == [survey.slots] else None, taker, self.clock
        )

    def move(self, share: Share) -> Plan:
        """Cursors and deltas cannot follow rows to another server, so they all start again."""
        gives = share.slot_count() < self.share.slot_count()
        left = [part for part in self.received if part["part"] == "left"]
        arrived = [part for part in self.received if part["part"] != "left"]
        stamps = [int(part["stamps"].max()) for part in arrived if "stamps" in part]
        self.version = max([self.version, *stamps])
        super().move(share)
        self._rewritten = version = self.version
        self.row_order, self.survey = secrets.token_hex(4), None
        shards, clock = self.shards, self.clock

        def move() -> None:
            moving.apportion(shards, share)
            for shard in shards:
                shard.deletions.forget_until(version)
                shard.writes.floor = version
                if gives:
                    moving.leave(shard, share, left)
            moving.arrive(shards, arrived, share, clock)

        rows = sum(len(part["ids"]) for part in self.received)
        return Plan([ShardTask(shards, move)], cost=self.cost_of_reading(rows * (self.dim + 8)))

    def state(self, with_open_round: bool) -> Result:
        shards = [
            {"evicted": s.evicted, "forgotten": s.pending.forgotten, "floor": s.deletions.floor}
            for s in self.shards
        ]
        own = {"shrinks": self.shrinks, "clock": self.clock, "shards": shards}
        if self._rewritten:
            own["rewritten"] = self._rewritten
        if self.recoded:
            own["recoded"] = self.recoded
        if self.config.max_pending():  # which tells beforehand whether a load fits
            own["pending"] = sum(len(shard.pending.rows) for shard in self.shards)
        if self.config.keep_keys:
            own["key_bytes"] = self.key_bytes()
        return super().state(with_open_round) | own

    def restore(self, state: Result) -> None:
        super().restore(state)
        self.shrinks, self.clock, self._deleted_later = state["shrinks"], state["clock"], None
        self._rewritten, self.recoded = state.get("rewritten", 0), state.get("recoded", 0)
        for shard, saved in zip(self.shards, state["shards"], strict=True):
            shard.evicted, shard.pending.forgotten = saved["evicted"], saved["forgotten"]
            shard.deletions.forget_until(saved["floor"])
            shard.writes.floor = self.version
        for store in self.disk_stores():
            store.end_reopening()

    def restore_resharded(self, states: Sequence[Result]) -> None:
        fresh = _new_shard_state(max(state["version"] for state in states))
        # Servers' clocks differ a little, and the earliest expires no row before its time.
        own = {
            "clock": min(state["clock"] for state in states),
            "shards": [fresh] * len(self.shards),
        }
        super().restore_resharded([state | own for state in states])
        for shard in self.shards:
            shard.deletions.clear()

    def view(self, since: int | None, with_open_round: bool) -> View:
        return serialization.view(self.shards, since, with_open_round)

    def linked_view(self) -> tuple[View, Result]:
        files = [store.file.path.name for store in self.disk_stores()]
        view = serialization.view(self.shards, None, with_open_round=True, is_linked=True)
        return view, {"files": files} if files else {}

    def prepare_load(self, state: Result) -> None:
        # A PATCH of a bound leaves the shards as they are, though a new table would have others.
        if len(state["shards"]) != len(self.shards):
            self._divide(len(state["shards"]))
        for store, name in zip(self.disk_stores(), state.get("files", ()), strict=False):
            store.reopen(name)

    def preview(self, parts: Iterator[Result]) -> None:
        self._deleted_later = serialization.DeletedLater.among(parts)

    def load(self, part: Result, origin: Share) -> None:
        serialization.load(self.shards, part, origin, self.share, self._deleted_later)

    def knows_changes_since(self, version: int) -> bool:
        return max(self._rewritten, *(shard.deletions.floor for shard in self.shards)) <= version

    def mean_square(self, shard: SparseShard) -> float | None:
        batch = shard.rows.sample(max(1, _SAMPLED_VALUES // self.dim), *shard.codec.names)
        return mean_square(shard.codec.decode(batch))

    def norm_length(self) -> int:
        return self.dim

    def nbytes(self) -> int:
        return sum([shard.nbytes(self.config) for shard in self.shards])

    def key_bytes(self) -> int:
        return sum([shard.rows.key_bytes for shard in self.shards])

    def key_values(self) -> int:
        """How many float32s of a reply a row's key may be worth."""
        if not self.config.keep_keys:
            return 0
        return 2 + max([shard.rows.longest_key for shard in self.shards]) // 4

    def bytes_promised(self) -> int:
        each = ((shard, shard.promised()) for shard in self.shards if shard.held)
        return sum(shard.growth(self.config, 0, rows).new + keys for shard, (rows, keys) in each)

    def scratch(self) -> int:
        evicts = bool(self.config.eviction.max_rows or self.config.eviction.ttl_seconds)
        sorted_rows = sum(evicts * len(s.rows) + len(s.pending.rows) for s in self.shards)
        return SCRATCH_A_ROW * sorted_rows + self.key_bytes()  # which a compaction copies

    def next_mapping(self) -> int:
        return sum(shard.next_mapping() for shard in self.shards)

    def growth(self, ids: U64, keys: Keys | None, claims: Claims, held: bool) -> Growth:
        """What rows for these ids would add, and with `held` their gradients until then."""
        parts = []

        def count(shard: SparseShard, own: U64, places: I64) -> None:
            own_keys = None if keys is None else keys[places]
            new, key_bytes = shard.unknown(own, own_keys)
            parts.append(shard.growth(self.config, shard.promised().rows + claims[shard], new))
            parts.append(Growth(new=key_bytes, mapped=2 * key_bytes))
            if held and self.held_id_bytes:
                gradients = len(distinct(own)[0]) * self.held_id_bytes
                parts.append(Growth(held=gradients + held_key_bytes(own_keys)))
            claims[shard] += new

        for step in self.tasks(ids, count):
            step.run()
        return Growth.total([*parts, Growth(held=held * self.held_overhead)])

    def row_count(self) -> int:
        return self._rows_coming or sum([len(shard.rows) for shard in self.shards])

    def stats(self) -> Result:
        stats = super().stats() | {
            "rows": self.row_count(),
            "pending": sum(len(shard.pending.rows) for shard in self.shards),
            "evicted": sum(shard.evicted for shard in self.shards),
        }
        if self.config.is_on_disk:
            size = sum(store.file.size for store in self.disk_stores())
            stats |= {"disk_bytes": size, "hit_rate": self.hits.rate}
        return stats

    def on_every_shard(self, work: Callable[[SparseShard], object]) -> list[ShardTask]:
        return [ShardTask([shard], partial(work, shard)) for shard in self.shards]

    def tasks(
        self, ids: U64, work: Callable[[SparseShard, U64, I64], object], kept: Mask | None = None
    ) -> list[ShardTask]:
        """`work` for each shard that has some of `ids`, given those and their places in `ids`.

        Padding goes to no shard, and nor do ids that are not `kept`.
        """
        if (padding_id := self.config.padding_id) is not None:
            kept = (ids != np.uint64(padding_id)) & (True if kept is None else kept)
        segments = partition(ids, [(0, len(ids), len(self.shards))], kept)
        return [
            ShardTask([shard], partial(work, shard, own, places))
            for shard, (own, places) in zip(self.shards, segments.each(), strict=True)
            if len(own)
        ]


def group_of(tables: Sequence[SparseTable]) -> ShardGroup:
    """The shards of tables that have one `likeness`, as they stand at this operation."""
    shards = [shard for table in tables for shard in table.shards]
    stamps = [table.version for table in tables for _ in table.shards]
    return ShardGroup(shards, tables[0].config, stamps)


def _row_format(config: SparseConfig) -> tuple[object, ...]:
    """What decides how rows are stored, besides the optimizer."""
    usage = Usage(config).columns, config.accessor.retention()
    return usage, config.padding_id, config.dtype, config.is_on_disk, config.keep_keys


def _new_shard_state(floor: int) -> dict[str, int]:
    return {"evicted": 0, "forgotten": 0, "floor": floor}


def _longest_tick(ttl: float) -> float:
    return min(1.0, ttl / 10) + _TICK_SLACK


@internal
class Tick(Operation[SparseTable]):
    """Move the table's clock on, and drop the rows whose time to live is over."""

    op = "tick"
    target = SparseTable
    writes = True

    seconds: float

    def plan(self, table: SparseTable) -> Plan:
        table.clock += self.seconds
        write, ttl = table.write_context(), table.config.eviction.ttl_seconds or 0
        # A row has the time of the tick before its write, so allow for the length of a tick.
        before = table.clock - ttl - _longest_tick(ttl)
        return Plan(table.on_every_shard(lambda s: s.expire(before, write)), cost=table.row_count())
