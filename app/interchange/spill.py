"""Arrays too large for memory, gathered in temporary files."""

import mmap
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from paramserver.protocol.wire import raw_bytes


class SpillFile:
    """Arrays by name, each growing along its first axis."""

    def __init__(self, files: ExitStack, folder: Path | None) -> None:
        self._files = files
        self._folder = folder
        self._arrays: dict[str, tuple[IO[bytes], NDArray[Any]]] = {}
        self._maps: list[mmap.mmap] = []

    def append(self, **chunks: NDArray[Any]) -> None:
        for name, chunk in chunks.items():
            self._file(name, chunk).write(raw_bytes(chunk))

    def put(self, name: str, start: int, chunk: NDArray[Any]) -> None:
        """For a flat array whose chunks come in any order."""
        file = self._file(name, chunk)
        file.seek(start * chunk.itemsize)
        file.write(raw_bytes(chunk))

    def arrays(self) -> dict[str, NDArray[Any]]:
        """All that was appended, mapped into memory."""
        return {name: self._mapped(*entry) for name, entry in self._arrays.items()}

    def release(self) -> None:
        """Stop holding the mapped pages that have been read. The arrays stay valid."""
        for pages in self._maps if hasattr(mmap, "MADV_DONTNEED") else ():
            pages.madvise(mmap.MADV_DONTNEED)

    def _file(self, name: str, chunk: NDArray[Any]) -> IO[bytes]:
        if name not in self._arrays:
            file = self._files.enter_context(TemporaryFile(dir=self._folder))  # noqa: SIM115
            self._arrays[name] = file, chunk[:0].copy()
        return self._arrays[name][0]

    def _mapped(self, file: IO[bytes], empty: NDArray[Any]) -> NDArray[Any]:
        file.flush()
        if file.tell() == 0:
            return empty
        self._maps.append(pages := mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
        return np.frombuffer(pages, empty.dtype).reshape(-1, *empty.shape[1:])


@contextmanager
def spill_file(folder: Path | None = None) -> Iterator[SpillFile]:
    with ExitStack() as files:
        yield SpillFile(files, folder)
