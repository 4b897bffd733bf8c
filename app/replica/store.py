"""A replica's tables: those that it serves, and those that it is building beside them."""

import asyncio
import logging
import sys
from collections.abc import Sequence
from functools import partial
from typing import Any

from ..engine import Call, Engine
from ..engine.catalog import Catalog, Create
from ..engine.validation import Validator
from ..tables.base import TableConfig
from ..tables.operation import Operation
from ..tables.plan import THREAD_COST, Result
from ..tables.sparse import SparseTable
from ..tables.trainable import Trainable

logger = logging.getLogger("paramserver")


class Store:
    """It is the engine's only writer."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._served = engine.catalog
        self._building = Catalog(engine.settings, engine.share)
        engine.memory.unserved = self._building.tables
        self._lock = asyncio.Lock()

    def is_building(self, name: str) -> bool:
        return name in self._building.tables

    async def start_building(self, config: TableConfig, epoch: str) -> None:
        """The source's epoch lets a client go from one replica to another and see one table."""
        self.stop_building(config.name)
        if config.name not in self._served.tables:
            self._served.check_room(config)
        create = Create.model_construct(config=config, epoch=epoch)
        await self._commit(self._building, config.name, [create])
        if isinstance(table := self._building[config.name], SparseTable):
            table.has_own_stamps = True

    def stop_building(self, name: str) -> None:
        self._building.tables.pop(name, None)

    async def run(self, name: str, operations: Sequence[Operation[Any]]) -> list[Result]:
        """As one step, on the table that is being built, or else on the one that is served."""
        catalog = self._building if self.is_building(name) else self._served
        return await self._commit(catalog, name, operations)

    def serve(self, name: str, revision: int) -> None:
        """Swap in the table that was being built, if any. Reads under way end on the old one."""
        if (table := self._building.tables.pop(name, None)) is not None:
            if isinstance(old := self._served.tables.get(name), Trainable):
                assert isinstance(table, Trainable)
                table.activity = old.activity
            table.tables, self._served.tables[name] = self._served.tables, table
            logger.info("table %r was copied from the source", name)
        self._served[name].revision = revision

    def drop(self, name: str) -> None:
        self.stop_building(name)
        if self._served.tables.pop(name, None) is not None:
            logger.info("table %r was dropped, since the source no longer has it", name)

    async def _commit(
        self, catalog: Catalog, name: str, operations: Sequence[Operation[Any]]
    ) -> list[Result]:
        engine, calls = self._engine, [Call(name, operation) for operation in operations]
        async with self._lock:
            checked = Validator(catalog).check(calls, sys.maxsize)
            if checked.writes and not engine.memory.surely_fits(checked.writes, None):
                await engine.scheduler.drain()  # A write goes on even if its caller was cancelled.
                measure = partial(engine.memory.refusal, checked.writes, None)
                if refusal := await engine.scheduler.compute(measure, THREAD_COST):
                    raise refusal
            return await asyncio.shield((await engine.commit(checked, None)).done)
