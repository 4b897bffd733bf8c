"""The one path that every operation takes: check, log, lock the shards, compute."""

from . import flush  # noqa: F401 (importing it registers it)
from .calls import Call
from .engine import Engine, Execution
from .service import Service

__all__ = ["Call", "Engine", "Execution", "Service"]
