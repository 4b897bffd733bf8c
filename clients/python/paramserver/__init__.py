"""The Python client of paramserver. The names in `__all__` are its whole public surface."""

from ._arrays import hash_ids
from ._client import AnyTable, AsyncClient, Client
from ._communicators import Communicator, Parameters
from ._local import local
from ._offline import Checkpoint, SavedTable, read_checkpoint
from ._old_pickles import register_old_names as _register_old_names
from ._tables.barrier import Barrier, Round
from ._tables.base import Table
from ._tables.batch import Batch, Pending
from ._tables.dense import DenseTable
from ._tables.global_step import GlobalStep, Progress
from ._tables.sparse import Changes, Deleted, Page, SparseTable
from ._tables.tensor import TensorTable, Variable
from ._types import (
    Activity,
    BarrierConfig,
    BarrierStats,
    CheckpointInfo,
    Checkpointing,
    CheckpointProgress,
    CheckpointTimer,
    DamagedCheckpoint,
    DenseConfig,
    DenseStats,
    GlobalStepConfig,
    GlobalStepStats,
    HotId,
    Limits,
    ServerInfo,
    ServerStats,
    Shape,
    SparseConfig,
    SparseStats,
    Storage,
    TableConfig,
    TableDescription,
    TableStats,
    TensorStats,
)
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
    "Activity",
    "AnyTable",
    "AsyncClient",
    "Barrier",
    "BarrierConfig",
    "BarrierStats",
    "BarrierTimeout",
    "Batch",
    "CertificateError",
    "Changes",
    "Checkpoint",
    "CheckpointInfo",
    "CheckpointProgress",
    "CheckpointTimer",
    "Checkpointing",
    "Client",
    "Communicator",
    "Conflict",
    "DamagedCheckpoint",
    "Deleted",
    "DenseConfig",
    "DenseStats",
    "DenseTable",
    "EpochWarning",
    "Error",
    "GlobalStep",
    "GlobalStepConfig",
    "GlobalStepStats",
    "HotId",
    "InvalidInput",
    "Limits",
    "NotFound",
    "OutOfSpace",
    "Page",
    "Parameters",
    "Pending",
    "Progress",
    "Round",
    "SavedTable",
    "ServerInfo",
    "ServerStats",
    "Shape",
    "SparseConfig",
    "SparseStats",
    "SparseTable",
    "Storage",
    "Table",
    "TableConfig",
    "TableDescription",
    "TableStats",
    "TensorStats",
    "TensorTable",
    "TooLarge",
    "Unauthorized",
    "Unavailable",
    "Variable",
    "hash_ids",
    "local",
    "read_checkpoint",
]

_register_old_names()
