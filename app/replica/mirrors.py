"""Bringing one table up to date: a sparse one by its changes, and a dense one whole."""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable
from typing import Any

import numpy as np

from paramserver.protocol.errors import Error
from paramserver.protocol.wire import Message

from ..tables.arrays import U64
from ..tables.dense.operations import PushDenseParam
from ..tables.operation import Operation
from ..tables.rows.codecs import RowType
from ..tables.sparse.cursors import row_orders
from ..tables.sparse.operations import Delete, Inspect, PushSparseParam
from .originals import Original
from .source import Source
from .store import Store

_PAGE_VALUES = 1 << 19
Read = Callable[[str, str, Message], Awaitable[Message]]


class Outdated(Exception):
    """The table on the source is no longer the one that was being followed."""


class Mirror(ABC):
    """It follows one table for as long as that stays the same table."""

    def __init__(
        self, original: Original, dtype: RowType | None, source: Source, store: Store
    ) -> None:
        self.original = original
        self._config: Any = original.replica_config(dtype)
        self._name: str = self._config.name
        self._source = source
        self._store = store

    async def start(self) -> None:
        await self._store.start_building(self._config, self.original.epoch)

    @abstractmethod
    async def update(self, original: Original) -> None:
        """Store all that the source had when it was described so, or newer weights."""

    async def _read(self, read: Read, op: str, **fields: object) -> Message:
        given = {name: value for name, value in fields.items() if value is not None}
        try:
            reply = await read(self._name, op, given)
        except Error as error:
            if error.code in ("stale_cursor", "stale_layout"):
                raise Outdated from None
            raise
        if reply["epoch"] != self.original.epoch:
            raise Outdated
        return reply


class SparseMirror(Mirror):
    _cursor: str | None = None
    _is_within_pass = False

    async def update(self, original: Original) -> None:
        # A pass that an error cut short covers only what was written before it began.
        if self._is_within_pass:
            await self._finish_pass()
        await self._finish_pass()

    async def _finish_pass(self) -> None:
        read, limit = self._source.read_in_batch, max(1, _PAGE_VALUES // self._config.dim)
        while True:
            async with self._source.turns:
                page = await self._read(read, "changes", cursor=self._cursor, limit=limit)
                self._check_same_rows(page["cursor"])
                await self._apply(page)
            self._cursor, self._is_within_pass = page["cursor"], page["more"]
            if not page["more"]:
                return

    def _check_same_rows(self, cursor: str) -> None:
        """A restart may lose writes, and a rewrite may round rows. `changes` lists neither."""
        before, now = row_orders(self._cursor or ""), row_orders(cursor)
        if any(order != now.get(rank) for rank, order in before.items()):
            raise Outdated

    async def _apply(self, page: Message) -> None:
        """The writes are not validated: training can take a weight past what a caller may send."""
        writes: list[Operation[Any]] = []
        if len(deleted := np.concatenate([page["deleted"], await self._lost_keys(page)])):
            writes.append(Delete.model_construct(ids=deleted))
        if len(page["ids"]):
            rows = {name: page[name] for name in ("ids", "values", "keys") if name in page}
            writes.append(PushSparseParam.model_construct(**rows))
        if writes:
            await self._store.run(self._name, writes)

    async def _lost_keys(self, page: Message) -> U64:
        """The ids that were deleted and then written without their keys. A set erases no key."""
        keys = page.get("keys") if self._config.keep_keys else None
        if keys is None or keys.present.all():
            return np.empty(0, np.uint64)
        inspect = Inspect.model_construct(ids=page["ids"][~keys.present])
        (own,) = await self._store.run(self._name, [inspect])
        ids: U64 = own["ids"][own["keys"].present]
        return ids


class DenseMirror(Mirror):
    async def update(self, original: Original) -> None:
        size, most, parts = self._config.length, self._source.max_values, []
        async with self._source.turns:
            for start in range(0, size, most):
                part = {"start": start, "count": min(most, size - start), "layout": original.layout}
                reply = await self._read(self._source.read, "pull_dense", **part)
                parts.append(reply["values"])
            values = parts[0] if len(parts) == 1 else np.concatenate(parts)
            await self._store.run(self._name, [PushDenseParam.model_construct(values=values)])


MIRRORS: dict[str, type[Mirror]] = {
    "sparse": SparseMirror,
    "geo": SparseMirror,
    "dense": DenseMirror,
}
