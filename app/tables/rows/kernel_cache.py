"""numba's cache of compiled kernels, made unable to stop a start.

numba neither syncs its files nor checks them, and runs whatever machine code they hold. Here each
ends with a checksum, and one that does not match is compiled again. This extends numba's internals.
"""

import functools
import io
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numba
import xxhash
from numba.core.caching import FunctionCache, IndexDataCacheFile, NullCache

_CHECKSUM_BYTES = 8


def cache_for(function: Any) -> Any:
    try:
        cache = FunctionCache(function)
    except RuntimeError:  # It found no directory that it can write to.
        _warn_uncached()
        return NullCache()
    stamp = cache._impl.locator.get_source_stamp()
    cache._cache_file = _CheckedFiles(cache.cache_path, cache._impl.filename_base, stamp)
    return cache


class _CheckedFiles(IndexDataCacheFile):  # type: ignore[misc]
    def save(self, key: Any, data: Any) -> None:
        try:
            super().save(key, data)
        except OSError:
            _warn_uncached()

    def _load_index(self) -> Any:
        return super()._load_index() if _is_intact(self._index_path) else {}

    def _load_data(self, name: str) -> Any:
        return super()._load_data(name) if _is_intact(self._data_path(name)) else None

    @contextmanager
    def _open_for_write(self, filepath: str) -> Iterator[io.BytesIO]:
        content = io.BytesIO()
        yield content
        with super()._open_for_write(filepath) as file:
            # numba's reader stops before the checksum.
            file.write(content.getvalue() + _checksum(content.getvalue()))


def _is_intact(path: str) -> bool:
    try:
        content = Path(path).read_bytes()
    except OSError:
        return False
    return content[-_CHECKSUM_BYTES:] == _checksum(content[:-_CHECKSUM_BYTES])


def _checksum(content: bytes) -> bytes:
    return xxhash.xxh3_64_digest(content, _version())


@functools.cache
def _version() -> int:
    """numba watches only a kernel's own file, but kernels inline helpers from the others here."""
    sources = [file.read_bytes() for file in sorted(Path(__file__).parent.glob("[!.]*.py"))]
    return xxhash.xxh3_64_intdigest(b"".join([numba.__version__.encode(), *sources]))


@functools.cache
def _warn_uncached() -> None:
    logging.getLogger("paramserver").warning(
        "compiled kernels cannot be cached, so every start compiles them again; "
        "set NUMBA_CACHE_DIR to a writable directory that has room"
    )
