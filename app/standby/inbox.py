"""The frames that a standby has received and not yet applied."""

import os
import tempfile
import time
from collections import deque
from pathlib import Path
from typing import IO, NamedTuple

from paramserver.protocol import wire
from paramserver.protocol.wire import Buffer

from .link import Frame

_MOST_IN_MEMORY = 32 << 20


class _Entry(NamedTuple):
    kind: Frame
    number: int
    payload: Buffer | range  # or its place in the file
    arrived_at: float


class Inbox:
    """While a snapshot is sent and read, training goes on, so most wait in a temporary file."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._entries: deque[_Entry] = deque()
        self._in_memory = self._in_file = 0
        self._file: IO[bytes] | None = None

    def __len__(self) -> int:
        return len(self._entries)

    def waited_seconds(self) -> float:
        return time.monotonic() - self._entries[0].arrived_at if self._entries else 0.0

    def put(self, kind: Frame, number: int, payload: Buffer) -> None:
        kept: Buffer | range = payload
        if self._in_memory > _MOST_IN_MEMORY and len(payload):
            self._file = self._file or tempfile.TemporaryFile(dir=self._directory)  # noqa: SIM115
            start = self._file.seek(0, os.SEEK_END)
            kept = range(start, start + self._file.write(payload))
            self._in_file += 1
        else:
            self._in_memory += len(payload)
        self._entries.append(_Entry(kind, number, kept, time.monotonic()))

    def take(self) -> tuple[Frame, int, Buffer]:
        kind, number, kept, _ = self._entries.popleft()
        if not isinstance(kept, range):
            self._in_memory -= len(kept)
            return kind, number, kept
        assert self._file is not None
        payload = wire.allocate(len(kept))
        self._file.seek(kept.start)
        self._file.readinto(payload)  # type: ignore[attr-defined]
        self._in_file -= 1
        if not self._in_file:
            self._close_file()
        return kind, number, payload

    def close(self) -> None:
        self._entries.clear()
        self._close_file()

    def _close_file(self) -> None:
        file, self._file = self._file, None
        if file is not None:
            file.close()
