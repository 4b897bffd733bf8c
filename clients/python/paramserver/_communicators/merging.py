"""The base of async, half-async and sync modes: it merges pushes and prefetches pulls."""

import functools
import threading
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from dataclasses import replace

import numpy as np

from .._modes import Mode
from .._tables.operation import Operation
from ..protocol.arrays import Floats, first_unfit
from ..protocol.text_keys import with_nulls
from ..protocol.wire import Message
from . import outbox
from .base import Communicator
from .outbox import Handle, Queued

_MAX_PREFETCHED = 256
_HEADER_SIZE = 512
_PER_ROW = {"ids", "grads", "shows", "clicks", "counts"}
_SETTINGS = {"lr", "lr_scale", "skip", "layout"}  # Pushes merge only if they agree on these.


class Merging(Communicator[Mode]):
    _merges_steps = True

    def _reset(self) -> None:
        super()._reset()
        self._steps = 0
        self._lock = threading.Lock()  # never held across an `await`
        self._pushes: list[Queued] = []
        self._prefetched: deque[Queued] = deque(maxlen=_MAX_PREFETCHED)

    async def _push(self, table: Handle, op: Operation[None]) -> None:
        self._session.own_tables.add(table.name)
        with self._lock:
            self._pushes.append(Queued(table, op, step=self._steps))

    async def _pull(self, table: Handle, op: Operation[Floats]) -> Floats:
        rows = self._take_prefetched(table, op)
        if rows is None:
            return await table._fetch(op)
        return op.read({"values": await self._mode.wait(rows)})

    async def _pull_all(self, wanted: Sequence[tuple[Handle, Operation[Floats]]]) -> list[Floats]:
        early = [self._take_prefetched(table, op) for table, op in wanted]
        futures = [Future() if rows is None else rows for rows in early]
        pulls = [Queued(*wanted[n], futures[n]) for n, rows in enumerate(early) if not rows]
        for request in await self._requests(pulls):
            await outbox.send(self._session, request)
        return [await self._mode.wait(rows) for rows in futures]

    def _take_pushes(self) -> list[Queued]:
        with self._lock:
            pushes, self._pushes = self._pushes, []
        return pushes

    def _take_prefetched(self, table: Handle, op: Operation[Floats]) -> "Future[Floats] | None":
        with self._lock:
            for number, item in enumerate(self._prefetched):
                theirs = item.op.fields
                same = item.table is table and theirs.keys() == op.fields.keys()
                if same and all(_equal(theirs[name], op.fields[name]) for name in theirs):
                    del self._prefetched[number]
                    return item.rows
        return None

    async def _send(self, items: Sequence[Queued]) -> None:
        await self._outbox.send(await self._requests(items))

    async def _requests(self, items: Sequence[Queued]) -> list[list[Queued]]:
        """The pushes, merged, and then the pulls, in as few requests as the limits allow."""
        limits = await self._session.limits()
        max_bytes = min(limits["max_body_size"], limits["max_reply_size"])
        ordered = sorted(items, key=lambda item: item.rows is not None)
        groups = _groups_within_limits(ordered, max_bytes, limits["max_batch_ops"])
        return [_merged(group, self._merges_steps) for group in groups]


def _groups_within_limits(
    items: Sequence[Queued], max_bytes: int, max_count: int
) -> Iterator[list[Queued]]:
    group: list[Queued] = []
    used = count = 0
    for item in items:
        size, tables = _size(item), len(item.op.group) or 1
        if group and (used + size > max_bytes or count + tables > max_count):
            yield group
            group, used, count = [], 0, 0
        group.append(item)
        used, count = used + size, count + tables
    if group:
        yield group


def _size(item: Queued) -> int:
    """An upper bound on its bytes in the request or the reply."""
    op = item.op
    size = _HEADER_SIZE * (len(op.group) or 1) + (0 if op.writes else item.table._reply_size(op))
    for value in op.fields.values():
        size += getattr(value, "nbytes", 0)
    return size


def _equal(first: object, second: object) -> bool:
    if isinstance(first, np.ndarray) and isinstance(second, np.ndarray):
        return np.array_equal(first, second)
    return first == second


def _merged(items: Sequence[Queued], across_steps: bool) -> list[Queued]:
    """Plain pushes to one table become one push, in which the server sums repeated ids."""
    if len(set(written := [item.table for item in items if item.op.writes])) == len(written):
        return list(items)
    alike: dict[object, list[Queued]] = {}
    assigns: Counter[Handle] = Counter()  # No push may move to before one.
    for number, item in enumerate(items):
        assigns[item.table] += "values" in item.op.fields
        names = frozenset(item.op.fields) - {"keys"}
        plain = item.op.writes and names <= _PER_ROW | _SETTINGS
        step = 0 if across_steps else item.step
        settings = repr([item.op.fields.get(name) for name in _SETTINGS]) if plain else None
        kind = item.table, names, settings, step, assigns[item.table]
        alike.setdefault(kind if plain else number, []).append(item)
    return [item for group in alike.values() for item in _merge_group(group)]


def _merge_group(items: list[Queued]) -> list[Queued]:
    table, first = items[0][:2]
    if len(items) == 1:
        return items
    parts = {
        name: [item.op.fields[name] for item in items] for name in first.fields.keys() & _PER_ROW
    }
    if "ids" in parts:
        fields: Message = {name: np.concatenate(arrays) for name, arrays in parts.items()}
        named = [(item.op.fields.get("keys"), len(item.op.fields["ids"])) for item in items]
        if (keys := with_nulls(named)) is not None:
            fields["keys"] = keys
    else:
        fields = {"grads": functools.reduce(np.add, parts["grads"])}
        if first_unfit(fields["grads"]) is not None:
            return items
    return [Queued(table, replace(first, fields=first.fields | fields))]
