"""Sending requests with retries and a deadline, and turning responses into replies or errors."""

import random
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import httpx
import orjson

from ..protocol import wire
from ..protocol.errors import Error, InvalidInput, Unavailable, from_problem
from ..protocol.layout import FORWARDED_HEADER, Layout
from ..protocol.wire import Message
from .certificates import certificate_error
from .io import Awaiting, Blocking
from .messages import Headers, HttpRequest, HttpResponse
from .routes import INFO_PATH, Route, Routes

Answers = list[Message | Error]  # for each request, its reply or its error
# Given the answers so far and the addresses that fail, whether a resize has outdated the requests.
IsOutdated = Callable[[Answers, list[str]], Awaitable[bool]]

CHECKPOINT_SECONDS = 86_400.0  # how long a checkpoint call may keep its caller waiting
_RETRIED_STATUSES = frozenset({408, 429, 502, 503, 504})
_REDIRECTS = frozenset({301, 302, 303, 307, 308})
_MAX_PAUSE = 1.0
_SLOWEST_REFUSAL = 3.0  # A server that takes longer to refuse was waiting on purpose.
# With these, or with no code as from a proxy, another copy may well answer.
_FAILOVER_CODES = frozenset({"no_primary", "unconfirmed", "shutting_down", "not_ready"})
_FAILOVER_SECONDS, _FAILOVER_PAUSE = 5.0, 0.03  # For so long, pauses are no longer than this.
_PROBE_SECONDS = 0.2
_FORWARDED = FORWARDED_HEADER.encode()
_JSON, _SAFETENSORS = wire.JSON.encode(), wire.SAFETENSORS.encode()


class PreparedRequest(NamedTuple):
    server: str
    method: str
    path: str
    body: Sequence[wire.Buffer] = ()
    binary: bool = False

    @property
    def size(self) -> int:
        return sum(map(len, self.body))


def encoded(message: Message, binary: bool) -> list[wire.Buffer]:
    try:
        return wire.encode(message) if binary else [wire.dump_json(message)]
    except orjson.JSONEncodeError as error:
        raise InvalidInput(f"an argument cannot be sent as JSON: {error}") from None


def requests_to(
    layout: Layout, action: str, messages: Mapping[int, Message]
) -> list[PreparedRequest]:
    return [
        PreparedRequest(
            layout.peers[rank], "POST", layout.path(rank, action), encoded(message, True), True
        )
        for rank, message in messages.items()
    ]


class RetryingSender:
    def __init__(self, io: Blocking | Awaiting, credentials: Headers, connect: float) -> None:
        self.io = io
        self.routes = Routes()
        self._credentials = credentials
        self._connect_timeout = connect
        self._urls: dict[tuple[str, str, bool], tuple[httpx.URL, Headers, bytes]] = {}

    async def send(
        self,
        requests: Sequence[PreparedRequest],
        headers: Headers,
        seconds: float,
        extra_seconds: float = 0,
        is_outdated: IsOutdated | None = None,
    ) -> Answers:
        """Send all at once, and each again until it has an answer or `seconds` have passed.

        `extra_seconds` is added for requests that wait on purpose, as at a barrier.
        """
        if not requests:
            return []
        # Each request that has no answer yet, and its route if it has more than one URL.
        unanswered = {n: self.routes.of(each.server, each.path) for n, each in enumerate(requests)}
        answers: dict[int, Message | Error] = {}
        problems: dict[int, Message] = {}
        deadline, left, pause = time.monotonic() + seconds, seconds, 0.005
        latest, is_first, hurry_until = deadline + extra_seconds, True, None
        while True:
            connect, read = min(left, self._connect_timeout), left + extra_seconds
            sent_at, wait, is_failover = time.monotonic(), pause, False
            urls, attempts = [], []
            for n, route in unanswered.items():
                urls.append(url := route.current if route else requests[n].server)
                attempts.append(attempt := self._to_http(url, requests[n], headers, connect, read))
                if route:
                    attempt.should_abandon = partial(route.should_abandon, url, sent_at, self.probe)
            results = await self.io.send(attempts)
            for n, url, result in zip(list(unanswered), urls, results, strict=True):
                route = unanswered[n]
                if isinstance(result, httpx.TransportError):
                    if untrusted := certificate_error(url, result):
                        answers[n] = untrusted
                        del unanswered[n]
                        continue
                    if n not in problems or _says_more(result, problems[n], route):
                        problems[n] = {"detail": str(result) or type(result).__name__}
                    if route:
                        route.failed(url, time.monotonic() - sent_at)
                        is_failover = True
                    continue
                answer = _answer(url, result)
                if route:
                    route.answered(url, result.header(_FORWARDED) is not None)
                if not (isinstance(answer, Error) and _is_temporary(answer)):
                    answers[n] = answer
                    del unanswered[n]
                    continue
                problems[n] = answer.problem
                if route and (answer.code is None or answer.code in _FAILOVER_CODES):
                    route.failed(url, 0)
                    is_failover = True
                else:
                    asked = result.header(b"retry-after") or ""
                    wait = max(wait, float(asked) if asked.isdecimal() else 0)
            if not unanswered:
                break
            waited = time.monotonic() - sent_at
            failing = [requests[n].server for n in unanswered]
            if is_outdated and await is_outdated(list(answers.values()), failing):
                problem = {"status": 409, "code": "resized", "detail": "the cluster was resized"}
                return [answers.get(n, from_problem(problem)) for n in range(len(requests))]
            # Time that the server kept us waiting on purpose does not count against retries.
            if is_first or waited > self._connect_timeout + _SLOWEST_REFUSAL:
                deadline, hurry_until = min(deadline + waited, latest), None
            if is_failover:
                hurry_until = hurry_until or time.monotonic() + _FAILOVER_SECONDS
                if time.monotonic() < hurry_until:
                    wait = pause = 0.001 if is_first else min(pause, _FAILOVER_PAUSE)
            # Jitter keeps trainers that failed together from coming back together.
            wait *= random.uniform(1.0, 1.5)
            left = deadline - time.monotonic() - wait
            if left <= 0:
                break
            await self.io.sleep(wait)
            pause, is_first = min(pause * 2, _MAX_PAUSE), False
        for n, route in unanswered.items():
            server = " or ".join(route.urls) if route else requests[n].server
            answers[n] = _unavailable(server, seconds, problems[n])
        return [answers[n] for n in range(len(requests))]

    def forget_paths(self) -> None:
        """Each step of a resize has paths of its own."""
        self._urls = {}

    async def probe(self, server: str, seconds: float = _PROBE_SECONDS) -> Message | None:
        request = PreparedRequest(server, "GET", INFO_PATH)
        attempt = self._to_http(server, request, [], seconds, seconds)
        (result,) = await self.io.send([attempt])
        if isinstance(result, httpx.TransportError):
            return None
        info = _answer(server, result)
        return {} if isinstance(info, Error) else info

    def _to_http(
        self, server: str, request: PreparedRequest, headers: Headers, connect: float, read: float
    ) -> HttpRequest:
        key = server, request.path, request.binary
        if (known := self._urls.get(key)) is None:
            url = httpx.URL(server + request.path)
            media_type = _SAFETENSORS if request.binary else _JSON
            fixed = [(b"host", url.netloc), (b"content-type", media_type), *self._credentials]
            known = self._urls[key] = url, fixed, url.raw_path
        url, fixed, target = known
        headers = [*fixed, (b"content-length", b"%d" % request.size), *headers]
        return HttpRequest(request.method, url, target, headers, request.body, connect, read)


def _says_more(error: httpx.TransportError, earlier: Message, route: Route | None) -> bool:
    """A timeout says less than any error, and a dead copy less than the other one's refusal."""
    return not isinstance(error, httpx.TimeoutException) and not (route and "code" in earlier)


def _is_temporary(error: Error) -> bool:
    """A `cause` says why one server of a cluster refused a write that others took."""
    cause = error.problem.get("cause")
    return error.status in _RETRIED_STATUSES and cause in (None, "disk_full")


def _answer(server: str, response: HttpResponse) -> Message | Error:
    if response.status >= 300:
        return from_problem(_problem(server, response))
    message = _decode(response)
    return Error(f"{server} answers, but it is not a paramserver") if message is None else message


def _decode(response: HttpResponse) -> Message | None:
    binary = _media_type(response) == wire.SAFETENSORS
    try:
        message = wire.decode(response.body) if binary else orjson.loads(response.body)
    except ValueError:
        return None
    return message if isinstance(message, dict) else None


def _media_type(response: HttpResponse) -> str:
    return (response.header(b"content-type") or "").partition(";")[0].strip().lower()


def _problem(server: str, response: HttpResponse) -> Message:
    if response.status in _REDIRECTS and (location := response.header(b"location")) is not None:
        # Following it would send the token, and perhaps a write, to a place nobody chose.
        detail = (
            f"{server} answered HTTP {response.status}, a redirect to "
            f"{location!r}; give the client the server's final URL"
        )
        return {"status": response.status, "detail": detail}
    if _media_type(response) == "application/problem+json":
        problem = _decode(response) or {}
        if "status" in problem and "detail" in problem:
            return problem
    text, status = bytes(response.body[:200]).decode(errors="replace"), response.status
    return {"status": status, "detail": f"{server} answered HTTP {status}: {text!r}"}


def _unavailable(server: str, seconds: float, problem: Message) -> Unavailable:
    if "code" in problem:
        detail = f"gave up on {server} after {seconds:g} s: {problem['detail']}"
    else:
        detail = (
            f"no answer from {server} within {seconds:g} s ({problem['detail']}). "
            "Check the URL, and that `paramserver serve` is running there."
        )
    return Unavailable(detail, problem)
