"""The data directory: one snapshot, and the log of all that came after it.

A snapshot and its log make a generation. While the next snapshot is being written, writes already
go to the next generation's log, so there are two logs at most. `current.json` says what counts.
"""

import logging
import re
import secrets
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from typing import Any

import filelock
import orjson

from paramserver.protocol.layout import SPARE, Share
from paramserver.protocol.wire import Message

from ..tables.disk.folder import RowFolder
from . import FORMAT, Damaged, manifest, snapshots
from .cuts import Cut
from .folder import Folder
from .log import Log, record_size
from .snapshots import Snapshot

logger = logging.getLogger("paramserver")

Logged = tuple[Log, Message]

CURRENT = "current.json"
COPY = "copy.json"  # what it is to a pair; see `standby/record.py`
_RESTORE = "Restore a checkpoint into an empty data directory"
_LOG = "writes.log"
_LOCK = "lock"
_GENERATION = re.compile(r"generation-([0-9]{8,})")
# Every log starts with this, so that an empty file is known to have been cut.
_FIRST_RECORD: dict[str, Any] = {"ops": [], "key": None}


def is_reserved(name: str) -> bool:
    """Whether a data directory uses this name."""
    return name in (CURRENT, f"{CURRENT}.partial", _LOCK) or bool(_GENERATION.fullmatch(name))


def has_writes(path: Path) -> bool:
    """Whether the directory has more than a first start leaves."""
    return any(
        log.parent.name != _name(0) or log.stat().st_size > record_size(_FIRST_RECORD)
        for log in path.glob(f"generation-*/{_LOG}")
    )


class InUse(Exception):
    pass


class DataDir:
    def __init__(self, path: Path, share: Share) -> None:
        self.path = path
        # What it started as. Resizes since then are in its snapshot and its log.
        self.share = share
        self._folder = Folder.at(path, label=str(path))
        path.mkdir(parents=True, exist_ok=True)
        # The system releases it however the process ends.
        self._lock = filelock.FileLock(path / _LOCK, timeout=0, thread_local=False)
        try:
            self._lock.acquire()
        except filelock.Timeout:
            raise InUse(f"another server is using {path}; stop it, or choose another") from None
        self.rows = RowFolder(path / "rows")
        self.generation = 0
        self.has_next_log = False
        self._next_log_is_synced = False

    def open(self) -> tuple[Snapshot, Log, Log | None]:
        """The snapshot, its log, and the next log if writes may have gone on to that."""
        if not (self.path / CURRENT).exists():
            # Only a first start that was cut short leaves a generation and no pointer to it.
            if has_writes(self.path):
                raise Damaged(f"{self.path / CURRENT} is missing")
            self.generation = -1
            with closing(self.stage(Cut({}, None, True))) as first:
                self.advance(first)
        label = self._folder.label(CURRENT)
        pointer = manifest.read_versioned(self._folder.read(CURRENT), label)
        generation = pointer.get("generation")
        if type(generation) is not int:
            raise Damaged(f"{label} is damaged: it names no generation")
        self.share = Share(pointer.get("rank", 0), pointer.get("servers", 1))
        self.generation = generation
        folder = self._folder / _name(generation)
        try:
            snapshot = Snapshot.open(folder)
        except FileNotFoundError:
            raise Damaged(f"{folder.label(manifest.NAME)} is missing") from None
        log = self._log(generation, snapshot.manifest.id, pointer.get("log_bytes", 0))
        salt, least = pointer.get("next_log"), pointer.get("next_log_bytes", 0)
        self._next_log_is_synced = bool(least)
        exists = (self.path / _name(generation + 1) / _LOG).exists()
        self.has_next_log = salt is not None and (exists or bool(least))
        return snapshot, log, self._log(generation + 1, salt, least) if self.has_next_log else None

    def check_share(self, given: Share) -> None:
        """For a directory that has been through no resize."""
        own = f"{self.path} belongs to rank {self.share.rank} of {self.share.servers}"
        if self.share.rank == SPARE != given.rank:
            raise Damaged(f"{self.path} is that of a spare; give --spare, or empty it")
        if given.rank == SPARE != self.share.rank:
            raise Damaged(f"{own}, and a spare must be empty; give it another --data-dir")
        if given != self.share:
            raise Damaged(
                f"{own}, and this is rank {given.rank} of {given.servers}. To change the number of "
                "servers, start them as before, and use `paramserver resize`; or save a "
                "checkpoint, and start the new ones on empty data directories with --restore"
            )

    def records(self, snapshot: Snapshot, log: Log, next_log: Log | None) -> Iterator[Logged]:
        """All that came after the snapshot. Afterwards, `has_next_log` says where it ended."""
        start = snapshot.manifest.log_start
        yield from ((log, record) for record in log.read() if log.size > start)
        if log.size < start:
            raise Damaged(f"{log.path} ends before its snapshot was taken. {_RESTORE}")
        if next_log is None:
            return
        later = next_log.read()
        first = next(later, None)
        if first is not None and first["follows"] == log.size:
            yield from ((next_log, record) for record in later)
            return
        if self._next_log_is_synced:
            raise Damaged(
                f"{log.path} has lost its end, and {next_log.path} goes on from there. {_RESTORE}, "
                f"or give up the later writes by removing next_log from {self.path / CURRENT}"
            )
        if first is not None:  # The system crashed before either log was forced to disk.
            logger.warning("%s: dropped, since the log before it lost its end", next_log.path)
        self.has_next_log = False

    def new_log(self) -> Log:
        """An empty log, in a generation after those in use."""
        self.discard_unfinished()
        folder = self._folder / _name(generation := self._unused())
        try:
            folder.write(_LOG)
            folder.sync()
        except OSError:
            self.discard_unfinished()
            raise
        return self._log(generation, secrets.token_hex(8))

    def go_on(self, log: Log, next_log: Log) -> None:
        """Writes go to `next_log` from now on. `note_sizes` must have named it."""
        next_log.append(_FIRST_RECORD | {"follows": log.size})
        self.has_next_log = True

    def write(self, cut: Cut, log: Log, **header: Any) -> None:
        """The snapshot of this log's generation. It counts from `advance` on."""
        folder = self._folder / log.path.parent.name
        snapshots.remove(folder)
        cut.write(folder, id=_salt(log), **header)

    def stage(self, cut: Cut, **header: Any) -> Log:
        """A new generation that does not go on from the present log, so writes must be paused."""
        with ExitStack() as undo, closing(cut):
            undo.callback(self.rows.abandon)
            undo.callback(self.discard_unfinished)
            log = undo.enter_context(closing(self.new_log()))
            self.write(cut, log, **header)
            log.append(_FIRST_RECORD)
            log.sync()
            undo.pop_all()
        return log

    def adopt(self, snapshot: Path) -> None:
        """Move on to a snapshot from another server, whatever state the directory is in."""
        names = [_GENERATION.fullmatch(path.name) for path in self.path.iterdir()]
        generation = max((int(name[1]) for name in names if name), default=0) + 1
        snapshot.rename(self.path / _name(generation))
        folder = self._folder / _name(generation)
        folder.write(_LOG)
        folder.sync()
        with closing(self._log(generation, Snapshot.open(folder).manifest.id)) as log:
            log.append(_FIRST_RECORD)
            log.sync()
            self.advance(log)

    def leave_pair(self) -> None:
        """Its pair must never count on a copy that has taken writes of its own."""
        if (self.path / COPY).is_file():
            (self.path / COPY).unlink()
            self._folder.sync()

    def advance(self, log: Log) -> None:
        """Move on to this log's generation, whose snapshot is written."""
        pointer, current = self._pointer(log), self.path / CURRENT
        try:
            self._folder.publish(CURRENT, pointer)
        except OSError:
            # If only the last sync failed, the pointer has moved, and there is no way back.
            if not current.exists() or current.read_bytes() != pointer:
                raise
        self.generation, self.has_next_log = _generation(log), False
        self.rows.advance()

    def note_sizes(self, log: Log, next_log: Log | None = None) -> None:
        """Record how much of the logs is on disk, and that this release has written to them."""
        self._folder.publish(CURRENT, self._pointer(log, next_log))

    def close(self) -> None:
        self.rows.close()
        self._lock.release()

    def sweep(self, surely: bool = False) -> None:
        """Remove earlier generations. The next one may be being written meanwhile."""
        for path in self.path.iterdir():
            match = _GENERATION.fullmatch(path.name)
            if match and int(match[1]) < self.generation:
                shutil.rmtree(path, ignore_errors=True)
                if surely and path.exists():
                    raise OSError(f"{path} cannot be removed")
        if surely:
            self._folder.sync()
            self.rows.erase()

    def discard_unfinished(self) -> None:
        """Remove what a crash in a snapshot left. No snapshot may be under way."""
        shutil.rmtree(self.path / _name(self._unused()), ignore_errors=True)
        if self.has_next_log:
            with suppress(OSError):
                snapshots.remove(self._folder / _name(self.generation + 1))

    def _unused(self) -> int:
        return self.generation + 1 + self.has_next_log

    def _pointer(self, log: Log, next_log: Log | None = None) -> bytes:
        fields = {"format": FORMAT, "generation": _generation(log), "log_bytes": log.synced}
        later = {"next_log": _salt(next_log), "next_log_bytes": next_log.synced} if next_log else {}
        return orjson.dumps(
            fields | {"rank": self.share.rank, "servers": self.share.servers} | later
        )

    def _log(self, generation: int, salt: Any, least: Any = 0) -> Log:
        if not isinstance(salt, str) or not re.fullmatch("[0-9a-f]{1,16}", salt):
            raise Damaged(f"{self.path / CURRENT} is damaged: {salt!r} is not the id of a log")
        log = Log(self.path / _name(generation) / _LOG, int(salt, 16))
        size = log.path.stat().st_size
        if type(least) is not int or size < least:
            log.close()
            field = "log_bytes" if generation == self.generation else "next_log_bytes"
            raise Damaged(
                f"{log.path} has {size} bytes, and had at least {least}: it was cut short. "
                f"{_RESTORE}, or give up the missing writes by setting {field} to 0 in "
                f"{self.path / CURRENT}"
            )
        return log


def _salt(log: Log) -> str:
    return f"{log.salt:016x}"


def _generation(log: Log) -> int:
    return int(log.path.parent.name.partition("-")[2])


def _name(generation: int) -> str:
    return f"generation-{generation:08}"
