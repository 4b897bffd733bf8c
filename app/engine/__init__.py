"""The one path that every operation takes: check, log, lock the shards, compute."""

from .calls import Call
from .engine import Engine, Outcome
from .retries import RetryKey
from .service import Service

__all__ = ["Call", "Engine", "Outcome", "RetryKey", "Service"]
