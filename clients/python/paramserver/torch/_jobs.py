"""Notices two different jobs that both left their dense table's name at the default."""

import warnings
from collections.abc import Collection
from contextlib import suppress
from typing import Any

import numpy as np

from .._session import Session
from .._tables.base import create
from .._tables.tensor import TensorTable
from ..protocol.errors import NotFound
from ..transport.io import Blocking

DEFAULT_NAME = "dense"


def check_job(session: Session[Any], sparse_tables: Collection[str], is_first: bool) -> None:
    """A job is known by its sparse tables. The first one's names are kept beside the weights."""
    record = TensorTable(
        session, Blocking.drive(create(session, f"{DEFAULT_NAME}.job", "tensor", {}))
    )
    theirs = None
    with suppress(NotFound):
        if not is_first:
            theirs = record.recv("sparse_tables").values.astype(np.uint8).tobytes().decode().split()
    if theirs is None:
        text = " ".join(sparse_tables).encode()
        record.send("sparse_tables", np.frombuffer(text, np.uint8).astype(np.int32))
    elif (theirs or sparse_tables) and set(theirs).isdisjoint(sparse_tables):
        warnings.warn(
            f"table {DEFAULT_NAME!r} has the weights of another job, whose sparse tables are "
            f"{theirs}, and this job will train them too. Give Optimizer a name= of its own",
            RuntimeWarning,
            stacklevel=4,
        )
