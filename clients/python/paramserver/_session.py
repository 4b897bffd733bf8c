"""Requests to one server: encoding, retry keys, deadlines and errors."""

import os
import random
import secrets
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Generic

import httpx
import orjson

from . import _wire
from ._errors import Error, InvalidInput, TooLarge, Unavailable, from_problem
from ._modes import Awaiting, Blocking, Mode
from ._transport import Pieces
from ._wire import Message

_RETRIED_STATUSES = frozenset({429, 502, 503, 504})
_LONGEST_PAUSE = 1.0
_JSON, _SAFETENSORS = _wire.JSON.encode(), _wire.SAFETENSORS.encode()


@dataclass
class _Lane:
    """A source of retry keys. The server allows each one request in flight at a time."""

    name: str = field(default_factory=lambda: secrets.token_hex(12))
    count: int = 0


@dataclass
class _Process:
    """What a forked child must not share with its parent."""

    io: Blocking | Awaiting
    pid: int = field(default_factory=os.getpid)
    idle_lanes: list[_Lane] = field(default_factory=list)


@dataclass
class Place:
    """Where this worker is in a barrier's rounds."""

    epoch: str
    round: int
    left: bool = False


class Session(Generic[Mode]):
    def __init__(
        self,
        mode: type[Mode],
        url: str,
        *,
        worker: int | None,
        token: str | None,
        timeout: float,
        connect_timeout: float,
        transport: Any,
    ) -> None:
        self.mode: type[Mode] = mode
        self.url = url.rstrip("/")
        self.timeout = timeout
        self.worker = worker
        self.places: dict[str, Place] = {}  # by barrier
        self._connect_timeout = min(connect_timeout, timeout)
        self._transport = transport
        self._headers = [(b"host", _parse_url(self.url).netloc), *_authorization(token)]
        self._urls: dict[str, httpx.URL] = {}
        self._limits: Mapping[str, int] | None = None
        self._process: _Process | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_process": None, "_urls": {}}

    async def limits(self) -> Mapping[str, int]:
        """The server's limits. This is the first contact, so a wrong URL fails quickly."""
        if self._limits is None:
            info = await self._send("GET", "/v1/info", [], [], self._connect_timeout)
            if "limits" not in info:
                raise Error(f"{self.url} answers, but it is not a paramserver")
            self._limits = info["limits"]
        return self._limits

    async def request(
        self,
        method: str,
        path: str,
        message: Message | None = None,
        *,
        writes: bool = False,
        binary: bool = False,
        extra_seconds: float = 0.0,
    ) -> Message:
        """Send until there is an answer or the deadline passes. A write is applied at most once.

        `extra_seconds` is how long the server may rightly keep this request waiting.
        """
        limit = (await self.limits())["max_body_size"]
        pieces = [] if message is None else _encode(message, binary)
        size = sum(map(len, pieces))
        if size > limit:
            raise TooLarge(
                f"{path}: the request has {size:,} bytes and the server takes {limit:,}. "
                "Send less at a time, or raise the server's --max-body-size.",
                {"code": "body_too_large", "status": 413},
            )
        headers = [
            (b"content-type", _SAFETENSORS if binary else _JSON),
            (b"content-length", b"%d" % size),
        ]
        if not writes:
            return await self._send(method, path, headers, pieces, self.timeout, extra_seconds)

        lanes = self._here().idle_lanes
        try:
            lane = lanes.pop()
        except IndexError:
            lane = _Lane()
        lane.count += 1
        headers.append((b"idempotency-key", f"{lane.name}:{lane.count}".encode()))
        try:
            return await self._send(method, path, headers, pieces, self.timeout, extra_seconds)
        finally:
            # If this request is still on its way, the lane's next one makes the server refuse it.
            lanes.append(lane)

    async def close(self) -> None:
        if self._process is not None:
            await self._here().io.close()
            self._process = None

    def _here(self) -> _Process:
        process = self._process
        if process is None or process.pid != os.getpid():
            process = self._process = _Process(self.mode(self._transport))
        return process

    async def _send(
        self,
        method: str,
        path: str,
        headers: list[tuple[bytes, bytes]],
        pieces: list[_wire.Buffer],
        seconds: float,
        extra_seconds: float = 0.0,
    ) -> Message:
        io = self._here().io
        if path not in self._urls:
            self._urls[path] = httpx.URL(self.url + path)
        request = httpx.Request(
            method, self._urls[path], headers=self._headers + headers, stream=Pieces(pieces)
        )
        deadline, left, pause = time.monotonic() + seconds, seconds, 0.005
        while True:
            connect, read = min(left, self._connect_timeout), left + extra_seconds
            request.extensions["timeout"] = {"connect": connect, "read": read, "write": left}
            sent_at = time.monotonic()
            try:
                response, body = await io.send(request)
            except httpx.TransportError as error:
                problem: Message = {"detail": str(error) or type(error).__name__}
                wait = pause
            else:
                if response.status_code < 300:
                    return self._decode(response, body)
                problem = self._problem(response, body)
                if response.status_code not in _RETRIED_STATUSES:
                    raise from_problem(problem)
                asked = response.headers.get("retry-after", "")
                wait = float(asked) if asked.isdecimal() else pause
            # Time that the server kept us waiting on purpose does not count against retries.
            waited = min(extra_seconds, time.monotonic() - sent_at)
            deadline += waited if waited > connect else 0
            # Jitter keeps trainers that failed together from coming back together.
            wait *= random.uniform(1.0, 1.5)
            left = deadline - time.monotonic() - wait
            if left <= 0:
                raise Unavailable(
                    f"no answer from {self.url} within {seconds:g} s ({problem['detail']}). "
                    "Check the URL, and that `paramserver serve` is running there.",
                    problem,
                )
            await io.sleep(wait)
            pause = min(pause * 2, _LONGEST_PAUSE)

    def _decode(self, response: httpx.Response, body: _wire.Buffer) -> Message:
        binary = any(value == _SAFETENSORS for _, value in response.headers.raw)
        try:
            message = _wire.decode(body) if binary else orjson.loads(body)
        except ValueError:
            message = None
        if not isinstance(message, dict):
            raise Error(f"{self.url} answers, but it is not a paramserver")
        return message

    def _problem(self, response: httpx.Response, body: _wire.Buffer) -> Message:
        if response.headers.get("content-type") == "application/problem+json":
            problem = self._decode(response, body)
            if "status" in problem and "detail" in problem:
                return problem
        text = bytes(body[:200]).decode(errors="replace")
        status = response.status_code
        return {"status": status, "detail": f"{self.url} answered HTTP {status}: {text!r}"}


def _encode(message: Message, binary: bool) -> list[_wire.Buffer]:
    try:
        return _wire.encode(message) if binary else [_wire.dump_json(message)]
    except orjson.JSONEncodeError as error:
        raise InvalidInput(f"an argument cannot be sent as JSON: {error}") from None


def _parse_url(url: str) -> httpx.URL:
    try:
        parsed = httpx.URL(url)
    except httpx.InvalidURL:
        parsed = httpx.URL()
    if parsed.scheme not in ("http", "https") or not parsed.host:
        raise InvalidInput(f"{url!r} is not a server's URL; write it like http://127.0.0.1:8000")
    return parsed


def _authorization(token: str | None) -> list[tuple[bytes, bytes]]:
    token = (os.environ.get("PARAMSERVER_TOKEN", "") if token is None else token).strip()
    if not token.isprintable():
        raise InvalidInput("the token has a line break or another control character in it")
    return [(b"authorization", f"Bearer {token}".encode())] if token else []
