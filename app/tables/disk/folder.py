"""A server's row files: which the snapshots need, and which can go."""

import errno
import os
import re
import secrets
import shutil
import threading
import weakref
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Protocol

from ...directories import sync_directory
from ...threads import started_pool
from ..refusals import Refusal
from .file import RowFile
from .slots import SNAPSHOT_BITS

_NAME = re.compile(r"[0-9a-f]{16}\.rows")
_THREADS = 12
_MOST_PREFETCHES = 4
_OVERSIZED = 1.15  # times the size that a file should stay within


class _Store(Protocol):
    def move_down(self) -> None: ...


class RowFolder:
    """Files are the tables' for as long as those exist, and the snapshot's until the next one."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._lock = threading.Lock()
        # These outlive their stores, so that it is a thread that closes and removes them.
        self._files: dict[str, RowFile] = {}
        self._stores: weakref.WeakValueDictionary[str, _Store] = weakref.WeakValueDictionary()
        self.current_bit, self.next_bit = SNAPSHOT_BITS
        self._in_current: set[str] = set()
        self._in_next: set[str] = set()
        self._left_out: set[str] = set()  # Their tables were gone at the next snapshot's cut.
        self._is_recovered = self._is_closed = False
        self._bytes_of_dropped = 0  # in files that only the snapshot needs
        self.wants_snapshot = False  # for a reason other than `stale_bytes`
        self._prefetches = threading.Semaphore(_MOST_PREFETCHES)

    @cached_property
    def threads(self) -> ThreadPoolExecutor:
        return started_pool(_THREADS, "disk")

    @property
    def is_in_use(self) -> bool:
        return bool(self._stores)

    def check_room(self, size: int) -> None:
        """Before a write is logged that makes a table of this size."""
        if os.name != "posix":
            raise Refusal("invalid_input", "storage: tables on disk need Linux or macOS")
        _ = self.threads
        if size and size > (free := shutil.disk_usage(self.path.parent).free):
            detail = f"its rows need {size:,} bytes of the data directory's disk"
            raise Refusal("disk_full", f"{detail}, which has {free:,} free; make room")

    def open(self, store: _Store, slot_size: int, name: str | None = None) -> RowFile:
        """A new file, or one that the snapshot names."""
        if name is not None and not _NAME.fullmatch(name):
            raise Refusal("damaged_rows", f"{name!r} is not the name of a row file")
        file = RowFile(self.path / (name or f"{secrets.token_hex(8)}.rows"), slot_size)
        with self._lock:
            self._files[file.path.name], self._stores[file.path.name] = file, store
            self._in_current |= {name} if name else set()
            file.is_retired = self._is_closed
        return file

    def prefetch(self, work: Callable[[], None]) -> None:
        """It is only a hint, so it is dropped while the disk is behind."""
        if self._prefetches.acquire(blocking=False):
            self.threads.submit(work).add_done_callback(lambda _: self._prefetches.release())

    def run_together(self, jobs: Sequence[Callable[[], None]]) -> None:
        """The caller runs those that no thread has begun, so it may be one of the threads itself.

        None is still running when this ends, even by an error.
        """
        others = [self.threads.submit(job) for job in jobs[1:]]
        try:
            jobs[0]()
            for job, other in zip(jobs[1:], others, strict=True):
                if other.cancel():
                    job()
        finally:
            wait(begun := [other for other in others if not other.cancel()])
        for other in begun:
            other.result()

    def row_bytes(self) -> int:
        return sum(file.slots.rows * file.slot_size for file, _ in self._each())

    def stale_bytes(self) -> int:
        """What a snapshot would free."""
        stale = ((file.slots.used - file.slots.rows) * file.slot_size for file, _ in self._each())
        return self._bytes_of_dropped + sum(stale)

    def start_recovery(self) -> None:
        """The tables that have the files now may live on for a while, and must not write."""
        with self._lock:
            self._is_recovered = False
            files, self._files = self._files, {}
            self._stores.clear()
            self._in_current, self._in_next, self._left_out = set(), set(), set()
        for file in files.values():
            file.retire()

    def end_recovery(self) -> None:
        self._is_recovered = True
        self.remove_unused()

    def close(self) -> None:
        self._is_closed = True
        self.start_recovery()

    def keep(self, names: Collection[str]) -> None:
        """At a snapshot's cut: these are the files of all the tables that there are."""
        with self._lock:
            self._in_next = set(names)
            self._left_out = self._files.keys() - self._in_next
        self.wants_snapshot = False

    def advance(self) -> None:
        """That snapshot now counts, in place of the one before."""
        with self._lock:
            self._in_current, self._in_next = self._in_next, self._in_current
            self.current_bit, self.next_bit = self.next_bit, self.current_bit
            gone = [self._files[name] for name in self._left_out & self._files.keys()]
        for file in gone:  # Whatever still reads its table has it open, and can go on.
            file.retire()
        self.abandon()

    def abandon(self) -> None:
        """Free what only the snapshot that was being written needed."""
        with self._lock:
            self._in_next, self._left_out = set(), set()
        for file, _ in self._each():
            file.slots.forget(self.next_bit)
            if _is_oversized(file):
                with suppress(OSError):
                    file.shorten()
        self.remove_unused()

    def tidy(self) -> None:
        """Remove the files of dropped tables, and shorten those that have lost many rows."""
        self.remove_unused()
        for file, store in self._each():
            with suppress(OSError, Refusal):
                if _is_oversized(file):
                    store.move_down()
                    file.shorten()
                # A snapshot frees the slots at its end, and mends it.
                if _is_oversized(file) or (file.slots.rows and file.is_cut_or_missing()):
                    self.wants_snapshot = True

    def erase(self) -> None:
        """Leave nothing in any file but what rows and the snapshot refer to."""
        self.remove_unused(surely=True)
        for file, _ in self._each():
            file.erase()
        if not self._is_recovered:
            raise OSError(errno.EBUSY, "the tables are being loaded")
        self.sync()

    def sync(self) -> None:
        """Force the files' names to disk."""
        if self.path.exists():
            sync_directory(self.path)

    def remove_unused(self, surely: bool = False) -> None:
        with self._lock:
            dead = [self._files.pop(name) for name in list(self._files) if name not in self._stores]
        dropped = 0
        for path in self.path.glob("*.rows"):
            with self._lock:
                file = self._files.get(path.name)
                is_needed = not self._is_recovered or (file is not None and not file.is_retired)
                is_kept = path.name in self._in_current or path.name in self._in_next
            with suppress(FileNotFoundError if surely else OSError):
                if not is_needed and is_kept:
                    dropped += path.stat().st_size
                elif not is_needed and _NAME.fullmatch(path.name):
                    path.unlink()
        self._bytes_of_dropped = dropped
        dead.clear()  # which closes them

    def _each(self) -> list[tuple[RowFile, _Store]]:
        """None during a recovery, when a slot that seems free may be one that is yet to be read."""
        with self._lock:
            stores = list(self._stores.items()) if self._is_recovered else []
            pairs = [(self._files[name], store) for name, store in stores]
        return [(file, store) for file, store in pairs if not file.is_retired]


def _is_oversized(file: RowFile) -> bool:
    return file.size > _OVERSIZED * file.slots.limit * file.slot_size + (4 << 20)


def required(disk: RowFolder | None) -> RowFolder:
    if disk is None:
        raise Refusal(
            "no_data_dir",
            'storage: "disk" keeps rows in the data directory, and this server has none; start it '
            'with --data-dir, or give the table "storage": {"type": "memory"}',
        )
    return disk
