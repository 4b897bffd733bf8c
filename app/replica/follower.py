"""Watching the source's list of tables, and keeping each of those up to date."""

import asyncio
import logging
import time
from contextlib import suppress
from fnmatch import fnmatchcase

from paramserver.protocol.errors import Error
from paramserver.protocol.wire import Message

from ..settings import Following
from ..tables.refusals import Refusal
from .mirrors import MIRRORS, Mirror, Outdated
from .originals import Original
from .source import Source
from .store import Store

logger = logging.getLogger("paramserver")

# A row that is written many times between two looks is sent once, so looking less often costs less.
_POLL_SECONDS = 0.6
# A table that this server refuses, as for its size, would only be copied in vain again.
_REFUSED_SECONDS = 10.0


class FollowedTable:
    """Each has a task of its own, so that building a large table holds up no other."""

    def __init__(
        self, name: str, as_of: float | None, source: Source, store: Store, settings: Following
    ) -> None:
        self.as_of = as_of  # What is served is no older than this. None until it is first whole.
        self.error: str | None = None
        self._name = name
        self._source = source
        self._store = store
        self._dtype = settings.follow_dtype
        self._mirror: Mirror | None = None
        self._stored: Original | None = None
        self._news: asyncio.Queue[Original] = asyncio.Queue(1)

    def notice(self, original: Original) -> None:
        with suppress(asyncio.QueueEmpty):
            self._news.get_nowait()
        self._news.put_nowait(original)

    def distrust_versions(self) -> None:
        """A source that restarts may lose writes, and count up to the same version again."""
        self._stored = None

    async def run(self) -> None:
        while True:
            original = await self._news.get()
            try:
                await self._update(original)
            except Outdated:
                self._start_over()
                await self._source.until_resized()  # Its next step would outdate a new copy too.
            except Error as error:
                self._fail(error.detail)
            except Refusal as refusal:
                self._fail(refusal.detail)
                if self._store.is_building(self._name):
                    self._start_over()
                await asyncio.sleep(_REFUSED_SECONDS)
            except Exception as error:  # Whatever goes wrong in following, serving must go on.
                self._fail(repr(error))
                self._start_over()
                await asyncio.sleep(_REFUSED_SECONDS)
            else:
                self.as_of, self.error = original.seen_at, None

    async def _update(self, original: Original) -> None:
        if self._mirror is None or not original.is_same_table(self._mirror.original):
            self._start_over()
            kind = MIRRORS[original.fields["kind"]]
            mirror = kind(original, self._dtype, self._source, self._store)
            await mirror.start()
            self._mirror = mirror
        if self._stored is None or not original.has_same_weights(self._stored):
            await self._mirror.update(original)
            self._stored = original
        self._store.serve(self._name, original.revision)

    def _start_over(self) -> None:
        """The table that is served stays, until another has been built."""
        self._mirror = self._stored = None
        self._store.stop_building(self._name)

    def _fail(self, detail: str) -> None:
        if self.error is None:
            logger.warning("cannot follow table %r: %s", self._name, detail)
        self.error = f"table {self._name!r}: {detail}"


class Follower:
    def __init__(self, source: Source, store: Store, settings: Following) -> None:
        self._source = source
        self._store = store
        self._settings = settings
        self._tables: dict[str, FollowedTable] = {}
        self._tasks: dict[str, asyncio.Task[None]] = {}
        self._listed_at: float | None = None
        self._error: str | None = None

    def lag_seconds(self) -> float | None:
        """All that the source had so long ago is here. None until that has first been so."""
        times = [self._listed_at, *(table.as_of for table in self._tables.values())]
        return None if None in times else time.monotonic() - min(filter(None, times))

    def error(self) -> str | None:
        """Why it is falling behind, if it knows."""
        errors = [self._error, *(table.error for table in self._tables.values())]
        return next(filter(None, errors), None)

    async def run(self) -> None:
        try:
            async with asyncio.TaskGroup() as tasks:
                while True:
                    start = time.monotonic()
                    await self._look(tasks)
                    await asyncio.sleep(start + _POLL_SECONDS - time.monotonic())
        finally:
            await self._source.close()

    async def _look(self, tasks: asyncio.TaskGroup) -> None:
        try:
            if self._listed_at is None or self._error:
                await self._source.connect()
            now = time.monotonic()
            originals = self._wanted(await self._source.tables(), now)
        except Exception as error:
            self._fail(error.detail if isinstance(error, Error) else f"it answers oddly: {error!r}")
            return
        if self._error:
            logger.info("the source answers")
        for name in self._tables.keys() - originals.keys():
            self._tasks.pop(name).cancel()
            self._store.drop(name)
            del self._tables[name]
        for name, original in originals.items():
            if name not in self._tables:
                self._add(name, tasks)
            self._tables[name].notice(original)
        self._listed_at, self._error = now, None

    def _add(self, name: str, tasks: asyncio.TaskGroup) -> None:
        # At the last look there was no such table, so until then nothing was missing.
        table = FollowedTable(name, self._listed_at, self._source, self._store, self._settings)
        self._tables[name], self._tasks[name] = table, tasks.create_task(table.run())

    def _wanted(self, descriptions: list[Message], seen_at: float) -> dict[str, Original]:
        patterns = self._settings.follow_tables or ["*"]
        by_name = {each["config"]["name"]: each for each in descriptions}
        return {
            name: Original.described(each, seen_at)
            for name, each in by_name.items()
            if each["config"]["kind"] in MIRRORS and any(fnmatchcase(name, p) for p in patterns)
        }

    def _fail(self, detail: str) -> None:
        if self._error is None:
            logger.warning("cannot follow the source: %s", detail)
        self._error = detail
        for table in self._tables.values():
            table.distrust_versions()
