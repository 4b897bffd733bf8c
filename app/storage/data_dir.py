"""The data directory: one snapshot, and the log of all that came after it."""

import re
import shutil
from pathlib import Path
from typing import Any

import filelock
import orjson

from paramserver._layout import Share

from . import FORMAT, Damaged, images, manifest
from .folder import Folder
from .images import Image, Tables
from .log import Log

_CURRENT = "current.json"
_LOG = "writes.log"
_GENERATION = re.compile(r"generation-([0-9]{8,})")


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
        self._lock = filelock.FileLock(path / "lock", timeout=0, thread_local=False)
        try:
            self._lock.acquire()
        except filelock.Timeout:
            raise InUse(f"another server is using {path}; stop it, or choose another") from None
        self.generation = 0

    def open(self) -> tuple[Image, Log]:
        if not (self.path / _CURRENT).exists():
            # Only a first start that was cut short leaves a generation and no pointer to it.
            for log in self.path.glob(f"generation-*/{_LOG}"):
                if log.parent.name != _name(0) or log.stat().st_size:
                    raise Damaged(f"{self.path / _CURRENT} is missing")
            self._begin(0, {}, []).close()
        label = self._folder.label(_CURRENT)
        pointer = manifest.read_versioned(self._folder.read(_CURRENT), label)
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
            image = Image.open(folder)
        except FileNotFoundError:
            raise Damaged(f"{folder.label(manifest.NAME)} is missing") from None
        return image, self._log(generation, image.manifest)

    def advance(self, tables: Tables, retries: list[list[Any]]) -> Log:
        """Write a snapshot, and start an empty log after it."""
        return self._begin(self.generation + 1, tables, retries)

    def sweep(self) -> None:
        """Remove earlier generations. The next one may be being written meanwhile."""
        for path in self.path.iterdir():
            match = _GENERATION.fullmatch(path.name)
            if match and int(match[1]) < self.generation:
                shutil.rmtree(path, ignore_errors=True)

    def discard_unfinished(self) -> None:
        """Remove what a crash in a snapshot left. No snapshot may be under way."""
        shutil.rmtree(self.path / _name(self.generation + 1), ignore_errors=True)

    def _begin(self, generation: int, tables: Tables, retries: list[list[Any]]) -> Log:
        folder, path = self._folder / _name(generation), self.path / _name(generation)
        pointer = orjson.dumps(
            {"format": FORMAT, "generation": generation, **self._share._asdict()}
        )
        shutil.rmtree(path, ignore_errors=True)
        log = None
        try:
            folder.write(_LOG)
            written = images.write(folder, tables, None, with_open_round=True, retries=retries)
            log = self._log(generation, written)
            self._folder.publish(_CURRENT, pointer)
        except OSError:
            current = self.path / _CURRENT
            # If only the last sync failed, the pointer has moved, and there is no way back.
            if log is None or not current.exists() or current.read_bytes() != pointer:
                shutil.rmtree(path, ignore_errors=True)
                raise
        self.generation = generation
        return log

    def _log(self, generation: int, snapshot: manifest.Manifest) -> Log:
        return Log(self.path / _name(generation) / _LOG, salt=int(snapshot.id, 16))


def _name(generation: int) -> str:
    return f"generation-{generation:08}"
