"""A client's dealings with one server or cluster: its limits, its layout, and retry keys."""

import os
import warnings
from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, Generic
from urllib.parse import quote

from ._modes import Mode
from ._old_pickles import restore_attributes
from .protocol.errors import Error, InvalidInput, TooLarge, Unavailable
from .protocol.keys import RetryKey
from .protocol.layout import Layout
from .protocol.precision import HALVES, Precision, widen, with_narrow_gradients
from .protocol.splitting import SplitRequest
from .protocol.wire import SAFETENSORS, Message
from .transport.key_pool import KeyPool
from .transport.sender import PreparedRequest, RetryingSender, check_url, encoded, requests_to
from .transport.tokens import credentials
from .transport.writes import Answers, Write

# How long Ctrl-C, a cancellation or `close` waits for a write that only some servers may have.
_GRACE_SECONDS = 1.0


@dataclass
class _Process:
    """What a forked child must not share with its parent."""

    sender: RetryingSender
    pid: int = field(default_factory=os.getpid)
    keys: KeyPool = field(default_factory=KeyPool)
    interrupted: list[Write] = field(default_factory=list)


@dataclass
class Membership:
    """Where this worker is in a barrier's rounds."""

    epoch: str
    round: int
    join: int | None = None  # Release 0.1.0's servers do not number joins.
    left: bool = False

    def fields(self, worker: int | None) -> Message:
        """What a push or an arrival says of its sender."""
        join = {} if self.join is None else {"join": self.join}
        return {"worker": worker, "round": self.round, **join}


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
        self.memberships: dict[str, Membership] = {}  # by barrier
        self.layout: Layout | None = None  # of a cluster whose servers are called directly
        if precision not in ("float32", *HALVES):
            raise InvalidInput(f"precision must be float32, float16 or bfloat16, not {precision!r}")
        self._half_precision = precision if precision in HALVES else None
        self._direct = direct
        self._is_cluster = False
        self._connect_timeout = min(connect_timeout, timeout)
        self._transport = transport
        self._ca = ca or os.environ.get("PARAMSERVER_CA") or None
        self._credentials = credentials(token)
        self._limits: Mapping[str, int] | None = None
        self._process: _Process | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_process": None}

    __setstate__ = restore_attributes

    async def limits(self) -> Mapping[str, int]:
        """The server's limits. This is the first contact, so a wrong URL fails quickly."""
        if self._limits is None:
            letters, deliver = (
                [PreparedRequest(self.url, "GET", "/v1/info")],
                self._here().sender.send,
            )
            answers = await deliver(letters, [], self._connect_timeout)
            is_busy = isinstance(answers[0], Unavailable) and answers[0].status is not None
            if is_busy and self.timeout > self._connect_timeout:
                answers = await deliver(letters, [], self.timeout - self._connect_timeout)
            info = _only(answers)
            if "limits" not in info:
                raise Error(f"{self.url} answers, but it is not a paramserver")
            self._is_cluster = len(info["peers"]) > 1
            if self._is_cluster and self._direct:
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
        if message and binary and self._half_precision is not None:
            message = with_narrow_gradients(message, self._half_precision)
        body = () if message is None else encoded(message, binary)
        letter = PreparedRequest(self.url, method, path, body, binary)

        async def conclude(key: RetryKey | None, answers: Answers) -> Message:
            return _only(answers)

        return await self._exchange([letter], [0] if writes else [], conclude, extra_seconds)

    async def request_parts(
        self, divided: SplitRequest, writes: bool, extra_seconds: float
    ) -> Message:
        """`request`, with a part for each server, all under one retry key."""
        layout, ranks = self.layout, list(divided.messages)
        assert layout is not None

        async def resend(messages: Mapping[int, Message], key: RetryKey | None) -> Answers:
            return await self._deliver(key, extra_seconds, self._parts(messages), self.timeout)

        async def conclude(key: RetryKey | None, answers: Answers) -> Message:
            by_rank = dict(zip(ranks, answers, strict=True))
            await divided.repair(by_rank, key, self._epoch_of, resend)
            return divided.join(layout, by_rank)

        writers = [n for n, rank in enumerate(ranks) if writes and rank in divided.writers]
        return await self._exchange(self._parts(divided.messages), writers, conclude, extra_seconds)

    async def finish_writes(self, seconds: float) -> None:
        interrupted = self._here().interrupted
        while interrupted:
            write = interrupted.pop(0)
            try:
                await write.send(seconds)
            except BaseException as error:
                if isinstance(error, Unavailable) or not isinstance(error, Error):
                    interrupted.insert(0, write)
                    raise

    async def close(self) -> None:
        if self._process is None:
            return
        try:
            await self.finish_writes(_GRACE_SECONDS)
        except Unavailable as error:
            warning = f"an interrupted write may be on only some of the servers: {error}"
            warnings.warn(warning, RuntimeWarning, stacklevel=2)
        finally:
            await self._here().sender.io.close()
            self._process = None

    async def _epoch_of(self, table: str) -> str:
        return str((await self.request("GET", f"/v1/tables/{quote(table)}"))["stats"]["epoch"])

    def _parts(self, messages: Mapping[int, Message]) -> list[PreparedRequest]:
        assert self.layout is not None
        if (half := self._half_precision) is not None:
            messages = {rank: with_narrow_gradients(own, half) for rank, own in messages.items()}
        return requests_to(self.layout, "parts", messages)

    async def _exchange(
        self,
        letters: Sequence[PreparedRequest],
        writers: Collection[int],
        conclude: Callable[[RetryKey | None, Answers], Awaitable[Message]],
        extra_seconds: float,
    ) -> Message:
        limit = (await self.limits())["max_body_size"]
        for letter in letters:
            if letter.size > limit:
                raise TooLarge(
                    f"{letter.path}: the request has {letter.size:,} bytes and the server takes "
                    f"{limit:,}. Send less at a time, or raise the server's --max-body-size.",
                    {"code": "body_too_large", "status": 413},
                )
        if not writers:
            answers = await self._deliver(None, extra_seconds, letters, self.timeout)
            return await conclude(None, answers)
        here = self._here()
        key, sleep = here.keys.take(), here.sender.io.sleep
        deliver = partial(self._deliver, key, extra_seconds)
        write = Write(letters, writers, deliver, partial(conclude, key), sleep)
        try:
            reply = await self._send(write)
        except Error as error:
            if not isinstance(error, Unavailable):  # Otherwise `finish` still needs the key.
                here.keys.release(key)
            raise
        except BaseException as interruption:
            # One server applies a write whole, and so does the lead with a checkpoint call.
            if self._is_cluster and not extra_seconds:
                await self._finish_or_keep(write, interruption)
            raise
        here.keys.release(key)
        return reply

    async def _send(self, write: Write) -> Message:
        async def finish() -> None:
            await self._send(write)

        try:
            return await write.send(self.timeout)
        except Unavailable as error:
            write.copy_arrays()
            error._finish = lambda: self.mode.drive(finish())
            error.add_note("To apply this write exactly once, call finish() on this error.")
            raise

    async def _finish_or_keep(self, write: Write, interruption: BaseException) -> None:
        if isinstance(interruption, GeneratorExit):  # Nothing may be awaited now.
            return
        write.copy_arrays()
        self._here().interrupted.append(write)
        try:
            await self.finish_writes(_GRACE_SECONDS)
        except Unavailable:
            interruption.add_note(
                "A write may be on only some of the servers; client.finish_writes() completes it."
            )

    async def _deliver(
        self,
        key: RetryKey | None,
        extra_seconds: float,
        letters: Sequence[PreparedRequest],
        seconds: float,
    ) -> Answers:
        headers = []
        if self._is_cluster:  # So that a server names the one it waits for, before we give up.
            headers.append((b"prefer", b"wait=%d" % (self.timeout / 2)))
        is_half = self._half_precision is not None and any(letter.binary for letter in letters)
        if is_half:
            headers.append((b"accept", f"{SAFETENSORS}; precision={self._half_precision}".encode()))
        if key:
            headers.append((b"idempotency-key", str(key).encode()))
        answers = await self._here().sender.send(letters, headers, seconds, extra_seconds)
        for answer in answers if is_half else ():
            if not isinstance(answer, Error):
                widen(answer)
        return answers

    def _here(self) -> _Process:
        process = self._process
        if process is None or process.pid != os.getpid():
            sender = RetryingSender(
                self.mode(self._transport, self._ca), self._credentials, self._connect_timeout
            )
            process = self._process = _Process(sender)
        return process


def _only(answers: Answers) -> Message:
    if isinstance(answers[0], Error):
        raise answers[0]
    return answers[0]
