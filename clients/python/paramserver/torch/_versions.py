"""Tells whether a table has moved on since something that leaves it out was saved."""

from typing import Any

from .._tables.base import Table
from ..protocol.errors import Error
from ..transport.io import Blocking
from ..transport.sender import PreparedRequest

# Saving a model must still work, and soon, when its server is gone.
_SECONDS = 1.0


def version_of(table: Table[Any]) -> int | None:
    """How many writes it has had, which a checkpoint restores. None if the server does not say."""
    request = PreparedRequest(table._session.servers.address, "GET", table._path)
    (reply,) = Blocking.drive(table._session.sender().send([request], [], _SECONDS))
    return None if isinstance(reply, Error) else int(reply["stats"]["version"])


def has_moved(table: Table[Any], saved: int | None) -> bool:
    return saved is not None and version_of(table) not in (None, saved)
