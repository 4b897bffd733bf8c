"""The file system behind a location, in a form that threads can share."""

import ftplib
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import fsspec
from fsspec.implementations.local import LocalFileSystem

_TIMEOUT_SECONDS = 30
# Servers hang up on idle connections, and checkpoints are hours apart.
_REUSE_SECONDS = 5


class Filesystem:
    """One that fsspec has made safe for threads."""

    def __init__(self, fs: Any) -> None:
        self._fs = fs
        self.is_local = self.shows_partial_files = isinstance(fs, LocalFileSystem)
        # The async ones are buckets, where making a folder would make the bucket.
        self.has_folders = not getattr(fs, "async_impl", True)

    @contextmanager
    def use(self) -> Iterator[Any]:
        yield self._fs


class _Connections(Filesystem):
    """FTP or SFTP, where an fsspec object is one connection, for one thread, and never reopened."""

    def __init__(self, url: str) -> None:
        self._url = url
        self._is_ftp = url.startswith("ftp:")
        self.is_local, self.shows_partial_files, self.has_folders = False, True, True
        # Appending and popping are atomic, so threads share this list without a lock.
        self._idle: list[tuple[float, Any]] = []

    @contextmanager
    def use(self) -> Iterator[Any]:
        fs = self._take_fresh() or self._connect()
        try:
            yield fs
        except FileNotFoundError as error:
            # fsspec takes any refusal for a missing file, even "too busy" and "closing down".
            if isinstance(error.__cause__, ftplib.error_temp):
                self._close(fs)
                raise error.__cause__ from None
            self._idle.append((time.monotonic(), fs))
            raise
        except BaseException:
            self._close(fs)
            raise
        self._idle.append((time.monotonic(), fs))

    def _connect(self) -> Any:
        options = {"timeout": _TIMEOUT_SECONDS, "skip_instance_cache": True}
        if self._is_ftp:
            return fsspec.url_to_fs(self._url, use_listings_cache=False, **options)[0]
        fs = fsspec.url_to_fs(self._url, **options)[0]
        fs.ftp.get_channel().settimeout(_TIMEOUT_SECONDS)
        return fs

    def _take_fresh(self) -> Any:
        with suppress(IndexError):
            while True:
                since, fs = self._idle.pop()
                if time.monotonic() - since < _REUSE_SECONDS:
                    return fs
                self._close(fs)
        return None

    def _close(self, fs: Any) -> None:
        with suppress(Exception):
            (fs.ftp if self._is_ftp else fs.client).close()


def locate(location: str | Path) -> tuple[Filesystem, str]:
    """A location's file system, and its path there."""
    url = str(location)
    if "://" not in url:
        return Filesystem(LocalFileSystem()), Path(url).expanduser().resolve().as_posix()
    if url.startswith(("ftp://", "sftp://", "ssh://")):
        return _Connections(url), fsspec.core.strip_protocol(url)
    fs, path = fsspec.url_to_fs(url, use_listings_cache=False)
    return Filesystem(fs), path
