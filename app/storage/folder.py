"""A directory or a bucket, in which files are written durably."""

import os
import posixpath
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

import fsspec
from fsspec.implementations.local import LocalFileSystem

from paramserver._wire import Buffer


class Folder:
    def __init__(self, filesystem: Any, path: str, label: str) -> None:
        self._fs = filesystem
        self._path = path
        self._local = isinstance(filesystem, LocalFileSystem)
        self._label = label

    @classmethod
    def at(cls, location: str | Path, label: str = "") -> Self:
        """`label` stands for the location in messages, since a URL may hold a password."""
        if "://" not in str(location):
            return cls(LocalFileSystem(), Path(location).expanduser().resolve().as_posix(), label)
        filesystem, path = fsspec.url_to_fs(location, use_listings_cache=False)
        return cls(filesystem, path, label)

    def __truediv__(self, name: str) -> "Folder":
        return Folder(self._fs, self._join(name), self.label(name))

    def label(self, name: str) -> str:
        return posixpath.join(self._label, name)

    def names(self) -> list[str]:
        try:
            paths = self._fs.ls(self._path, detail=False)
        except (FileNotFoundError, NotADirectoryError):
            return []
        return sorted(posixpath.basename(path.rstrip("/")) for path in paths)

    def read(self, name: str) -> bytes:
        try:
            content: bytes = self._fs.cat_file(self._join(name))
        except NotADirectoryError as error:
            raise FileNotFoundError(*error.args) from None
        return content

    def write(self, name: str, *pieces: Buffer) -> None:
        if self._local:
            Path(self._path).mkdir(parents=True, exist_ok=True)
        with self._fs.open(self._join(name), "wb") as file:
            for piece in pieces:
                file.write(piece)
            if self._local:
                file.flush()
                os.fsync(file.fileno())

    def publish(self, name: str, content: bytes) -> None:
        """Write a file that appears whole or not at all, and only after all written before it."""
        if not self._local:
            self.write(name, content)
            return
        self.write(f"{name}.partial", content)
        self.sync()
        Path(self._join(f"{name}.partial")).replace(self._join(name))
        self.sync()

    def sync(self) -> None:
        """Force the names in this directory, and its own, to disk."""
        for path in (self._path, posixpath.dirname(self._path)) if os.name == "posix" else ():
            with suppress(PermissionError):
                descriptor = os.open(path, os.O_RDONLY)
                try:
                    os.fsync(descriptor)
                finally:
                    os.close(descriptor)

    def remove(self, names: list[str]) -> None:
        """Remove these files in order, and the folder if that empties it."""
        for name in names:
            self._fs.rm_file(self._join(name))
        if self._local:
            with suppress(OSError):
                Path(self._path).rmdir()

    def _join(self, name: str) -> str:
        return posixpath.join(self._path, name)
