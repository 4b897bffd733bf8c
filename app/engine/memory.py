"""Keeping what requests leave behind within --max-memory, at almost no cost while far from it."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from paramserver.protocol.retry_keys import RetryKey

from ..storage import snapshots
from ..storage.snapshots import SnapshotSet
from ..tables.base import Table
from ..tables.operation import CheckedCall, Claims, Growth
from ..tables.plan import Result
from ..tables.refusals import Refusal
from . import address_space
from .catalog import Catalog, Create
from .changes import Change
from .idempotency import IdempotencyCache
from .kept_results import KeptResults
from .limits import over_limit
from .rewrites import Rewrites

# Address space that tables may not take. Snapshots and recovery pass their files through it.
_HEADROOM = 128 << 20
_MAPPED_A_BYTE = 4  # at most, since blocks and indexes double
_POUR_COPIES = 3  # of the held pushes, while they are added up


class Memory:
    """Assumes that every written id is a new row, and measures exactly only when room runs out."""

    def __init__(self, catalog: Catalog, idempotency: IdempotencyCache, rewrites: Rewrites) -> None:
        self._catalog = catalog
        self._rewrites = rewrites
        self.unserved: Mapping[str, Table[Any]] = {}  # the tables that a replica is building
        self._results = KeptResults(idempotency)
        self._spare = 0
        self._spare_addresses: int | None = 0  # None while the system sets no limit
        self._addresses_set_aside = 0
        self._full_at: int | None = None  # the bytes kept when they first passed the limit

    def used(self) -> int:
        """All that is counted against --max-memory and --held-reserve."""
        return self._kept() + self.held()

    def held(self) -> int:
        return sum(table.bytes_held() for table in self._settled())

    def surely_fits(self, writes: Sequence[CheckedCall], key: RetryKey | None) -> bool:
        if writes[0].needs.rewrites:  # Its size is known only once earlier writes have ended.
            return False
        most = sum([call.needs.growth for call in writes])
        if most > self._spare or (self._spare == 0 and self._results_growth(writes, key)):
            return False
        if self._spare_addresses is not None:
            mapped = _MAPPED_A_BYTE * most + _scratch(writes)
            if mapped > self._spare_addresses:
                return False
            self._spare_addresses -= mapped
        self._spare -= most
        return True

    def refusal(self, writes: Sequence[CheckedCall], key: RetryKey | None) -> Refusal | None:
        """Measure, and look the ids up. No write may be running."""
        limits, tables = self._catalog.limits, self._settled()
        promised = sum(table.bytes_promised() for table in tables)
        kept, held = self._kept() + promised, self.held()
        self._spare = max(0, limits.max_memory - kept - held)
        self._full_at = (self._full_at or kept) if kept > limits.max_memory else None
        # Pours and evictions cannot be refused, so their address space stays free.
        owed = _POUR_COPIES * held + _MAPPED_A_BYTE * promised + self._rewriting()
        if (room := address_space.room()) is None:
            self._spare_addresses = None
        else:
            owed += max((table.scratch() for table in tables), default=0)
            self._addresses_set_aside = _HEADROOM + owed + _next_mappings(tables)
            self._spare_addresses = max(0, room.free - self._addresses_set_aside)
        if self.surely_fits(writes, key):
            return None

        self._spare, self._spare_addresses = 0, room and 0
        claims: Claims = Counter()
        each = [
            call.operation.growth(call.target, claims) or Growth(call.needs.growth)
            for call in writes
        ]
        growth = Growth.total([*each, Growth(upkeep=self._results_growth(writes, key))])
        if growth.new and kept + growth.new > limits.max_memory:
            return over_limit(limits, "max_memory")
        # An index that doubled, or a limit that was lowered, takes nothing from the reserve.
        ceiling = (self._full_at or limits.max_memory) + limits.held_reserve
        if growth.upkeep and kept + growth.new + growth.upkeep > ceiling:
            return over_limit(limits, "max_memory")
        free = max(0, limits.max_memory - kept) + limits.held_reserve - held
        if (growth.new or growth.held) and growth.new + growth.held > free:
            return over_limit(limits, "held_reserve" if growth.held else "max_memory")
        if room is None:
            return None
        needed = _scratch(writes) + (1 + _POUR_COPIES) * growth.held
        if growth.new or growth.held:
            needed += owed + _next_mappings(table for table in tables if table.bytes_held())
            # Half of the headroom is open to held pushes, so that sync training goes on.
            needed += growth.new + growth.mapped + (_HEADROOM if growth.new else _HEADROOM // 2)
        return _unmappable(needed, room) if needed > max(0, room.free) else None

    def note_results(self, key: RetryKey, results: Sequence[Result]) -> None:
        if (gained := self._results.note(key, results)) > 0:
            self._spare = max(0, self._spare - gained)

    def watch(self) -> None:
        """Call often, since requests in flight take address space too, and limits can change."""
        if (room := address_space.room()) is not None:
            free = max(0, room.free - self._addresses_set_aside)
            self._spare_addresses = min(self._spare_addresses or 0, free)

    def check_load(self, checkpoint: SnapshotSet) -> None:
        """Refuse a checkpoint whose tables would not fit beside those that it leaves alone."""
        catalog, saved = self._catalog, set(checkpoint.chosen.values())
        needed = snapshots.bytes_needed(checkpoint, catalog.context.share)
        overhead = sum(checkpoint.config(name).overhead() for name in checkpoint.chosen)
        staying = sum(table.nbytes() for name, table in catalog.tables.items() if name not in saved)
        # Earlier releases counted no overhead, and what they saved at the limit must load.
        overhead = max(0, overhead - catalog.limits.held_reserve)
        if needed + overhead + staying > catalog.limits.max_memory:
            detail = f"its tables need {needed + overhead:,} bytes of memory, which this server"
            raise Refusal(
                "out_of_memory", f"{detail} lacks; drop other tables, or raise --max-memory"
            )
        replaced = sum(table.nbytes() for name, table in catalog.tables.items() if name in saved)
        if (room := address_space.room()) and needed > replaced + max(0, room.free - _HEADROOM):
            raise _unmappable(needed - replaced + _HEADROOM, room)

    def has_room_for_copies(self, at_once: int, backlog: int) -> bool:
        """Whether writes may go on during a save. Like requests, a backlog needs no room here."""
        if at_once > backlog and self.used() + at_once > self._catalog.limits.max_memory:
            return False
        room = address_space.room()
        return room is None or room.free > 2 * _HEADROOM + at_once + 2 * backlog

    def forget(self) -> None:
        """Call when tables have appeared or grown in some other way."""
        self._spare = self._spare_addresses = 0
        self._full_at = None
        self._results.recount()

    def _kept(self) -> int:
        tables = sum(table.nbytes() + table.overhead() for table in self._settled())
        return tables + self._rewriting() + self._results.nbytes

    def _settled(self) -> list[Table[Any]]:
        """All tables but those that rewrites are filling."""
        filling = [rewrite.table for rewrite in self._rewrites.running]
        tables = [*self._catalog.tables.values(), *self.unserved.values()]
        return [table for table in tables if table not in filling]

    def _rewriting(self) -> int:
        return sum(rewrite.nbytes for rewrite in self._rewrites.running)

    def _results_growth(self, writes: Sequence[CheckedCall], key: RetryKey | None) -> int:
        tables = sum([len(call.group) if call.group else 1 for call in writes])
        counted = tables > 1 or isinstance(writes[0].operation, Create | Change)
        return self._results.growth(key, tables) if key and counted else 0


def _scratch(writes: Sequence[CheckedCall]) -> int:
    return sum(call.needs.scratch for call in writes)


def _next_mappings(tables: Iterable[Table[Any]]) -> int:
    return sum(table.next_mapping() for table in tables)


def _unmappable(needed: int, room: address_space.FreeAddresses) -> Refusal:
    return Refusal(
        "out_of_memory",
        f"it needs {needed:,} bytes of address space, with what a restart takes, and "
        f"{max(0, room.free):,} are left; send less, drop tables, or {address_space.remedy()}",
        limit=room.limit,
    )
