"""Sending a communicator's requests in order, so that a failure loses none of its pushes."""

import threading
from collections.abc import Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple

from .._session import Session
from .._tables.dense import DenseTable
from .._tables.operation import Operation
from .._tables.sending import send_batch
from .._tables.sparse import SparseTable
from ..protocol.arrays import Floats
from ..protocol.errors import Error, InvalidInput, Unavailable
from .modes import ASYNC

Handle = DenseTable[Any] | SparseTable[Any]


class Queued(NamedTuple):
    table: Handle
    op: Operation[Any]
    rows: "Future[Floats] | None" = None  # for a pull
    step: int = 0  # in which it was queued


Request = Sequence[Queued]

_SPLIT = (
    "The step was too large for one request. The pushes in the refused one are dropped, and the "
    "others were sent. To keep a step whole, raise the server's --max-body-size or --max-batch-ops."
)


class Outbox:
    """After `Unavailable`, the next `send` finishes that write, then sends what came after it."""

    def __init__(self, session: Session[Any]) -> None:
        self._session = session
        # The tables that were opened as async, with the epoch that they then had.
        self.opened: dict[Handle, str] = {}
        self._lock = threading.Lock()
        self._left: list[Request | Unavailable] = []

    @property
    def is_empty(self) -> bool:
        return not self._left

    def clear(self) -> None:
        with self._lock:
            self._left = []

    async def send(self, requests: Sequence[Request]) -> None:
        """A request that is refused is dropped. Its error is raised once the rest are sent."""
        with self._lock:
            work, self._left = [*self._left, *requests], []
        refusal, number = None, 0
        try:
            for number, each in enumerate(work):  # noqa: B007 (read after a failure)
                try:
                    await (_finish(each) if isinstance(each, Error) else self._send(each))
                except Unavailable:
                    raise
                except Error as error:
                    refusal = refusal or error
        except BaseException as error:
            self._keep(work[number], error, work[number + 1 :])
            raise
        if refusal is not None:
            if len(work) > 1:
                refusal.add_note(_SPLIT)
            raise refusal

    async def _send(self, request: Request) -> None:
        try:
            await send(self._session, request)
        except InvalidInput as error:
            if "barrier" not in error.problem or not await self._reopen():
                raise
            await send(self._session, request)

    async def _reopen(self) -> bool:
        """A checkpoint of a sync run brings its mode along. Returns whether that was undone."""
        is_changed = False
        for table, epoch in list(self.opened.items()):
            description = await self._session.request("GET", table._path)
            if description["stats"]["epoch"] != epoch and description["config"]["barrier"]:
                await self._session.request("PATCH", table._path, ASYNC, writes=True)
                self.opened[table], is_changed = description["stats"]["epoch"], True
        return is_changed

    def _keep(
        self,
        failed: Request | Unavailable,
        error: BaseException,
        later: Sequence[Request | Unavailable],
    ) -> None:
        first: list[Request | Unavailable] = []
        if isinstance(error, Unavailable):  # Without `_finish`, it failed before it was sent.
            first = [failed if error._finish is None else error]
        elif isinstance(failed, Unavailable):
            first = [failed]
        kept = (
            e if isinstance(e, Error) else [q for q in e if q.op.writes] for e in [*first, *later]
        )
        with self._lock:
            self._left[:0] = [each for each in kept if each]


async def send(session: Session[Any], request: Request) -> None:
    """One request, whose pulls are given their rows."""
    if len(request) == 1 and request[0].rows is not None:
        results = [await request[0].table._fetch(request[0].op)]
    else:
        results = await send_batch(session, [item[:2] for item in request])
    for item, result in zip(request, results, strict=True):
        if item.rows is not None:
            item.rows.set_result(result)


async def _finish(error: Unavailable) -> None:
    if (finishing := error.finish()) is not None:  # The async client's must be awaited.
        await finishing
