"""Barriers: who is in a round, and when it closes."""

from . import operations  # noqa: F401 (importing them registers them)
from .table import BarrierConfig, BarrierTable, JoinNumber, Worker

__all__ = ["BarrierConfig", "BarrierTable", "JoinNumber", "Worker"]
