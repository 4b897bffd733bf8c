"""Forcing the names of files to disk."""

import os
from contextlib import suppress
from pathlib import Path


def sync_directory(path: Path) -> None:
    """The names in a directory, and its own. One that may not be read cannot be forced."""
    for each in (path, path.parent) if os.name == "posix" else ():
        with suppress(PermissionError):
            descriptor = os.open(each, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)
