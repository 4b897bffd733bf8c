"""Which server of a cluster holds what. Clients and servers must agree on all of this."""

import math
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import xxhash
from numpy.typing import NDArray

from .arrays import Ids

SLOT_BITS = 16
LEAD = 0  # the rank that runs barriers, and puts changes of tables and checkpoints in order
# On a request that a standby passes to its primary, and on the reply that it passes back.
FORWARDED_HEADER = "paramserver-forwarded"


class Layout:
    """The servers' URLs, by rank. A rank with a standby has two, joined by `+`."""

    def __init__(self, peers: Sequence[str]) -> None:
        self.copies = [copies_in(entry) for entry in peers]
        self.peers = [urls[0] for urls in self.copies]  # all that a released client knows of
        self.servers = len(peers)
        self.digest = xxhash.xxh64_hexdigest(",".join(self.peers).encode())

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Release 0.1.0 pickled no `copies`."""
        vars(self).update({"copies": [[url] for url in state["peers"]]} | state)

    def path(self, rank: int, action: str) -> str:
        """The path names the cluster and the rank, so that the wrong server refuses it."""
        return f"/v1/cluster/{self.digest}/{rank}/{action}"

    def name(self, rank: int) -> str:
        return f"server {rank} ({'+'.join(self.copies[rank])})"


def copies_in(entry: str) -> list[str]:
    return re.split(r"\+(?=https?://)", entry)


class Share(NamedTuple):
    """One server's part of the data, given by its rank and the number of servers."""

    rank: int = 0
    servers: int = 1

    def section(self, size: int) -> range:
        """Its elements of a dense table."""
        return range(size * self.rank // self.servers, size * (self.rank + 1) // self.servers)

    def slots(self) -> range:
        return range(*(math.ceil(2**SLOT_BITS * (self.rank + n) / self.servers) for n in (0, 1)))

    def owns(self, ids: Ids) -> NDArray[np.bool_]:
        owned: NDArray[np.bool_] = owners(ids, self.servers) == self.rank
        return owned


def owners(ids: Ids, servers: int) -> NDArray[np.uint16]:
    """Each id's rank. A rank owns a range of slots; a slot is the top bits of SplitMix64."""
    bits = ids + np.uint64(0x9E3779B97F4A7C15)
    bits ^= bits >> np.uint64(30)
    bits *= np.uint64(0xBF58476D1CE4E5B9)
    bits ^= bits >> np.uint64(27)
    bits *= np.uint64(0x94D049BB133111EB)  # Its last step would change no top bit.
    bits >>= np.uint64(64 - SLOT_BITS)
    bits *= np.uint64(servers)
    bits >>= np.uint64(SLOT_BITS)
    return bits.astype(np.uint16)


def home_of(table: str, servers: int) -> int:
    """The rank of a table that cannot be divided."""
    return xxhash.xxh64_intdigest(table.encode()) % servers


def overlap(first: range, second: range) -> range:
    start = max(first.start, second.start)
    return range(start, max(start, min(first.stop, second.stop)))
