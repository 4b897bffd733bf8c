"""Notices a job that takes over the dense table of another, or of an earlier Optimizer."""

import threading
import warnings
import weakref
from collections.abc import Collection
from contextlib import suppress
from typing import Any

import numpy as np

from .._session import Session
from ..protocol.errors import NotFound
from ._layout import open_record

DEFAULT_NAME = "dense"

_trained: weakref.WeakKeyDictionary[Session[Any], set[object]] = weakref.WeakKeyDictionary()


def note_trained(session: Session[Any], name: str, epoch: str) -> None:
    _trained.setdefault(session, set()).add((name, epoch, threading.current_thread()))


def was_trained(session: Session[Any], name: str, epoch: str) -> bool:
    """Whether this thread has stepped the table, through this client, since it was loaded."""
    return (name, epoch, threading.current_thread()) in _trained.get(session, ())


def check_job(session: Session[Any], sparse_tables: Collection[str], is_first: bool) -> None:
    """A job is known by its sparse tables. The first one's names are kept beside the weights."""
    record = open_record(session, DEFAULT_NAME)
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
