"""The one path that every operation takes: check, commit, lock the shards, compute."""

from .calls import Call
from .engine import Engine, Outcome
from .retries import RetryKey

__all__ = ["Call", "Engine", "Outcome", "RetryKey"]
