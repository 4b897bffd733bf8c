"""The one path that every operation takes: check, log, lock the shards, compute."""

from .calls import Call
from .engine import Engine, Execution
from .service import Service

__all__ = ["Call", "Engine", "Execution", "Service"]
