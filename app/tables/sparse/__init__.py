"""Sparse tables: rows of weights, found by 64-bit id."""

from . import changes, operations, scan  # noqa: F401 (importing them registers them)
from .config import SparseConfig
from .table import SparseTable

__all__ = ["SparseConfig", "SparseTable"]
