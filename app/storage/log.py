"""The write-ahead log: checksummed records, each holding the writes of one request."""

import errno
import logging
import mmap
import os
import struct
from collections.abc import Iterator, Sequence
from pathlib import Path

import xxhash

from paramserver.protocol import wire

from . import Damaged, files

logger = logging.getLogger("paramserver")

_MAGIC = b"PSLOG\r\n\x01"
# The magic, the record's own offset, its payload's size and checksum; then a checksum of these.
_HEAD = struct.Struct("<8sQQQ")
_HEADER_SIZE = _HEAD.size + 8
# The largest page that the kernel caches a file in. Freeing the last would have it read again.
_LARGEST_PAGE = 2 << 20


def record_size(record: wire.Message) -> int:
    return _HEADER_SIZE + sum(map(len, wire.encode(record)))


class Log:
    def __init__(self, path: Path, salt: int) -> None:
        """`salt` is this log's alone, so that no bytes from a client can pass for a record."""
        self.path = path
        self.salt = salt
        try:
            self._file = path.open("r+b", buffering=0)
        except FileNotFoundError:
            raise Damaged(f"{path} is missing") from None
        self.size = 0  # of the records read or appended
        self.records = 0
        self.synced = 0
        self._can_allocate = True
        self.fault: OSError | None = None  # once set, the file is not to be trusted

    def read(self) -> Iterator[wire.Message]:
        """Every record, before any is appended. A torn last one is then cut off."""
        end = os.fstat(self._file.fileno()).st_size
        with self.path.open("rb") as file:
            while (header := self._parse(file.read(_HEADER_SIZE), self.size)) is not None:
                size, checksum = header
                if self.size + _HEADER_SIZE + size > end:
                    break
                payload = wire.allocate(size)
                file.readinto(payload)
                if xxhash.xxh3_64_intdigest(payload) != checksum:
                    break
                self.size += _HEADER_SIZE + size
                self.records += 1
                yield wire.decode(payload)
        if self.size < end:
            self._drop_tail(end)
        self._file.seek(self.size)

    def append(self, record: wire.Message) -> None:
        self.write(wire.encode(record))

    def reserve(self, payload_size: int) -> bool:
        """Make sure of room for the next record. If this fails, only writing it will tell."""
        end = self.size + _HEADER_SIZE + payload_size
        if self.fault is not None or not self._can_allocate or not files.is_within_limit(end):
            return False
        try:
            files.allocate(self._file, self.size, end)
        except OSError as error:
            self._can_allocate = error.errno not in (errno.EOPNOTSUPP, errno.ENOSYS)
            self._roll_back()  # which frees the blocks that it did get
            return False
        return True

    def write(self, payload: Sequence[wire.Buffer]) -> None:
        """Hand a record to the operating system, or raise OSError and leave the log as it was."""
        if self.fault is not None:
            raise OSError(*self.fault.args)
        checksum = xxhash.xxh3_64()
        for piece in payload:
            checksum.update(piece)
        size = sum(map(len, payload))
        head = _HEAD.pack(_MAGIC, self.size, size, checksum.intdigest())
        try:
            files.write_all(self._file, [head + self._seal(head), *payload])
        except OSError:
            self._roll_back()
            raise
        self.size += _HEADER_SIZE + size
        self.records += 1

    def sync(self) -> None:
        """Force the records so far to disk. Appending may go on meanwhile."""
        size = self.size
        if self.fault is not None:
            raise OSError(*self.fault.args)
        try:
            os.fsync(self._file.fileno())
        except OSError as error:
            # The kernel reports a lost write once, and a second fsync would seem to succeed.
            self.fault = error
            raise
        self.synced = size
        self.free_pages()

    def free_pages(self) -> None:
        """Only recovery reads the cached pages, and writing into reused ones is quicker."""
        files.free_pages(self._file, self.size // _LARGEST_PAGE * _LARGEST_PAGE)

    def close(self) -> None:
        self._file.close()

    def _roll_back(self) -> None:
        try:
            self._file.truncate(self.size)
            self._file.seek(self.size)
        except OSError as error:
            self.fault = error

    def _seal(self, head: bytes) -> bytes:
        return xxhash.xxh3_64_digest(head, self.salt)

    def _parse(self, header: bytes, offset: int) -> tuple[int, int] | None:
        """The payload's size and checksum, if this is a sound header."""
        head, seal = header[: _HEAD.size], header[_HEAD.size :]
        if len(header) < _HEADER_SIZE or seal != self._seal(head):
            return None
        _, own_offset, size, checksum = _HEAD.unpack(head)
        if own_offset != offset:
            raise Damaged(f"{self.path} has lost or gained bytes before byte {offset}")
        return size, checksum

    def _drop_tail(self, end: int) -> None:
        with mmap.mmap(self._file.fileno(), 0, access=mmap.ACCESS_READ) as content:
            later = self.size
            while (later := content.find(_MAGIC, later + 1)) >= 0:
                if self._parse(content[later : later + _HEADER_SIZE], later) is not None:
                    raise Damaged(
                        f"{self.path} is damaged at byte {self.size}, and sound records follow. "
                        f"Restore a checkpoint into an empty data directory, or cut the file to "
                        f"{self.size} bytes to give up every write from there on"
                    )
        logger.warning("%s: dropped a torn last record of %d bytes", self.path, end - self.size)
        self._file.truncate(self.size)
