"""One description of a table from those that the servers give of their shares."""

from collections.abc import Mapping

from paramserver.protocol.layout import LEAD, Layout
from paramserver.protocol.wire import Message

_ADDED_UP = ("rows", "bytes", "pending", "evicted", "disk_bytes")


def merged(layout: Layout, shares: Mapping[int, Message]) -> Message:
    """Ranks that are not in `shares` lack the table."""
    home = shares[min(shares)].get("home")
    whole = shares.get(LEAD if home is None else home) or shares[min(shares)]
    each = {rank: share["stats"] for rank, share in shares.items()}
    stats = dict(whole["stats"])
    if home is None:  # Otherwise the rest are placeholders, whose writes do not count.
        stats["version"] = max(own["version"] for own in each.values())
    for name in stats.keys() & _ADDED_UP:
        stats[name] = sum(own.get(name, 0) for own in each.values())
    if rates := [own["hit_rate"] for own in each.values() if own.get("hit_rate") is not None]:
        stats["hit_rate"] = sum(rates) / len(rates)
    stats["servers"] = [
        {"url": url} | {name: each[rank][name] for name in ("rows", "bytes", "version")}
        if rank in each
        else {"url": url, "missing": True}
        for rank, url in enumerate(layout.peers)
    ]
    description = whole | {"stats": stats}
    if not all("layout" in share for share in shares.values()):  # as in a rolling upgrade
        description.pop("layout", None)
    return description
