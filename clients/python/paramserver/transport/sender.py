"""Sending requests with retries and a deadline, and turning responses into replies or errors."""

import random
import time
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import httpx
import orjson

from ..protocol import wire
from ..protocol.errors import Error, InvalidInput, Unavailable, from_problem
from ..protocol.layout import Layout
from ..protocol.wire import Message
from .certificates import certificate_error
from .io import Awaiting, Blocking
from .messages import Headers, HttpRequest, HttpResponse

Answers = list[Message | Error]  # for each request, its reply or its error

CHECKPOINT_SECONDS = 86_400.0  # how long a checkpoint call may keep its caller waiting
_RETRIED_STATUSES = frozenset({408, 429, 502, 503, 504})
_REDIRECTS = frozenset({301, 302, 303, 307, 308})
_MAX_PAUSE = 1.0
_SLOWEST_REFUSAL = 3.0  # A server that takes longer to refuse was waiting on purpose.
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
        self._credentials = credentials
        self._connect_timeout = connect
        self._urls: dict[tuple[str, str, bool], tuple[httpx.URL, Headers, bytes]] = {}

    async def send(
        self,
        requests: Sequence[PreparedRequest],
        headers: Headers,
        seconds: float,
        extra_seconds: float = 0,
    ) -> Answers:
        """Send all at once, and each again until it has an answer or `seconds` have passed.

        `extra_seconds` is added for requests that wait on purpose, as at a barrier.
        """
        if not requests:
            return []
        unanswered = {n: self._to_http(request, headers) for n, request in enumerate(requests)}
        answers: dict[int, Message | Error] = {}
        problems: dict[int, Message] = {}
        deadline, left, pause = time.monotonic() + seconds, seconds, 0.005
        latest, is_first = deadline + extra_seconds, True
        while True:
            connect, read = min(left, self._connect_timeout), left + extra_seconds
            for request in unanswered.values():
                request.connect_timeout, request.read_timeout = connect, read
            sent_at, wait = time.monotonic(), pause
            results = await self.io.send(list(unanswered.values()))
            for n, result in zip(list(unanswered), results, strict=True):
                if isinstance(result, httpx.TransportError):
                    if untrusted := certificate_error(requests[n].server, result):
                        answers[n] = untrusted
                        del unanswered[n]
                    # An earlier error is more useful than the timeout of the last attempt.
                    elif n not in problems or not isinstance(result, httpx.TimeoutException):
                        problems[n] = {"detail": str(result) or type(result).__name__}
                    continue
                answer = _answer(requests[n].server, result)
                if isinstance(answer, Error) and _is_temporary(answer):
                    problems[n] = answer.problem
                    asked = result.header(b"retry-after") or ""
                    wait = max(wait, float(asked) if asked.isdecimal() else 0)
                else:
                    answers[n] = answer
                    del unanswered[n]
            if not unanswered:
                break
            # Time that the server kept us waiting on purpose does not count against retries.
            waited = time.monotonic() - sent_at
            if is_first or waited > self._connect_timeout + _SLOWEST_REFUSAL:
                deadline = min(deadline + waited, latest)
            # Jitter keeps trainers that failed together from coming back together.
            wait *= random.uniform(1.0, 1.5)
            left = deadline - time.monotonic() - wait
            if left <= 0:
                break
            await self.io.sleep(wait)
            pause, is_first = min(pause * 2, _MAX_PAUSE), False
        for n in unanswered:
            answers[n] = _unavailable(requests[n].server, seconds, problems[n])
        return [answers[n] for n in range(len(requests))]

    def _to_http(self, request: PreparedRequest, headers: Headers) -> HttpRequest:
        route = request.server, request.path, request.binary
        if route not in self._urls:
            url = httpx.URL(request.server + request.path)
            media_type = _SAFETENSORS if request.binary else _JSON
            fixed = [(b"host", url.netloc), (b"content-type", media_type), *self._credentials]
            self._urls[route] = url, fixed, url.raw_path
        url, fixed, target = self._urls[route]
        headers = [*fixed, (b"content-length", b"%d" % request.size), *headers]
        return HttpRequest(request.method, url, target, headers, request.body)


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


def check_url(url: str) -> None:
    try:
        parsed = httpx.URL(url)
    except httpx.InvalidURL:
        parsed = httpx.URL()
    if parsed.scheme not in ("http", "https") or not parsed.host:
        raise InvalidInput(f"{url!r} is not a server's URL; write it like http://127.0.0.1:8000")
