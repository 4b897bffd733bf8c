"""Records in a directory, for copies on one machine.

There is no lock, which a frozen copy would hold for ever. A rank's folder has VERSION.json, and an
empty file VERSION.current. A swap renames that file, and of two renames only one finds it.
"""

import asyncio
import errno
import secrets
import shlex
import shutil
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import TypeVar
from urllib.parse import urlsplit

from ...settings import Settings, is_loopback
from ...storage.folder import Folder
from .base import TIMEOUT_SECONDS, Stored, Unreachable

T = TypeVar("T")

_CURRENT = ".current"
_NO_RECORD = Stored(None, "")
_READ_ATTEMPTS = 100


class Directory:
    def __init__(self, where: str, settings: Settings) -> None:
        rank = settings.given_rank
        hosts = {urlsplit(url).hostname or "" for url in settings.layout.copies[rank]}
        # Each machine would have a record of its own, and so a primary of its own.
        if len(hosts) > 1 and not all(map(is_loopback, hosts)):
            raise ValueError(
                f"a directory serves only copies on one machine, not {' and '.join(sorted(hosts))}"
                "; give an etcd URL such as http://etcd:2379/my-job, or kubernetes"
            )
        self._path = Path(where).expanduser().absolute() / f"rank-{rank}"
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise ValueError(f"cannot make the directory {where}: {error.strerror}") from None
        self.how_to_forget = f"rm -r {shlex.quote(str(self._path))}"
        self._folder = Folder.at(self._path)
        self._synced = ""
        # The shared threads may all be writing a snapshot.
        self._threads = ThreadPoolExecutor(2, "coordinator")

    async def read(self) -> Stored:
        return await self._in_thread(self._read)

    async def swap(self, version: str, text: str) -> bool:
        return await self._in_thread(
            lambda: self._replace(version, text) if version else self._create(text)
        )

    async def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)

    async def _in_thread(self, work: Callable[[], T]) -> T:
        try:
            async with asyncio.timeout(TIMEOUT_SECONDS):
                return await asyncio.get_running_loop().run_in_executor(self._threads, work)
        except (OSError, UnicodeError) as error:
            reason = str(error) or f"no answer in {TIMEOUT_SECONDS:g} s"
            raise Unreachable(f"the directory {self._path.parent}: {reason}") from None

    def _read(self) -> Stored:
        for _ in range(_READ_ATTEMPTS):  # A swap may come between listing and reading.
            try:
                files = list(self._path.iterdir())
            except FileNotFoundError:
                return _NO_RECORD
            if not files:
                return _NO_RECORD
            current = [file for file in files if file.suffix == _CURRENT]
            if len(current) != 1:
                continue
            with suppress(FileNotFoundError):
                text, version = current[0].with_suffix(".json").read_text("utf-8"), current[0].stem
                if version != self._synced:  # Its writer may not have got so far.
                    self._folder.sync()
                    self._synced = version
                return Stored(text, version)
        raise OSError(f"the record is damaged; stop both copies, and run `{self.how_to_forget}`")

    def _create(self, text: str) -> bool:
        version = secrets.token_hex(8)
        draft = self._path.with_name(f".{self._path.name}-{version}")
        try:
            folder = Folder.at(draft)
            folder.write(f"{version}.json", text.encode())
            folder.write(version + _CURRENT)
            folder.sync()
            draft.rename(self._path)
        except OSError as error:
            shutil.rmtree(draft, ignore_errors=True)
            if error.errno in (errno.ENOTEMPTY, errno.EEXIST) and self._path.is_dir():
                return False
            raise
        self._folder.sync()
        return True

    def _replace(self, old: str, text: str) -> bool:
        new = secrets.token_hex(8)
        current = self._path / (old + _CURRENT)
        if not current.exists():
            return False
        self._folder.write(f"{new}.json", text.encode())
        self._folder.sync()
        try:
            current.rename(current.with_stem(new))
        except FileNotFoundError:
            (self._path / f"{new}.json").unlink(missing_ok=True)
            return False
        self._folder.sync()
        (self._path / f"{old}.json").unlink(missing_ok=True)
        return True
