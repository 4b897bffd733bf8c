"""Arrays too large for memory, gathered in temporary files."""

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

    def append(self, **chunks: NDArray[Any]) -> None:
        for name, chunk in chunks.items():
            if name not in self._arrays:
                file = self._files.enter_context(TemporaryFile(dir=self._folder))  # noqa: SIM115
                self._arrays[name] = file, chunk[:0].copy()
            self._arrays[name][0].write(raw_bytes(chunk))

    def arrays(self) -> dict[str, NDArray[Any]]:
        """All that was appended, mapped into memory."""
        return {name: _mapped(*entry) for name, entry in self._arrays.items()}


def _mapped(file: IO[bytes], empty: NDArray[Any]) -> NDArray[Any]:
    file.flush()
    if file.tell() == 0:
        return empty
    return np.asarray(np.memmap(file, empty.dtype, "r")).reshape(-1, *empty.shape[1:])


@contextmanager
def spill_file(folder: Path | None = None) -> Iterator[SpillFile]:
    with ExitStack() as files:
        yield SpillFile(files, folder)
