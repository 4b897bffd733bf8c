"""The dense table."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import chain, pairwise
from typing import NamedTuple, Self

import xxhash

from paramserver.protocol.layout import Share

from ..activity import mean_square
from ..base import TableContext, kind
from ..plan import Plan, Result, ShardTask
from ..refusals import invalid, quoted
from ..trainable import PourStep, Trainable
from ..views import View
from . import conversion
from .config import SMALLEST_SHARD, DenseConfig, Entry
from .shard import DenseShard


class EarlierLayout(NamedTuple):
    until: int  # the revision that replaced it
    is_spread: bool  # over all the servers
    size: int
    entries: str | None  # their digest, if it had any


@kind(DenseConfig)
class DenseTable(Trainable[DenseConfig]):
    shards: list[DenseShard]

    def __init__(self, config: DenseConfig, epoch: str, context: TableContext) -> None:
        super().__init__(config, epoch, context)
        self.size = config.length
        self._divide()
        self.entries = config.entries()
        # Clients tell a change of the entries, before the dot, from one of the placing.
        digest = xxhash.xxh64_hexdigest(repr((self.size, self.entries)).encode())
        self._entries_digest = digest if self.entries else None
        self.layout = digest + ("" if config.home(self.share) is None else ".whole")
        # The entries that were added and never written since, with what `if_unset` has set of each.
        self.unset: dict[str, int] = {}
        self._earlier: list[EarlierLayout] = []
        self._added: set[str] = set()  # by the rewrite that made this table

    def _divide(self) -> None:
        config = self.config
        self._nbytes = config.bytes_needed(self.share)
        self.section = section = config.section(self.share)
        most = 1 if config.optimizer.needs_whole_rows() else config.shards
        count = min(most, math.ceil(len(section) / SMALLEST_SHARD))
        bounds = [section.start + len(section) * n // max(count, 1) for n in range(count + 1)]
        self.shards = [DenseShard(*span, config.optimizer) for span in pairwise(bounds)]

    @property
    def has_moved(self) -> bool:
        """If so, a part that names no layout may have been cut for an earlier one."""
        return bool(self._earlier) and self.share.servers > 1

    @property
    def is_reordered(self) -> bool:
        """Whether a flat array of the right size may have been made for other entries."""
        return self._entries_digest is not None and any(
            old.size == self.size and old.entries not in (None, self._entries_digest)
            for old in self._earlier
        )

    def earlier_layout(self, revision: int) -> EarlierLayout | None:
        """The layout at that revision, unless it is still the table's."""
        return next((old for old in self._earlier if revision < old.until), None)

    def entry(self, name: str | None) -> Entry:
        """Where the entry of `shapes` with this name lies, or without a name the whole table."""
        if name is None:
            return Entry(0, self.size, (self.size,))
        if name not in self.entries:
            known = quoted(list(self.entries)) if self.entries else "no `shapes`"
            raise invalid(f"name: there is no entry {quoted(name)}; the table has {known}")
        return self.entries[name]

    def accepts_entry_set(self, name: str | None, if_unset: bool, start: int, count: int) -> bool:
        """`accepts_set`, under which an entry that was added is unset until it is written."""
        if not if_unset:
            self.note_written(name)
        if name not in self.unset:
            return self.accepts_set(if_unset, self.entry(name).start + start, count)
        if self.unset[name] != start:
            return False
        self.unset[name], self.set_so_far = start + count, None
        return True

    def note_written(self, name: str | None) -> None:
        if self.unset:
            self.unset = {each: n for each, n in self.unset.items() if name not in (None, each)}

    def state(self, with_open_round: bool) -> Result:
        own = {"unset": dict(self.unset), "layouts": [list(old) for old in self._earlier]}
        return super().state(with_open_round) | own

    def restore(self, state: Result) -> None:
        super().restore(state)
        self._earlier = [EarlierLayout(*old) for old in state.get("layouts", ())]
        self._restore_unset(state)

    def _restore_unset(self, state: Result) -> None:
        kept = {name: n for name, n in state.get("unset", {}).items() if name in self.entries}
        self.unset = kept | {name: 0 for name in self.entries if name in self._added}

    @classmethod
    def apply_held(cls, pours: Sequence[tuple[Self, PourStep]]) -> list[ShardTask]:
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
        start = self.name, self.config.initializer, self.config.optimizer
        tasks = [ShardTask([shard], partial(shard.reset, *start)) for shard in self.shards]
        return Plan(tasks, cost=4 * len(self.section))

    def view(self, since: int | None, with_open_round: bool) -> View:
        held = [part for shard in self.shards if with_open_round for part in shard.held_parts()]
        return View(held, [shard.view() for shard in self.shards], copied_at_once=self._nbytes)

    def load(self, part: Result, origin: Share) -> None:
        if part["part"] == "attributes":
            self.version, self.set_so_far = max(self.version, part["version"]), part["offered"]
            self.held_pushes = Counter(dict(part["held_pushes"]))
            self.held_rates = dict(part["held_rates"])
            self._restore_unset(part)
        else:
            for shard in self.shards:
                shard.load(part)

    def check_conversion(self, config: DenseConfig) -> None:
        conversion.moves(self.config, config)

    def must_rewrite(self, config: DenseConfig) -> bool:
        is_reshaped = (config.length, config.shapes) != (self.size, self.config.shapes)
        return is_reshaped or super().must_rewrite(config)

    def changes_owners(self, config: DenseConfig) -> bool:
        places = [
            (each.home(self.share), each.length, each.shapes) for each in (self.config, config)
        ]
        return self.share.servers > 1 and places[0] != places[1]

    def bytes_as(self, config: DenseConfig) -> int:
        # What comes from other servers is kept apart until the change is decided.
        return config.bytes_needed(self.share) * (1 + self.changes_owners(config))

    def converted(
        self, config: DenseConfig, share: Share, with_open_round: bool
    ) -> Iterator[Result]:
        is_home = self.config.home(self.share) == self.share.rank
        if is_home and share.rank != self.share.rank and config.home(share) in (None, share.rank):
            yield {"part": "attributes", **self.state(with_open_round)}  # Placeholders lack them.
        yield from conversion.parts(
            self.shards, self.config, config, config.section(share), with_open_round
        )

    def start_like(self, state: Result) -> None:
        self.restore(state if self.is_here else state | {"held_pushes": [], "held_rates": []})

    def departure(self, taker: Share) -> Iterable[Result]:
        return self.converted(self.config, taker, with_open_round=True)

    def move(self, share: Share) -> Plan:
        plan, config, old = super().move(share), self.config, self.shards
        if (section := config.section(share)) == self.section:
            return plan
        self._divide()
        if not self.is_here:
            self.held_pushes, self.held_rates = Counter(), {}
        new = self.shards
        received = [part for part in self.received if part["part"] != "attributes"]
        for part in self.received:
            if part["part"] == "attributes":
                self.load(part, share)

        def fill() -> None:
            for part in chain(conversion.parts(old, config, config, section, True), received):
                for shard in new:
                    shard.load(part)

        return Plan([ShardTask([*old, *new], fill)], cost=len(section))

    def inherit(self, source: Self, state: Result) -> None:
        self._added = self.entries.keys() - source.entries.keys() if source.entries else set()
        self.start_like(state)
        if source.name != self.name:
            self._earlier = []
        elif source.layout != self.layout:
            is_spread = source.config.home(self.share) is None
            old = EarlierLayout(self.revision, is_spread, source.size, source._entries_digest)
            self._earlier.append(old)

    def fill(self, *parts: Iterable[Result]) -> None:
        for task in self.reset().tasks:
            task.run()
        super().fill(*parts)

    def stats(self) -> Result:
        new = {"new_entries": list(self.unset)} if self.unset else {}
        return super().stats() | {"rows": len(self.section)} | new

    def describe(self) -> Result:
        return super().describe() | {"layout": self.layout}
