"""Calling the other servers."""

import asyncio
from collections.abc import Awaitable, Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path

from paramserver.protocol.errors import Error, from_problem
from paramserver.protocol.keys import RetryKey
from paramserver.protocol.layout import LEAD, Layout
from paramserver.protocol.splitting import accepted
from paramserver.protocol.wire import Message
from paramserver.transport.io import Awaiting
from paramserver.transport.messages import Headers
from paramserver.transport.sender import PreparedRequest, RetryingSender, requests_to
from paramserver.transport.tokens import credentials

from ..tables.refusals import STATUSES, Refusal

Answers = dict[int, Message | Error]
Local = Callable[[], Awaitable[Message]]

IDENTITY_HEADER = "paramserver-cluster"
# How long this request's caller will wait for a server that has accepted its part.
WAIT_SECONDS: ContextVar[float] = ContextVar("patience", default=60.0)
# Longer retries are the caller's, who knows its own deadline.
_RETRY_SECONDS = 1.0


async def _always() -> None:
    pass


class Peers:
    def __init__(
        self,
        layout: Layout,
        rank: int,
        token: str,
        ca: Path | None,
        identity: Callable[[], str | None],
        confirm: Callable[[], Awaitable[None]] = _always,
    ) -> None:
        """`confirm` is awaited before anything is sent. It refuses if this copy may not send."""
        self.identity = identity
        self._confirm = confirm
        self.layout = layout
        self.rank = rank
        self.is_lead = rank == LEAD
        self.everyone = range(layout.servers)
        self.others = [other for other in self.everyone if other != rank]
        self._sender = RetryingSender(Awaiting(None, ca), credentials(token), _RETRY_SECONDS)

    async def send(
        self,
        action: str,
        messages: Mapping[int, Message],
        local: Local | None = None,
        key: RetryKey | None = None,
        wait_seconds: float | None = None,
    ) -> Answers:
        """Each rank's reply or error. If this server is one of them, `local` gives its reply."""
        remote = {rank: message for rank, message in messages.items() if rank != self.rank}
        wait_seconds = WAIT_SECONDS.get() if wait_seconds is None else wait_seconds
        headers = [(b"prefer", b"wait=%d" % max(0, wait_seconds - _RETRY_SECONDS))]
        if cluster := self.identity():
            headers.append((IDENTITY_HEADER.encode(), cluster.encode()))
        if key is not None:
            headers.append((b"idempotency-key", str(key).encode()))
        with as_refusals():
            requests = requests_to(self.layout, action, remote)
        delivery = self._deliver(requests, headers, wait_seconds)
        if self.rank not in messages:
            return dict(zip(remote, await delivery, strict=True))
        assert local is not None
        answers, own = await asyncio.gather(delivery, _answer_of(local))
        return dict(zip(remote, answers, strict=True)) | {self.rank: own}

    async def _deliver(
        self, requests: list[PreparedRequest], headers: Headers, wait_seconds: float
    ) -> list[Message | Error]:
        try:
            if requests:
                await self._confirm()
        except Refusal as refusal:
            return [from_problem(refusal.document()) for _ in requests]
        return await self._sender.send(requests, headers, _RETRY_SECONDS, wait_seconds)

    async def ask_others(self, action: str, message: Message, wait_seconds: float) -> list[Message]:
        """Their replies in order of rank, or a refusal that names the one at fault."""
        answers = await self.send(
            action, dict.fromkeys(self.others, message), wait_seconds=wait_seconds
        )
        return list(self.accepted(answers).values())

    async def ask_lead(
        self, action: str, message: Message, key: RetryKey | None, wait_seconds: float | None = None
    ) -> Message:
        answer = (await self.send(action, {LEAD: message}, None, key, wait_seconds))[LEAD]
        if isinstance(answer, Error) and answer.code in ("partial_write", "server_unavailable"):
            raise _refusal(answer)  # It is not the lead that is missing.
        return self.accepted({LEAD: answer})[LEAD]

    def accepted(self, answers: Answers, writers: Collection[int] = ()) -> dict[int, Message]:
        with as_refusals():
            return dict(sorted(accepted(self.layout, answers, writers).items()))

    async def close(self) -> None:
        await self._sender.io.close()


@contextmanager
def as_refusals() -> Iterator[None]:
    try:
        yield
    except Error as error:
        raise _refusal(error) from None


def _refusal(error: Error) -> Refusal:
    if error.code not in STATUSES:  # Something else answers at a peer's URL.
        return Refusal("server_unavailable", error.detail)
    standard = ("type", "title", "status", "code", "detail")
    facts = {name: fact for name, fact in error.problem.items() if name not in standard}
    return Refusal(str(error.code), error.problem["detail"], **facts)


async def _answer_of(local: Local) -> Message | Error:
    try:
        return await local()
    except Refusal as refusal:
        return from_problem(refusal.document())
