"""A directory or a bucket, in which files are written durably."""

import os
import posixpath
import secrets
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

from paramserver.protocol.wire import Buffer

from ..directories import sync_directory
from . import files
from .filesystems import Filesystem, locate

# Called before a file is published or removed. It raises if this server may no longer do that.
Fence = Callable[[], None]


class Folder:
    def __init__(self, filesystem: Filesystem, path: str, label: str, fence: Fence | None) -> None:
        self._filesystem = filesystem
        self._path = path
        self._label = label
        self._fence = fence

    @classmethod
    def at(cls, location: str | Path, label: str = "", fence: Fence | None = None) -> Self:
        """`label` stands for the location in messages, since a URL may hold a password."""
        return cls(*locate(location), label, fence)

    def __truediv__(self, name: str) -> "Folder":
        return Folder(self._filesystem, self._join(name), self.label(name), self._fence)

    def label(self, name: str) -> str:
        return posixpath.join(self._label, name)

    def names(self) -> list[str]:
        try:
            with self._filesystem.use() as fs:
                paths = fs.ls(self._path, detail=False)
        except (FileNotFoundError, NotADirectoryError):
            return []
        return sorted(posixpath.basename(path.rstrip("/")) for path in paths)

    def read(self, name: str) -> bytes:
        try:
            with self._filesystem.use() as fs:
                content: bytes = fs.cat_file(self._join(name))
        except NotADirectoryError as error:
            raise FileNotFoundError(*error.args) from None
        return content

    def write(self, name: str, *pieces: Buffer) -> None:
        with self._filesystem.use() as fs:
            if self._filesystem.is_local:
                Path(self._path).mkdir(parents=True, exist_ok=True)
            elif self._filesystem.has_folders:
                _make_folders(fs, self._path)
            with fs.open(self._join(name), "wb") as file:
                for piece in pieces:
                    file.write(piece)
                if self._filesystem.is_local:
                    file.flush()
                    os.fsync(file.fileno())
                    # The next file is written much faster into these pages than into fresh ones.
                    files.free_pages(file, file.tell())

    def publish(self, name: str, content: bytes) -> None:
        """Write a file that appears whole or not at all, and only after all written before it."""
        if self._fence:
            self._fence()
        if not self._filesystem.shows_partial_files:
            self.write(name, content)
            return
        partial = f"{name}.partial"
        self.write(partial, content)
        if not self._filesystem.is_local:
            with self._filesystem.use() as fs:
                fs.mv(self._join(partial), self._join(name))
            return
        self.sync()
        Path(self._join(partial)).replace(self._join(name))
        self.sync()

    def probe(self) -> None:
        """Make the folder, and write, read and remove a small file. Raises what a save would."""
        name = f".probe-{secrets.token_hex(8)}"  # Other servers may be trying the same place.
        try:
            self.write(name, name.encode())
            if self.read(name) != name.encode():
                raise OSError(f"{self.label(name)} did not read back as it was written")
        except Exception:
            with suppress(Exception):
                self._unlink([name])
            raise
        self._unlink([name])

    def sync(self) -> None:
        """Force the names in this directory, and its own, to disk."""
        sync_directory(Path(self._path))

    def remove(self, names: list[str]) -> None:
        """Remove these files in order, and the folder if that empties it."""
        self._unlink(names)
        if self._filesystem.has_folders:
            # Each kind of server has its own error for a folder that is not empty.
            with suppress(Exception), self._filesystem.use() as fs:
                fs.rmdir(self._path)

    def _unlink(self, names: list[str]) -> None:
        for name in names:
            if self._fence:
                self._fence()
            with self._filesystem.use() as fs:
                fs.rm_file(self._join(name))

    def _join(self, name: str) -> str:
        return posixpath.join(self._path, name)


def _make_folders(fs: Any, path: str) -> None:
    """fsspec's `makedirs` fails if another thread or server makes one of them meanwhile."""
    parent = posixpath.dirname(path)
    if parent == path or fs.isdir(path):
        return
    _make_folders(fs, parent)
    try:
        fs.makedirs(path, exist_ok=True)
    except Exception:
        if not fs.isdir(path):
            raise
