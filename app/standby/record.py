"""The coordinator's record of a rank, and the file by which a copy finds itself in it.

A copy whose id is in the record is *listed*: it has every write that was acknowledged. Only a
listed copy may swap itself in as primary, and a primary must swap its standby out before it
answers without it. Of two such swaps only one can succeed, so writes are safe without any clock.
"""

import asyncio
import secrets
import time
from contextlib import suppress
from pathlib import Path
from typing import Literal, NamedTuple

from pydantic import BaseModel, ValidationError

from ..storage import data_dir
from ..storage.folder import Folder
from .coordinators.base import Coordinator, Unreachable


class Failover(BaseModel):
    time: float
    to: int
    planned: bool


class Record(BaseModel):
    job: str  # tells this rank's data from any other
    term: int
    primary: Literal[0, 1]
    ids: tuple[str | None, str | None]  # by copy
    failover: Failover | None = None
    nonce: str = ""  # Kubernetes keeps its version if a swap changes nothing.


class Reading(NamedTuple):
    record: Record | None
    version: str
    asked_at: float


class Identity(BaseModel):
    id: str = ""  # drawn anew for each catching up, so that an older disk is never listed
    job: str | None = None
    # These two only decide which copy starts if the record is lost.
    term: int = 0
    was_primary: bool = False


class Register:
    """One copy's access to both. Its calls raise `Unreachable`."""

    def __init__(self, coordinator: Coordinator, copy: int, directory: Path) -> None:
        self.coordinator = coordinator
        self.copy, self.other = copy, 1 - copy
        self.latest: Record | None = None  # that this copy has seen
        self.has_read = False
        self.trouble: str | None = None  # why the last call failed
        self.identity = Identity()
        self._folder = Folder.at(directory)
        with suppress(FileNotFoundError, ValidationError):
            self.identity = Identity.model_validate_json(self._folder.read(data_dir.COPY))
        if not (directory / data_dir.CURRENT).exists():  # The file has outlived the data.
            self.identity = Identity(job=self.identity.job)

    def is_listed(self, record: Record) -> bool:
        return record.ids[self.copy] == self.identity.id

    def with_standby(self, record: Record, id: str | None) -> Record:
        own = self.identity.id
        return record.model_copy(update={"ids": (id, own) if self.copy else (own, id)})

    async def read(self) -> Reading:
        asked_at = time.monotonic()
        try:
            text, version = await self.coordinator.read()
            self.latest = None if text is None else _parse(text, self.coordinator)
        except Unreachable as error:
            self.trouble = str(error)
            raise
        self.has_read, self.trouble = True, None
        return Reading(self.latest, version, asked_at)

    async def swap(self, reading: Reading, record: Record) -> bool:
        record = record.model_copy(update={"nonce": secrets.token_hex(4)})
        try:
            is_stored = await self.coordinator.swap(reading.version, record.model_dump_json())
        except Unreachable as error:
            self.trouble = str(error)
            raise
        self.latest = record if is_stored else self.latest
        return is_stored

    async def claim(self, reading: Reading, planned: bool = False) -> Reading | None:
        """Become primary, alone, unless the record has changed since `reading`."""
        old = reading.record
        failover = old and old.failover
        if old is not None and old.primary != self.copy:
            failover = Failover(time=time.time(), to=self.copy, planned=planned)
        alone = Record(
            job=old.job if old else self.identity.job or secrets.token_hex(8),
            term=(old.term if old else self.identity.term) + 1,
            primary=1 if self.copy else 0,
            ids=(None, None),
            failover=failover,
        )
        record, asked_at = self.with_standby(alone, None), time.monotonic()
        return Reading(record, "", asked_at) if await self.swap(reading, record) else None

    async def remember(self, **changes: object) -> None:
        identity = self.identity.model_copy(update=changes)
        content = identity.model_dump_json().encode()
        await asyncio.to_thread(self._folder.publish, data_dir.COPY, content)
        self.identity = identity


def _parse(text: str, coordinator: Coordinator) -> Record:
    try:
        return Record.model_validate_json(text)
    except ValidationError:
        remedy = f"choose another --coordinator, or remove it: {coordinator.how_to_forget}"
        raise Unreachable(f"what it holds for this rank is not a pair's record; {remedy}") from None
