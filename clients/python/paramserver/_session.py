"""A client's dealings with one server or cluster: its limits, its layout, and retry keys."""

import os
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Generic

from ._courier import Courier, Letter, check_url, encoded, letters_to
from ._errors import Error, InvalidInput, TooLarge, Unavailable
from ._keys import Keys
from ._layout import Layout
from ._modes import Mode
from ._precision import HALVES, Precision, widen, with_narrow_gradients
from ._routing import Divided
from ._tokens import credentials
from ._wire import SAFETENSORS, Message


@dataclass
class _Process:
    """What a forked child must not share with its parent."""

    courier: Courier
    pid: int = field(default_factory=os.getpid)
    keys: Keys = field(default_factory=Keys)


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
        direct: bool,
        precision: Precision,
        ca: str | Path | None,
    ) -> None:
        self.mode: type[Mode] = mode
        self.url = url.rstrip("/")
        check_url(self.url)
        self.timeout = timeout
        self.worker = worker
        self.places: dict[str, Place] = {}  # by barrier
        self.layout: Layout | None = None  # of a cluster whose servers are called directly
        if precision not in ("float32", *HALVES):
            raise InvalidInput(f"precision must be float32, float16 or bfloat16, not {precision!r}")
        self._half = precision if precision in HALVES else None
        self._direct = direct
        self._forwarded = False
        self._connect_timeout = min(connect_timeout, timeout)
        self._transport = transport
        self._ca = ca or os.environ.get("PARAMSERVER_CA") or None
        self._credentials = credentials(token)
        self._limits: Mapping[str, int] | None = None
        self._process: _Process | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_process": None}

    async def limits(self) -> Mapping[str, int]:
        """The server's limits. This is the first contact, so a wrong URL fails quickly."""
        if self._limits is None:
            letters, deliver = [Letter(self.url, "GET", "/v1/info")], self._here().courier.deliver
            answers = await deliver(letters, [], self._connect_timeout)
            is_busy = isinstance(answers[0], Unavailable) and answers[0].status is not None
            if is_busy and self.timeout > self._connect_timeout:
                answers = await deliver(letters, [], self.timeout - self._connect_timeout)
            info = _only(answers)
            if "limits" not in info:
                raise Error(f"{self.url} answers, but it is not a paramserver")
            self._forwarded = len(info["peers"]) > 1
            if self._forwarded and self._direct:
                self.layout = Layout(info["peers"])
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
        if message and binary and self._half is not None:
            message = with_narrow_gradients(message, self._half)
        body = () if message is None else encoded(message, binary)
        letter = Letter(self.url, method, path, body, binary)
        return _only(await self._deliver([letter], writes, extra_seconds))

    async def request_parts(self, divided: Divided, writes: bool, extra_seconds: float) -> Message:
        """`request`, with a part for each server, all under one retry key."""
        assert self.layout is not None
        messages, half = divided.messages, self._half
        if half is not None:
            messages = {rank: with_narrow_gradients(own, half) for rank, own in messages.items()}
        letters = letters_to(self.layout, "parts", messages)
        answers = await self._deliver(letters, writes, extra_seconds)
        return divided.join(self.layout, dict(zip(divided.messages, answers, strict=True)))

    async def close(self) -> None:
        if self._process is not None:
            await self._here().courier.io.close()
            self._process = None

    async def _deliver(
        self, letters: Sequence[Letter], writes: bool, extra_seconds: float
    ) -> list[Message | Error]:
        limit = (await self.limits())["max_body_size"]
        for letter in letters:
            if letter.size > limit:
                raise TooLarge(
                    f"{letter.path}: the request has {letter.size:,} bytes and the server takes "
                    f"{limit:,}. Send less at a time, or raise the server's --max-body-size.",
                    {"code": "body_too_large", "status": 413},
                )
        here, headers = self._here(), []
        if self._forwarded:  # So that a server names the one it waits for, before we give up.
            headers.append((b"prefer", b"wait=%d" % (self.timeout / 2)))
        is_half = self._half is not None and letters[0].binary
        if is_half:
            headers.append((b"accept", f"{SAFETENSORS}; precision={self._half}".encode()))
        with here.keys.next() if writes else nullcontext() as key:
            if key:
                headers.append((b"idempotency-key", f"{key[0]}:{key[1]}".encode()))
            answers = await here.courier.deliver(letters, headers, self.timeout, extra_seconds)
        for answer in answers if is_half else ():
            if not isinstance(answer, Error):
                widen(answer)
        return answers

    def _here(self) -> _Process:
        process = self._process
        if process is None or process.pid != os.getpid():
            courier = Courier(
                self.mode(self._transport, self._ca), self._credentials, self._connect_timeout
            )
            process = self._process = _Process(courier)
        return process


def _only(answers: list[Message | Error]) -> Message:
    if isinstance(answers[0], Error):
        raise answers[0]
    return answers[0]
