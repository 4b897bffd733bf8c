"""The Python client of paramserver. The names in `__all__` are its whole public surface."""

from ._arrays import hash_ids
from ._barrier import Barrier, Round
from ._batch import Batch, Pending
from ._client import AsyncClient, Client
from ._communicators import Communicator, Parameters
from ._dense import DenseTable
from ._errors import (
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
from ._global_step import GlobalStep, Progress
from ._local import local
from ._sparse import Changes, Page, SparseTable
from ._table import Table
from ._tensor import TensorTable, Variable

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
