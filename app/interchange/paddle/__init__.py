"""Sparse tables as PaddlePaddle saves them, in its current layout and its older one."""

from .files import check_confirmed, find_table, read_rows
from .layouts import Layout, Rule

__all__ = ["Layout", "Rule", "check_confirmed", "find_table", "read_rows"]
