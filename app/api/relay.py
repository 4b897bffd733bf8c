"""Requests to one copy of a pair. A standby passes them on, and a primary confirms its replies."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any

import httpx
import orjson
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from paramserver.protocol.layout import FORWARDED_HEADER
from paramserver.protocol.wire import Buffer
from paramserver.transport.io import SendResult
from paramserver.transport.key_pool import KeyPool
from paramserver.transport.messages import Headers, HttpResponse
from paramserver.transport.sender import CHECKPOINT_SECONDS

from ..cluster.peers import IDENTITY_HEADER
from ..standby import Pair
from ..tables.refusals import Refusal
from . import encoding
from .context import RequestContext
from .limiter import RequestLimiter
from .routes import cluster

_OWN_PATHS = frozenset({"/v1/info", "/metrics"})
_SENT_ON = ("authorization", "content-type", "accept", "idempotency-key", "prefer", IDENTITY_HEADER)
_SENT_BACK = ("content-type", "retry-after", "allow", "www-authenticate")
_CHANGING_ROLES = ("no_primary", "unconfirmed", "shutting_down")
_FAILOVER_SECONDS = 5.0  # for which a request waits for there to be a primary
_PROMOTION_SECONDS = 0.5  # for which one from the other copy waits for this one to take over
_RETRY_SECONDS, _WATCH_SECONDS = 0.05, 0.25

Answer = Callable[[], Awaitable[ASGIApp]]


def is_about_this_copy(path: str) -> bool:
    return path in _OWN_PATHS or path.startswith("/v1/pair/")


class Relay:
    def __init__(self, pair: Pair, limiter: RequestLimiter) -> None:
        self._pair, self._limiter = pair, limiter
        self._keys = KeyPool()

    async def respond(self, scope: Scope, request: RequestContext, answer: Answer) -> ASGIApp:
        """`answer` gives this copy's own response."""
        pair = self._pair
        if pair.primary is None and FORWARDED_HEADER in request.headers:
            await self._role_change(_PROMOTION_SECONDS)
        elif pair.primary is None and (response := await self._forward(scope, request)):
            return response
        if (primary := pair.primary) is None:
            raise Refusal("no_primary", pair.reason() or "this copy is the standby")
        if reason := primary.stranded():
            raise Refusal("no_primary", reason)
        if scope["path"] == "/v1/switchover":  # It is answered after this copy has resigned.
            return await answer()
        with primary.answering():
            began_at = time.monotonic()
            try:
                own = await answer()
                if not isinstance(own, Response):
                    own = await _recorded(own, scope, request.receive)
            finally:  # A refusal tells of the state too.
                await primary.confirm(began_at)
        return own

    async def _forward(self, scope: Scope, request: RequestContext) -> Response | None:
        """Gives None if this copy has become primary, and is to answer after all."""
        limits, key = self._limiter.limits, None
        is_part = cluster.PATH.fullmatch(scope["path"])
        limit = cluster.largest_body(limits, request.is_control) if is_part else 0
        body = await self._limiter.read_body(request, encoding.request_type(request), limit)
        # Our own resending must be safe too.
        if (
            scope["method"] not in ("GET", "HEAD")
            and not is_part
            and "idempotency-key" not in request.headers
        ):
            request.headers["idempotency-key"] = str(key := self._keys.take())
        gone = asyncio.ensure_future(request.receive())
        try:
            response = await self._until_answered(scope, request, body, gone)
        except Refusal as refusal:
            if key is None:
                raise
            detail = f"{refusal.detail.rstrip('.')}. Its Idempotency-Key is {key}"
            raise Refusal(refusal.code, detail, key=str(key)) from None
        finally:
            gone.cancel()
        if response is None:
            self._limiter.release(request)
            request.read_again(body)
            return None
        headers = {name: value for name in _SENT_BACK if (value := response.header(name.encode()))}
        if key is not None and response.status == 503:  # The caller needs it to finish the write.
            with suppress(ValueError, TypeError):
                document = orjson.dumps({"key": str(key)} | orjson.loads(response.body))
                response = response._replace(body=memoryview(document))
        elif key is not None:
            self._keys.release(key)
        return Response(response.body, response.status, headers | {FORWARDED_HEADER: "1"})

    async def _until_answered(
        self, scope: Scope, request: RequestContext, body: Buffer, gone: asyncio.Future[Message]
    ) -> HttpResponse | None:
        pair, deadline = self._pair, None
        while pair.primary is None:
            result = await self._send(scope, request, body, gone)
            if (
                isinstance(result, HttpResponse)
                and _problem(result).get("code") not in _CHANGING_ROLES
            ):
                return result
            deadline = deadline or time.monotonic() + _FAILOVER_SECONDS
            if pair.primary is not None:
                break
            if time.monotonic() > deadline or gone.done() or pair.is_stopping or pair.stranded():
                raise self._no_primary(result)
            await self._role_change(_RETRY_SECONDS)
        return None

    async def _send(
        self, scope: Scope, request: RequestContext, body: Buffer, gone: asyncio.Future[Message]
    ) -> SendResult:
        """A barrier or a save may take any time, so what ends the wait is news of the primary."""
        pair, began_at = self._pair, time.monotonic()
        headers: Headers = [(FORWARDED_HEADER.encode(), b"1")]
        headers += [
            (n.encode(), request.headers[n].encode("latin-1"))
            for n in _SENT_ON
            if n in request.headers
        ]
        method = "GET" if scope["method"] == "HEAD" else scope["method"]
        target = scope["raw_path"] + (
            b"?" + scope["query_string"] if scope["query_string"] else b""
        )
        sending = asyncio.create_task(
            pair.other.send(method, target, headers, body, CHECKPOINT_SECONDS)
        )
        changed = asyncio.create_task(pair.changed.wait())
        events: list[asyncio.Future[Any]] = [sending, changed, gone]
        try:
            while not any(event.done() for event in events) and pair.primary is None:
                await asyncio.wait(
                    events, timeout=_WATCH_SECONDS, return_when=asyncio.FIRST_COMPLETED
                )
                is_late = time.monotonic() > began_at + _PROMOTION_SECONDS
                if is_late and (pair.is_stopping or pair.stranded()):
                    break
            return sending.result() if sending.done() else httpx.ReadTimeout("")
        finally:
            sending.cancel()
            changed.cancel()

    def _no_primary(self, result: SendResult) -> Refusal:
        said = _problem(result)["detail"] if isinstance(result, HttpResponse) else str(result)
        own = self._pair.reason() or "this copy is the standby"
        other = f"{self._pair.other.url} did not serve the request ({said or 'no answer'})"
        return Refusal("no_primary", f"{own}; and {other}")

    async def _role_change(self, seconds: float) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self._pair.changed.wait()


def _problem(response: HttpResponse) -> dict[str, Any]:
    with suppress(ValueError):
        if response.status == 503 and isinstance(document := orjson.loads(response.body), dict):
            return document
    return {}


async def _recorded(app: ASGIApp, scope: Scope, receive: Receive) -> ASGIApp:
    """Run it now, and send its response later."""
    events: list[Message] = []

    async def record(event: Message) -> None:
        events.append(event)

    async def respond(scope: Scope, receive: Receive, send: Send) -> None:
        for event in events:
            await send(event)

    await app(scope, receive, record)
    return respond
