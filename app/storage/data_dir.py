"""The data directory: one snapshot, and the log of all that came after it."""

import re
import shutil
from contextlib import closing
from pathlib import Path
from typing import Any

import filelock
import orjson

from paramserver.protocol.layout import Share

from . import FORMAT, Damaged, manifest, snapshots
from .folder import Folder
from .log import Log, record_size
from .snapshots import Snapshot, Tables

CURRENT = "current.json"
_LOG = "writes.log"
_LOCK = "lock"
_GENERATION = re.compile(r"generation-([0-9]{8,})")
# Every log starts with this, so that an empty file is known to have been cut.
_FIRST_RECORD: dict[str, Any] = {"ops": [], "key": None}


def is_reserved(name: str) -> bool:
    """Whether a data directory uses this name."""
    return name in (CURRENT, f"{CURRENT}.partial", _LOCK) or bool(_GENERATION.fullmatch(name))


class InUse(Exception):
    pass


class DataDir:
    """A snapshot and its log make a generation. Replacing `current.json` moves to the next."""

    def __init__(self, path: Path, share: Share) -> None:
        self.path = path
        self._share = share
        self._folder = Folder.at(path, label=str(path))
        path.mkdir(parents=True, exist_ok=True)
        # The system releases it however the process ends.
        self._lock = filelock.FileLock(path / _LOCK, timeout=0, thread_local=False)
        try:
            self._lock.acquire()
        except filelock.Timeout:
            raise InUse(f"another server is using {path}; stop it, or choose another") from None
        self.generation = 0

    def open(self) -> tuple[Snapshot, Log]:
        if not (self.path / CURRENT).exists():
            # Only a first start that was cut short leaves a generation and no pointer to it.
            for old in self.path.glob(f"generation-*/{_LOG}"):
                if old.parent.name != _name(0) or old.stat().st_size > record_size(_FIRST_RECORD):
                    raise Damaged(f"{self.path / CURRENT} is missing")
            self.generation = -1
            with closing(self.stage({})) as first:
                self.advance(first)
        label = self._folder.label(CURRENT)
        pointer = manifest.read_versioned(self._folder.read(CURRENT), label)
        generation, share = (
            pointer.get("generation"),
            Share(*map(pointer.get, Share._fields, Share())),
        )
        if type(generation) is not int:
            raise Damaged(f"{label} is damaged: it names no generation")
        if share != self._share:
            raise Damaged(
                f"{self.path} belongs to rank {share.rank} of {share.servers}, and this is rank "
                f"{self._share.rank} of {self._share.servers}. To change the number of servers, "
                "save a checkpoint on the old ones, and start the new ones on empty data "
                "directories with --restore"
            )
        self.generation = generation
        folder = self._folder / _name(generation)
        try:
            snapshot = Snapshot.open(folder)
        except FileNotFoundError:
            raise Damaged(f"{folder.label(manifest.NAME)} is missing") from None
        log = self._log(generation, snapshot.manifest)
        size, least = log.path.stat().st_size, pointer.get("log_bytes", 0)
        if type(least) is not int or size < least:
            log.close()
            raise Damaged(
                f"{log.path} has {size} bytes, and had at least {least}: it was cut short. Restore "
                "a checkpoint into an empty data directory, or give up the missing writes by "
                f"setting log_bytes to 0 in {label}"
            )
        return snapshot, log

    def stage(self, tables: Tables, **header: Any) -> Log:
        """Write the next generation's snapshot, and start its log. It counts from `advance` on."""
        generation = self.generation + 1
        folder, log = self._folder / _name(generation), None
        self.discard_unfinished()
        try:
            folder.write(_LOG)
            log = self._log(generation, snapshots.write(folder, tables, None, True, **header))
            log.append(_FIRST_RECORD)
            log.sync()
        except BaseException:
            if log is not None:
                log.close()
            self.discard_unfinished()
            raise
        return log

    def advance(self, log: Log) -> None:
        """Move on to the generation that was staged with this log."""
        pointer, current = self._pointer(self.generation + 1, log), self.path / CURRENT
        try:
            self._folder.publish(CURRENT, pointer)
        except OSError:
            # If only the last sync failed, the pointer has moved, and there is no way back.
            if not current.exists() or current.read_bytes() != pointer:
                raise
        self.generation += 1

    def note_size(self, log: Log) -> None:
        """Record how much of the log is on disk, and that this release has written to it."""
        self._folder.publish(CURRENT, self._pointer(self.generation, log))

    def close(self) -> None:
        self._lock.release()

    def sweep(self) -> None:
        """Remove earlier generations. The next one may be being written meanwhile."""
        for path in self.path.iterdir():
            match = _GENERATION.fullmatch(path.name)
            if match and int(match[1]) < self.generation:
                shutil.rmtree(path, ignore_errors=True)

    def discard_unfinished(self) -> None:
        """Remove what a crash in a snapshot left. No snapshot may be under way."""
        shutil.rmtree(self.path / _name(self.generation + 1), ignore_errors=True)

    def _pointer(self, generation: int, log: Log) -> bytes:
        fields = {"format": FORMAT, "generation": generation, "log_bytes": log.synced}
        return orjson.dumps(fields | self._share._asdict())

    def _log(self, generation: int, snapshot: manifest.Manifest) -> Log:
        return Log(self.path / _name(generation) / _LOG, salt=int(snapshot.id, 16))


def _name(generation: int) -> str:
    return f"generation-{generation:08}"
