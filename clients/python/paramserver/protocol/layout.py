"""Which server of a cluster holds what. Clients and servers must agree on all of this."""

import re
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from itertools import pairwise
from typing import Any, NamedTuple, Self

import numpy as np
import xxhash
from numpy.typing import NDArray

from .arrays import Ids

SLOT_BITS = 16
SLOTS = 1 << SLOT_BITS
SPARE = -1  # the rank of a server that is in no cluster
LEAD = 0  # the rank that runs barriers, and puts changes of tables and checkpoints in order
# On a request that a standby passes to its primary, and on the reply that it passes back.
FORWARDED_HEADER = "paramserver-forwarded"


class Share(NamedTuple):
    """One server's part of the data. The last three fields are set only by a resize."""

    rank: int = 0
    servers: int = 1
    runs: tuple[tuple[int, int], ...] = ()  # each run of slots: its first, and its rank
    holders: tuple[int, ...] = ()  # the ranks with dense and tensor tables, in order of section
    version: int = 0  # It counts the steps of all resizes.

    @classmethod
    def placed(cls, rank: int, servers: int, placement: Mapping[str, Any] | None) -> Self:
        if placement is None:
            return cls(rank, servers)
        runs = tuple((first, owner) for first, owner in placement["runs"])
        return cls(rank, servers, runs, tuple(placement["holders"]), placement["version"])

    @property
    def placement(self) -> dict[str, Any] | None:
        """What `placed` takes, as JSON."""
        fields = {"runs": [list(run) for run in self.runs], "holders": list(self.holders)}
        return fields | {"version": self.version} if self.version else None

    def of(self, rank: int) -> Self:
        """Another server's share."""
        return self._replace(rank=rank)

    def is_divided_like(self, other: "Share") -> bool:
        return self.of(0)._replace(version=0) == other.of(0)._replace(version=0)

    def all_holders(self) -> tuple[int, ...]:
        return self.holders or tuple(range(self.servers))

    def all_runs(self) -> tuple[tuple[int, int], ...]:
        return self.runs or tuple((-(-SLOTS * n // self.servers), n) for n in range(self.servers))

    def section(self, size: int) -> range:
        """Its elements of a dense table."""
        if self.rank not in (holders := self.all_holders()):
            return range(0)
        place = holders.index(self.rank)
        return range(size * place // len(holders), size * (place + 1) // len(holders))

    def home_of(self, table: str) -> int:
        holders = self.all_holders()
        return holders[home_of(table, len(holders))]

    def slots(self) -> list[range]:
        runs = pairwise([*self.all_runs(), (SLOTS, SPARE)])
        return [range(first, stop) for (first, rank), (stop, _) in runs if rank == self.rank]

    def slot_count(self) -> int:
        return sum(map(len, self.slots()))

    def owners(self, ids: Ids) -> NDArray[np.uint16]:
        """Each id's rank."""
        return _ranks(self.runs).take(slots_of(ids)) if self.runs else owners(ids, self.servers)

    def owns(self, ids: Ids) -> NDArray[np.bool_]:
        owned: NDArray[np.bool_] = self.owners(ids) == self.rank
        return owned


class Layout:
    """The servers' URLs, by rank. A rank with a standby has two, joined by `+`."""

    def __init__(self, peers: Sequence[str], placement: Mapping[str, Any] | None = None) -> None:
        self.entries = list(peers)
        self.copies = [copies_in(entry) for entry in peers]
        self.peers = [urls[0] for urls in self.copies]  # all that a released client knows of
        self.servers = len(peers)
        self.share = Share.placed(LEAD, self.servers or 1, placement)
        self.version = self.share.version
        # With a version in it, parts that were split for an earlier placement are refused.
        text = ",".join(self.peers) + (f" {self.version}" if self.version else "")
        self.digest = xxhash.xxh64_hexdigest(text.encode())

    def path(self, rank: int, action: str) -> str:
        """The path names the cluster and the rank, so that the wrong server refuses it."""
        return f"/v1/cluster/{self.digest}/{rank}/{action}"

    def name(self, rank: int) -> str:
        return f"server {rank} ({self.entries[rank]})"


def copies_in(entry: str) -> list[str]:
    return re.split(r"\+(?=https?://)", entry)


def slots_of(ids: Ids) -> NDArray[np.int64]:
    """The top bits of SplitMix64."""
    bits = ids + np.uint64(0x9E3779B97F4A7C15)
    bits ^= bits >> np.uint64(30)
    bits *= np.uint64(0xBF58476D1CE4E5B9)
    bits ^= bits >> np.uint64(27)
    bits *= np.uint64(0x94D049BB133111EB)  # Its last step would change no top bit.
    bits >>= np.uint64(64 - SLOT_BITS)
    return bits.view(np.int64)


def owners(ids: Ids, servers: int) -> NDArray[np.uint16]:
    """Each id's rank, in a cluster that was never resized: the ranks own equal runs of slots."""
    slots = slots_of(ids)
    slots *= servers
    slots >>= SLOT_BITS
    return slots.astype(np.uint16)


@lru_cache(8)
def _ranks(runs: tuple[tuple[int, int], ...]) -> NDArray[np.uint16]:
    firsts, ranks = zip(*runs, strict=True)
    return np.repeat(np.array(ranks, np.uint16), np.diff([*firsts, SLOTS]))


def home_of(table: str, servers: int) -> int:
    """Which of so many servers has a table that cannot be divided."""
    return xxhash.xxh64_intdigest(table.encode()) % servers


def overlap(first: range, second: range) -> range:
    start = max(first.start, second.start)
    return range(start, max(start, min(first.stop, second.stop)))


def overlaps(first: Iterable[range], second: Sequence[range]) -> list[range]:
    return [both for one in first for other in second if (both := overlap(one, other))]
