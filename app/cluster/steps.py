"""The steps of a resize. Each leaves a cluster that works, so the next follows from that alone.

1. The new servers join, with no data.
2. Runs of slots move, a few at a time, from servers with too many to servers with too few.
3. Dense and tensor tables move off the servers that leave. Otherwise they stay where they are.
4. Those servers leave, and the others take their places in the new list.
"""

from collections.abc import Sequence
from itertools import groupby
from typing import NamedTuple

from paramserver.protocol.layout import SLOTS, SPARE, Layout, Share


class Move(NamedTuple):
    giver: int
    taker: int
    slots: int  # at most


def joined(layout: Layout, target: Sequence[str]) -> Layout:
    peers = [*layout.entries, *(entry for entry in target if entry not in layout.entries)]
    return _next(layout, peers, layout.share.all_runs(), layout.share.all_holders())


def surpluses(layout: Layout, target: Sequence[str]) -> list[int]:
    """By rank, how many more slots it has than it should end with."""
    ends = {entry: Share(rank, len(target)).slot_count() for rank, entry in enumerate(target)}
    each = enumerate(layout.entries)
    return [layout.share.of(rank).slot_count() - ends.get(entry, 0) for rank, entry in each]


def next_move(layout: Layout, target: Sequence[str]) -> Move | None:
    over = surpluses(layout, target)
    giver, taker = over.index(max(over)), over.index(min(over))
    return Move(giver, taker, min(over[giver], -over[taker])) if over[giver] > 0 else None


def with_slots(layout: Layout, slots: range, taker: int) -> Layout:
    runs = layout.share.all_runs()
    after = [rank for first, rank in runs if first <= slots.stop][-1]
    kept = {first: rank for first, rank in runs if first not in slots}
    kept |= {slots.start: taker} | ({slots.stop: after} if slots.stop < SLOTS else {})
    return _next(layout, layout.entries, sorted(kept.items()), layout.share.all_holders())


def with_holders(layout: Layout, target: Sequence[str]) -> Layout | None:
    """A server that has no section takes that of one that leaves, so the others' need not move."""
    holders = layout.share.all_holders()
    staying = [rank for rank, entry in enumerate(layout.entries) if entry in target]
    if set(holders) <= set(staying):
        return None
    free = iter(rank for rank in staying if rank not in holders)
    new = [rank if rank in staying else next(free, SPARE) for rank in holders]
    return _next(layout, layout.entries, layout.share.all_runs(), [n for n in new if n != SPARE])


def finished(layout: Layout, target: Sequence[str]) -> Layout:
    ranks = {
        old: target.index(entry) for old, entry in enumerate(layout.entries) if entry in target
    }
    runs = [(first, ranks[rank]) for first, rank in layout.share.all_runs()]
    return _next(layout, target, runs, [ranks[rank] for rank in layout.share.all_holders()])


def outcome(layout: Layout, target: Sequence[str]) -> Layout:
    """As far as sizes go. Which slots a server ends with depends on how the steps fall."""
    layout = joined(layout, target)
    layout = with_holders(layout, target) or layout
    holders = [target.index(layout.entries[rank]) for rank in layout.share.all_holders()]
    return _next(layout, target, Share(0, len(target)).all_runs(), holders)


def _next(
    layout: Layout, peers: Sequence[str], runs: Sequence[tuple[int, int]], holders: Sequence[int]
) -> Layout:
    """What the arithmetic gives anyway is left out, so that equal placements compare as equal."""
    plain = Share(0, len(peers))
    merged = tuple(next(same) for _, same in groupby(runs, lambda run: run[1]))
    placement = {
        "runs": () if merged == plain.all_runs() else merged,
        "holders": () if tuple(holders) == plain.all_holders() else holders,
        "version": layout.version + 1,
    }
    return Layout(peers, placement)
