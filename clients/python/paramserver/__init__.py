"""The Python client of paramserver. The names in `__all__` are its whole public surface."""

from ._arrays import hash_ids
from ._client import AsyncClient, Client
from ._communicators import Communicator, Parameters
from ._local import local
from ._old_pickles import register_old_names as _register_old_names
from ._tables.barrier import Barrier, Round
from ._tables.base import Table
from ._tables.batch import Batch, Pending
from ._tables.dense import DenseTable
from ._tables.global_step import GlobalStep, Progress
from ._tables.sparse import Changes, Page, SparseTable
from ._tables.tensor import TensorTable, Variable
from .protocol.errors import (
    BarrierTimeout,
    CertificateError,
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

__all__ = [
    "AsyncClient",
    "Barrier",
    "BarrierTimeout",
    "Batch",
    "CertificateError",
    "Changes",
    "Client",
    "Communicator",
    "Conflict",
    "DenseTable",
    "EpochWarning",
    "Error",
    "GlobalStep",
    "InvalidInput",
    "NotFound",
    "OutOfSpace",
    "Page",
    "Parameters",
    "Pending",
    "Progress",
    "Round",
    "SparseTable",
    "Table",
    "TensorTable",
    "TooLarge",
    "Unauthorized",
    "Unavailable",
    "Variable",
    "hash_ids",
    "local",
]

_register_old_names()
