"""Dense tables: one flat vector of weights."""

from . import operations  # noqa: F401 (importing them registers them)
from .config import DenseConfig
from .table import DenseTable

__all__ = ["DenseConfig", "DenseTable"]
