"""A call as the requests that carry it: one for the whole, or one for each server of a cluster."""

from collections.abc import Collection, Mapping, Sequence
from copy import deepcopy
from typing import NamedTuple, Protocol

from .protocol.errors import Error
from .protocol.layout import LEAD, Layout
from .protocol.precision import Precision, with_narrow_gradients
from .protocol.retry_keys import RetryKey
from .protocol.splitting import SplitRequest, Splitter, TableLayout, split
from .protocol.wire import Message
from .transport.sender import Answers, PreparedRequest, RetryingSender, requests_to
from .transport.servers import Servers


class Destination(Protocol):
    """What a call needs from the session. It asks again for each send, which may follow a fork."""

    timeout: float
    servers: Servers
    _half_precision: Precision | None

    def sender(self) -> RetryingSender: ...
    def widen(self, answers: Collection[Message | Error]) -> None: ...
    async def epoch_of(self, table: str) -> str: ...
    async def follow_resize(self, call: "Call", error: Error) -> None: ...
    async def exchange(
        self,
        call: "Call",
        requests: Sequence[PreparedRequest],
        key: RetryKey | None,
        seconds: float,
        extra_seconds: float,
    ) -> Answers: ...


class Whole:
    """A call that goes to one server, which splits it if it must."""

    def __init__(self, session: Destination, request: PreparedRequest, writes: bool) -> None:
        self._session = session
        self.requests = [request]
        self.writing: Collection[int] = (0,) if writes else ()  # positions in `requests`

    def is_outdated(self) -> bool:
        return self.requests[0].server != self._session.servers.address

    def renew(self) -> None:
        self.requests = [self.requests[0]._replace(server=self._session.servers.address)]

    def copy_arrays(self) -> None:
        self.requests = [each._replace(body=[b"".join(each.body)]) for each in self.requests]

    async def combine(self, answers: Answers, key: RetryKey | None) -> Message:
        if isinstance(reply := answers[0], Error):
            raise reply
        if self.requests[0].binary:
            self._session.widen(answers)
        return reply


class Divisible(NamedTuple):
    """An operation with all that it takes to split it for any layout."""

    table: str
    op: str
    writes: bool
    splitter: Splitter
    fields: Message
    config: Message
    has_home: bool  # whether one server has all of the table

    def home(self, layout: Layout) -> int | None:
        if not self.has_home:
            return None
        return LEAD if self.config["kind"] == "barrier" else layout.share.home_of(self.table)


class Parts:
    """A call that the client splits itself."""

    def __init__(
        self, session: Destination, operations: Sequence[Divisible], extra_seconds: float
    ) -> None:
        self._session, self._operations, self._extra_seconds = session, operations, extra_seconds
        self._has_copied = False
        self.renew()

    def is_outdated(self) -> bool:
        return self._layout.version < self._session.servers.layout.version

    def renew(self) -> None:
        """Split for the present layout. Each server runs only what it has not had of a write."""
        self._split_for(self._session.servers.layout)

    def copy_arrays(self) -> None:
        if not self._has_copied:
            self._operations = [op._replace(fields=deepcopy(op.fields)) for op in self._operations]
            self._split_for(self._layout)
            self._has_copied = True

    async def combine(self, answers: Answers, key: RetryKey | None) -> Message:
        by_rank = dict(zip(self._split.messages, answers, strict=True))
        await self._split.repair(by_rank, key, self._session.epoch_of, self._resend)
        self._session.widen(by_rank.values())
        return self._split.join(self._layout, by_rank)

    def _split_for(self, layout: Layout) -> None:
        operations = []
        for each in self._operations:
            table = TableLayout(each.config, each.home(layout), layout.share)
            parts = split(each.splitter, each.fields, table)
            operations.append((each.table, each.op, each.writes, parts))
        request = SplitRequest(operations)
        requests = self._prepare(layout, request.messages)
        writing = [n for n, rank in enumerate(request.messages) if rank in request.writers]
        self._layout, self._split, self.requests, self.writing = layout, request, requests, writing

    def _prepare(self, layout: Layout, messages: Mapping[int, Message]) -> list[PreparedRequest]:
        if (half := self._session._half_precision) is not None:
            messages = {n: with_narrow_gradients(part, half) for n, part in messages.items()}
        return requests_to(layout, "parts", messages)

    async def _resend(self, messages: Mapping[int, Message], key: RetryKey | None) -> Answers:
        session, requests = self._session, self._prepare(self._layout, messages)
        return await session.exchange(self, requests, key, session.timeout, self._extra_seconds)


Call = Whole | Parts
