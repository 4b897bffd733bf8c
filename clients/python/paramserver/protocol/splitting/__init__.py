"""Dividing a request among the servers of a cluster, and making one answer of theirs.

The client does this to skip a hop, and a server does it for callers that do not.
"""

from . import dense, sparse  # noqa: F401 (importing them registers them)
from .base import Split, TableLayout, split, splitter
from .request import SplitRequest, accepted

__all__ = ["Split", "SplitRequest", "TableLayout", "accepted", "split", "splitter"]
