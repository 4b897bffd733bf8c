"""Dense tables: one flat vector of weights."""

from . import operations  # noqa: F401 (importing them registers them)
from .table import DenseConfig, DenseTable

__all__ = ["DenseConfig", "DenseTable"]
