"""Two copies of a rank: shipping the log to the standby, and deciding who is primary."""

from .pair import Pair

__all__ = ["Pair"]
