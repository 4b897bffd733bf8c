"""What the modes share in which the server runs the optimizer: merging, and prefetching."""

import functools
import threading
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from .._modes import Mode
from .._tables.base import Op, send_together
from ..protocol.arrays import Floats, first_unfit
from .base import Communicator, Handle

_MOST_PREFETCHED = 256
_HEADER_SIZE = 512
_PER_ROW = {"ids", "grads", "shows", "clicks", "counts"}


class Job(NamedTuple):
    table: Handle
    op: Op[Any]
    rows: "Future[Floats] | None" = None  # for a pull


class Relaying(Communicator[Mode]):
    def _reset(self) -> None:
        self._lock = threading.Lock()  # never held across an `await`
        self._pushes: list[Job] = []
        self._prefetched: deque[Job] = deque(maxlen=_MOST_PREFETCHED)

    async def _push(self, table: Handle, op: Op[None]) -> None:
        with self._lock:
            self._pushes.append(Job(table, op))

    async def _pull(self, table: Handle, op: Op[Floats]) -> Floats:
        rows = self._take_prefetched(table, op)
        if rows is None:
            return await table._fetch(op)
        return op.read({"values": await self._mode.wait(rows)})

    async def _pull_all(self, wanted: Sequence[tuple[Handle, Op[Floats]]]) -> list[Floats]:
        early = [self._take_prefetched(table, op) for table, op in wanted]
        futures = [Future() if rows is None else rows for rows in early]
        await self._send([Job(*wanted[n], futures[n]) for n, rows in enumerate(early) if not rows])
        return [await self._mode.wait(rows) for rows in futures]

    def _take_pushes(self) -> list[Job]:
        with self._lock:
            pushes, self._pushes = self._pushes, []
        return pushes

    def _take_prefetched(self, table: Handle, op: Op[Floats]) -> "Future[Floats] | None":
        with self._lock:
            for number, job in enumerate(self._prefetched):
                theirs = job.op.fields
                same = job.table is table and theirs.keys() == op.fields.keys()
                if same and all(np.array_equal(theirs[name], op.fields[name]) for name in theirs):
                    del self._prefetched[number]
                    return job.rows
        return None

    async def _send(self, jobs: Sequence[Job]) -> None:
        """The pushes, merged, and then the pulls, in as few requests as the limits allow."""
        limits = await self._session.limits()
        room = min(limits["max_body_size"], limits["max_reply_size"])
        ordered = sorted(jobs, key=lambda job: job.rows is not None)
        for group in _fitting(ordered, room, limits["max_batch_ops"]):
            merged = _merged(group)
            if len(merged) == 1 and merged[0].rows is not None:
                results = [await merged[0].table._fetch(merged[0].op)]
            else:
                results = await send_together(self._session, [job[:2] for job in merged])
            for job, result in zip(merged, results, strict=True):
                if job.rows is not None:
                    job.rows.set_result(result)


def _fitting(jobs: Sequence[Job], room: int, most: int) -> Iterator[list[Job]]:
    group: list[Job] = []
    used = 0
    for job in jobs:
        if group and (used + _size(job) > room or len(group) == most):
            yield group
            group, used = [], 0
        group.append(job)
        used += _size(job)
    if group:
        yield group


def _size(job: Job) -> int:
    """No less than the bytes that it takes in either direction."""
    sent = sum(value.nbytes for value in job.op.fields.values() if isinstance(value, np.ndarray))
    return _HEADER_SIZE + sent + job.table._reply_size(job.op)


def _merged(jobs: Sequence[Job]) -> list[Job]:
    """Plain pushes to one table become one push, in which the server sums repeated ids."""
    alike: dict[object, list[Job]] = {}
    for number, job in enumerate(jobs):
        names = frozenset(job.op.fields)
        plain = job.op.writes and names - {"lr"} <= _PER_ROW
        kind = job.table, names, job.op.fields.get("lr")
        alike.setdefault(kind if plain else number, []).append(job)
    return [job for group in alike.values() for job in _joined(group)]


def _joined(jobs: list[Job]) -> list[Job]:
    table, first, _ = jobs[0]
    if len(jobs) == 1:
        return jobs
    parts = {name: [job.op.fields[name] for job in jobs] for name in first.fields.keys() & _PER_ROW}
    if "ids" in parts:
        fields = {name: np.concatenate(arrays) for name, arrays in parts.items()}
    else:
        fields = {"grads": functools.reduce(np.add, parts["grads"])}
        if first_unfit(fields["grads"]) is not None:
            return jobs
    return [Job(table, replace(first, fields=first.fields | fields))]
