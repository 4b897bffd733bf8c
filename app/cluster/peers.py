"""Calling the other servers."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path

from paramserver.protocol.errors import Error, from_problem
from paramserver.protocol.layout import LEAD, Layout
from paramserver.protocol.retry_keys import RetryKey
from paramserver.protocol.splitting import accepted
from paramserver.protocol.wire import Message
from paramserver.transport.io import Awaiting
from paramserver.transport.messages import Headers
from paramserver.transport.sender import PreparedRequest, RetryingSender, requests_to
from paramserver.transport.tokens import credentials

from ..tables.refusals import STATUSES, Refusal
from .membership import Membership

Answers = dict[int, Message | Error]
Local = Callable[[], Awaitable[Message]]

IDENTITY_HEADER = "paramserver-cluster"
# How long this request's caller will wait for a server that has accepted its part.
WAIT_SECONDS: ContextVar[float] = ContextVar("wait_seconds", default=60.0)
# Longer retries are the caller's, who knows its own deadline.
_RETRY_SECONDS = 1.0
_FAILOVER_SECONDS = 5.0  # for a rank with a standby, if the caller will wait so long


class Peers:
    def __init__(
        self,
        membership: Membership,
        token: str,
        ca: Path | None,
        identity: Callable[[], str | None],
        confirm: Callable[[], Awaitable[None]],
    ) -> None:
        """`confirm` is awaited before anything is sent. It refuses if this copy may not send."""
        self.identity = identity
        self._confirm = confirm
        self.membership = membership
        self._sender = RetryingSender(Awaiting(None, ca), credentials(token), _RETRY_SECONDS)
        self._paths_version = 0  # of the placement whose paths the sender has kept

    @property
    def layout(self) -> Layout:
        return self.membership.layout

    @property
    def rank(self) -> int:
        return self.membership.rank

    @property
    def is_lead(self) -> bool:
        return self.rank == LEAD

    @property
    def everyone(self) -> range:
        return range(self.layout.servers or 1)

    @property
    def others(self) -> list[int]:
        return [other for other in range(self.layout.servers) if other != self.rank]

    async def send(
        self,
        action: str,
        messages: Mapping[int, Message],
        local: Local | None = None,
        key: RetryKey | None = None,
        wait_seconds: float | None = None,
        layout: Layout | None = None,
    ) -> Answers:
        """Each rank's reply or error. If this server is one of them, `local` gives its reply.

        With `layout`, the ranks are that one's.
        """
        if (version := self.layout.version) != self._paths_version:
            self._sender.forget_paths()
            self._paths_version = version
        own_rank = self.rank
        remote = {rank: message for rank, message in messages.items() if rank != own_rank}
        wait_seconds = WAIT_SECONDS.get() if wait_seconds is None else wait_seconds
        headers = [(b"prefer", b"wait=%d" % max(0, wait_seconds - _RETRY_SECONDS))]
        if cluster := self.identity():
            headers.append((IDENTITY_HEADER.encode(), cluster.encode()))
        if key is not None:
            headers.append((b"idempotency-key", str(key).encode()))
        layouts = {rank: layout or self.membership.layout_with(rank) for rank in remote}
        with as_refusals():
            requests = {n: requests_to(layouts[n], action, {n: remote[n]})[0] for n in remote}
        paired = {rank for rank, own in layouts.items() if len(own.copies[rank]) > 1}
        if layouts:  # Even with no pairs, so that those of another layout are forgotten.
            self._sender.routes.learn(layouts[max(layouts)].copies)
        delivery = self._deliver(requests, paired, headers, wait_seconds)
        if own_rank not in messages:
            return await delivery
        assert local is not None
        answers, own = await asyncio.gather(delivery, _answer_of(local))
        return answers | {own_rank: own}

    async def ask_others(self, action: str, message: Message, wait_seconds: float) -> list[Message]:
        """Their replies in order of rank, or a refusal that names the one at fault."""
        answers = await self.send(
            action, dict.fromkeys(self.others, message), wait_seconds=wait_seconds
        )
        return list(self.accepted(answers).values())

    async def ask_lead(
        self, action: str, message: Message, key: RetryKey | None, wait_seconds: float | None = None
    ) -> Message:
        if not self.membership.layout_with(LEAD).servers:
            raise Refusal("wrong_server", "this server is a spare; `paramserver resize` adds it")
        answer = (await self.send(action, {LEAD: message}, None, key, wait_seconds))[LEAD]
        if isinstance(answer, Error) and answer.code in ("partial_write", "server_unavailable"):
            raise _refusal(answer)  # It is not the lead that is missing.
        return self.accepted({LEAD: answer})[LEAD]

    def accepted(self, answers: Answers, layout: Layout | None = None) -> dict[int, Message]:
        layout = layout or self.membership.layout_with(max(answers, default=LEAD))
        with as_refusals():
            return dict(sorted(accepted(layout, answers).items()))

    async def close(self) -> None:
        await self._sender.io.close()

    async def _deliver(
        self,
        requests: dict[int, PreparedRequest],
        pairs: set[int],
        headers: Headers,
        wait_seconds: float,
    ) -> Answers:
        try:
            if requests:
                await self._confirm()
        except Refusal as refusal:
            return {rank: from_problem(refusal.document()) for rank in requests}

        async def send(ranks: list[int], retry_seconds: float) -> Answers:
            rest = wait_seconds + _RETRY_SECONDS - retry_seconds  # The whole takes no longer.
            chosen = [requests[rank] for rank in ranks]
            answers = await self._sender.send(chosen, headers, retry_seconds, rest)
            return dict(zip(ranks, answers, strict=True))

        paired = [rank for rank in requests if rank in pairs]
        single = [rank for rank in requests if rank not in pairs]
        longer = max(_RETRY_SECONDS, min(wait_seconds, _FAILOVER_SECONDS))
        if not (paired and single):
            return await send(list(requests), longer if paired else _RETRY_SECONDS)
        first, second = await asyncio.gather(send(paired, longer), send(single, _RETRY_SECONDS))
        return {rank: (first if rank in first else second)[rank] for rank in requests}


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
