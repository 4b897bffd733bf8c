"""Getting requests answered: encoding, retries, deadlines and errors."""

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
from . import Pieces
from .certificates import certificate_error
from .io import Awaiting, Blocking

Headers = list[tuple[bytes, bytes]]

CHECKPOINT_SECONDS = 86_400.0  # how long a checkpoint call may keep its caller waiting
_RETRIED_STATUSES = frozenset({408, 429, 502, 503, 504})
_LONGEST_PAUSE = 1.0
_SLOWEST_REFUSAL = 3.0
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
        self._routes: dict[tuple[str, str, bool], tuple[httpx.URL, Headers, bytes]] = {}

    async def send(
        self,
        letters: Sequence[PreparedRequest],
        headers: Headers,
        seconds: float,
        extra_seconds: float = 0,
    ) -> list[Message | Error]:
        """Send all at once, and each again until it has an answer or `seconds` have passed.

        `extra_seconds` is how long a server may rightly keep a request waiting.
        """
        if not letters:
            return []
        unanswered = {n: self._request(letter, headers) for n, letter in enumerate(letters)}
        answers: dict[int, Message | Error] = {}
        problems: dict[int, Message] = {}
        deadline, left, pause = time.monotonic() + seconds, seconds, 0.005
        latest, is_first = deadline + extra_seconds, True
        while True:
            connect, read = min(left, self._connect_timeout), left + extra_seconds
            for request in unanswered.values():
                request.extensions["timeout"] = {"connect": connect, "read": read, "write": read}
            sent_at, wait = time.monotonic(), pause
            outcomes = await self.io.send(list(unanswered.values()))
            for n, outcome in zip(list(unanswered), outcomes, strict=True):
                if isinstance(outcome, httpx.TransportError):
                    if untrusted := certificate_error(letters[n].server, outcome):
                        answers[n] = untrusted
                        del unanswered[n]
                    # A last attempt that was cut short says less than the answer before it.
                    elif n not in problems or not isinstance(outcome, httpx.TimeoutException):
                        problems[n] = {"detail": str(outcome) or type(outcome).__name__}
                    continue
                response, body = outcome
                answer = _answer(letters[n].server, response, body)
                if isinstance(answer, Error) and _is_temporary(answer):
                    problems[n] = answer.problem
                    asked = response.headers.get("retry-after", "")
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
            pause, is_first = min(pause * 2, _LONGEST_PAUSE), False
        for n in unanswered:
            answers[n] = _unavailable(letters[n].server, seconds, problems[n])
        return [answers[n] for n in range(len(letters))]

    def _request(self, letter: PreparedRequest, headers: Headers) -> httpx.Request:
        route = letter.server, letter.path, letter.binary
        if route not in self._routes:
            url = httpx.URL(letter.server + letter.path)
            media_type = _SAFETENSORS if letter.binary else _JSON
            fixed = [(b"host", url.netloc), (b"content-type", media_type), *self._credentials]
            self._routes[route] = url, fixed, url.raw_path
        url, fixed, target = self._routes[route]
        return httpx.Request(
            letter.method,
            url,
            headers=[*fixed, (b"content-length", b"%d" % letter.size), *headers],
            stream=Pieces(letter.body),
            extensions={"target": target},
        )


def _is_temporary(error: Error) -> bool:
    """A `cause` says why one server of a cluster refused a write that others took."""
    cause = error.problem.get("cause")
    return error.status in _RETRIED_STATUSES and cause in (None, "disk_full")


def _answer(server: str, response: httpx.Response, body: wire.Buffer) -> Message | Error:
    if response.status_code >= 300:
        return from_problem(_problem(server, response, body))
    message = _decode(response, body)
    return Error(f"{server} answers, but it is not a paramserver") if message is None else message


def _decode(response: httpx.Response, body: wire.Buffer) -> Message | None:
    binary = _media_type(response) == _SAFETENSORS
    try:
        message = wire.decode(body) if binary else orjson.loads(body)
    except ValueError:
        return None
    return message if isinstance(message, dict) else None


def _media_type(response: httpx.Response) -> bytes:
    for name, value in response.headers.raw:
        if name.lower() == b"content-type":
            return value.partition(b";")[0].strip().lower()
    return b""


def _problem(server: str, response: httpx.Response, body: wire.Buffer) -> Message:
    if response.has_redirect_location:
        # Following it would send the token, and perhaps a write, to a place nobody chose.
        detail = (
            f"{server} answered HTTP {response.status_code}, a redirect to "
            f"{response.headers['location']!r}; give the client the server's final URL"
        )
        return {"status": response.status_code, "detail": detail}
    if _media_type(response) == b"application/problem+json":
        problem = _decode(response, body) or {}
        if "status" in problem and "detail" in problem:
            return problem
    text, status = bytes(body[:200]).decode(errors="replace"), response.status_code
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
