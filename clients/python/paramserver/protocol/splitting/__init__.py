"""Splitting a request among the servers of a cluster, and joining their replies.

The client does this to skip a hop, and a server does it for callers that do not.
"""

from .base import ByRank, Split, Splitter, TableLayout, first, split, summing, to_every_server
from .request import PART_VERSION, SplitRequest, accepted, cut_short, is_outdated

__all__ = [
    "PART_VERSION",
    "ByRank",
    "Split",
    "SplitRequest",
    "Splitter",
    "TableLayout",
    "accepted",
    "cut_short",
    "first",
    "is_outdated",
    "split",
    "summing",
    "to_every_server",
]
