"""Barriers: who is in a round, and when it closes."""

from . import operations  # noqa: F401 (importing them registers them)
from .config import BarrierConfig, JoinNumber, Worker
from .table import BarrierTable

__all__ = ["BarrierConfig", "BarrierTable", "JoinNumber", "Worker"]
