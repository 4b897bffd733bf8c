"""The Python client of paramserver. The names in `__all__` are its whole public surface."""

from ._arrays import hash_ids
from ._batch import Batch, Pending
from ._client import AsyncClient, Client
from ._dense import DenseTable
from ._errors import (
    Conflict,
    EpochWarning,
    Error,
    InvalidInput,
    NotFound,
    OutOfSpace,
    TooLarge,
    Unauthorized,
    Unavailable,
)
from ._local import local
from ._sparse import Page, SparseTable
from ._table import Table

__all__ = [
    "AsyncClient",
    "Batch",
    "Client",
    "Conflict",
    "DenseTable",
    "EpochWarning",
    "Error",
    "InvalidInput",
    "NotFound",
    "OutOfSpace",
    "Page",
    "Pending",
    "SparseTable",
    "Table",
    "TooLarge",
    "Unauthorized",
    "Unavailable",
    "hash_ids",
    "local",
]
