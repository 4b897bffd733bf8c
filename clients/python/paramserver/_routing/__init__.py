"""Dividing a request among the servers of a cluster, and making one answer of theirs.

The client does this to skip a hop, and a server does it for callers that do not.
"""

from . import dense, sparse  # noqa: F401 (importing them registers them)
from .request import Divided, accepted
from .splits import Split, Target, split, splitter

__all__ = ["Divided", "Split", "Target", "accepted", "split", "splitter"]
