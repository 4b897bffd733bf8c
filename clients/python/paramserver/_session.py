"""What a client knows about its server or cluster, and how it builds requests for it."""

import os
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, Generic
from urllib.parse import quote

from ._modes import Mode
from ._old_pickles import restore_attributes
from ._requests import Call, Divisible, Parts, Whole
from ._writes import Write, WriteTracker
from .protocol.errors import Error, InvalidInput, TooLarge, Unavailable
from .protocol.layout import LEAD, Layout
from .protocol.precision import HALVES, Precision, widen, with_narrow_gradients
from .protocol.retry_keys import RetryKey
from .protocol.wire import SAFETENSORS, Message
from .transport.messages import Headers
from .transport.routes import INFO_PATH, address_of
from .transport.sender import Answers, PreparedRequest, RetryingSender, encoded
from .transport.servers import Servers
from .transport.tokens import credentials, for_pickle, from_pickle


@dataclass
class _ProcessState:
    """Connections and retry keys, which a forked child must not share with its parent."""

    sender: RetryingSender
    writes: WriteTracker
    pid: int = field(default_factory=os.getpid)


@dataclass
class Membership:
    """This worker's state in one barrier."""

    epoch: str
    round: int
    join: int | None = None  # Release 0.1.0's servers do not number joins.
    run: str | None = None  # for a communicator
    left: bool = False

    def fields(self, worker: int | None) -> Message:
        """The fields that identify this worker and its round in a push or a barrier call."""
        join = {} if self.join is None else {"join": self.join}
        return {"worker": worker, "round": self.round, **join}


class Session(Generic[Mode]):
    """Shared by a client and all its tables, batches and communicators."""

    _features: frozenset[str] = frozenset()
    _lead_has_answered = False

    def __init__(
        self,
        mode: type[Mode],
        url: str | Sequence[str],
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
        self.url = address_of(url)
        self.timeout = timeout
        self.worker = worker
        self.memberships: dict[str, Membership] = {}  # by barrier
        self.own_tables: set[str] = set()  # declared, or trained through a communicator
        self.servers = Servers(self.url, direct)
        if precision not in ("float32", *HALVES):
            raise InvalidInput(f"precision must be float32, float16 or bfloat16, not {precision!r}")
        self._half_precision: Precision | None = precision if precision in HALVES else None
        self._connect_timeout = min(connect_timeout, timeout)
        self._transport = transport
        self._ca = ca or os.environ.get("PARAMSERVER_CA") or None
        self._credentials = credentials(token)
        self._limits: Mapping[str, int] | None = None
        self._process: _ProcessState | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_process": None, "_credentials": for_pickle(self._credentials)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.own_tables = set()  # Release 0.1.0 pickled none.
        restore_attributes(self, state | {"_credentials": from_pickle(state["_credentials"])})
        if "servers" not in state:  # Release 0.1.0 kept these here. The next call asks again.
            self.servers, self._limits = Servers(self.url, state["_direct"]), None

    @property
    def layout(self) -> Layout | None:
        """Of a cluster whose servers are called directly."""
        layout = self.servers.layout
        return layout if layout.servers > 1 else None

    async def limits(self) -> Mapping[str, int]:
        """The server's limits. This is the first contact, so a wrong URL fails quickly."""
        if self._limits is None:
            requests, send = [PreparedRequest(self.url, "GET", INFO_PATH)], self.sender().send
            (info,) = await send(requests, [], self._connect_timeout)
            is_busy = isinstance(info, Unavailable) and info.status is not None
            if is_busy and self.timeout > self._connect_timeout:
                (info,) = await send(requests, [], self.timeout - self._connect_timeout)
            if isinstance(info, Error):
                raise info
            if "limits" not in info:
                raise Error(f"{self.url} answers, but it is not a paramserver")
            self.servers.meet(info, self.sender())
            self._note_features(info)
            self._limits = info["limits"]
        return self._limits

    async def features(self) -> frozenset[str]:
        """What every server can do. The lead speaks for a cluster, since it is upgraded last."""
        await self.limits()
        if not self._lead_has_answered and (peers := self.servers.layout.peers):
            request = PreparedRequest(peers[LEAD], "GET", INFO_PATH)
            (info,) = await self.sender().send([request], [], self._connect_timeout)
            if not isinstance(info, Error):
                self._note_features(info)
        return self._features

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

        `extra_seconds` is added to the timeout, for calls that wait on purpose, as at a barrier.
        """
        if message and binary and self._half_precision is not None:
            message = with_narrow_gradients(message, self._half_precision)
        body = () if message is None else encoded(message, binary)
        if self._limits is None:
            await self.limits()
        request = PreparedRequest(self.servers.address, method, path, body, binary)
        reply = await self._send(Whole(self, request, writes), extra_seconds)
        if binary:
            first = (reply.get("results") or [reply])[0]
            if first.pop("placement", None) and self.layout is None:
                await self.servers.note_growth(self.sender())
        return reply

    async def request_split(self, operations: Sequence[Divisible], extra_seconds: float) -> Message:
        """Like `request`, but each server of the cluster is sent its own part."""
        return await self._send(Parts(self, operations, extra_seconds), extra_seconds)

    async def exchange(
        self,
        call: Call,
        requests: Sequence[PreparedRequest],
        key: RetryKey | None,
        seconds: float,
        extra_seconds: float,
    ) -> Answers:
        """Send some of a call's requests, until each has an answer or a resize outdates them."""
        headers, check = self.headers(call.requests[0].binary, key), partial(self._check, call)
        return await self.sender().send(requests, headers, seconds, extra_seconds, check)

    async def follow_resize(self, call: Call, error: Error) -> None:
        """Raise `error`, unless it only means that the call must be made for a later layout."""
        if error.code == "resized":
            self.servers.learn(error.problem, self.sender())
        elif "wrong_server" not in (error.code, error.problem.get("cause")):
            raise error
        if not call.is_outdated():  # A server that has left may have been started afresh.
            await self.servers.ask_lead(self.sender())
        if call.is_outdated():
            return
        if error.code == "resized":  # A write may be applied in part, so its key must be kept.
            detail = "the servers disagree on their cluster's layout; check their --peers"
            raise Unavailable(detail, {"status": 503, "code": "server_unavailable"}) from error
        raise error

    async def finish_writes(self) -> None:
        await self._process_state().writes.finish_interrupted(self.timeout)

    async def close(self) -> None:
        if self._process is None:
            return
        process = self._process_state()
        try:
            await process.writes.close()
        finally:
            await process.sender.io.close()
            self._process = None

    def sender(self) -> RetryingSender:
        return self._process_state().sender

    def headers(self, binary: bool, key: RetryKey | None) -> Headers:
        headers = []
        if self.servers.is_cluster:  # A server then reports which peer is down before we time out.
            headers.append((b"prefer", b"wait=%d" % (self.timeout / 2)))
        if binary and self._half_precision is not None:
            headers.append((b"accept", f"{SAFETENSORS}; precision={self._half_precision}".encode()))
        if key:
            headers.append((b"idempotency-key", str(key).encode()))
        return headers

    def widen(self, answers: Collection[Message | Error]) -> None:
        """Convert weights that came in half precision to float32, in place."""
        for answer in answers if self._half_precision is not None else ():
            if not isinstance(answer, Error):
                widen(answer)

    async def epoch_of(self, table: str) -> str:
        return str((await self.request("GET", f"/v1/tables/{quote(table)}"))["stats"]["epoch"])

    async def _send(self, call: Call, extra_seconds: float) -> Message:
        """Check the sizes, and send. If any request writes, all get one retry key."""
        limit = (self._limits or await self.limits())["max_body_size"]
        for request in call.requests:
            if request.size > limit:
                raise TooLarge(
                    f"{request.path}: the request has {request.size:,} bytes and the server takes "
                    f"{limit:,}. Send less at a time, or raise the server's --max-body-size.",
                    {"code": "body_too_large", "status": 413},
                )
        while not call.writing:
            try:
                answers = await self.exchange(
                    call, call.requests, None, self.timeout, extra_seconds
                )
                return await call.combine(answers, None)
            except Error as error:
                await self.follow_resize(call, error)
            call.renew()
        process = self._process_state()
        write = Write(self, call, process.writes.keys.take(), extra_seconds)
        try:
            reply = await write.send(self.timeout)
        except BaseException as error:
            # A single server applies a write atomically, as does the lead with a checkpoint call.
            is_divided = self.servers.is_cluster or len(call.requests) > 1
            await process.writes.on_failure(write, error, is_divided and not extra_seconds)
            raise
        process.writes.keys.release(write.key)
        return reply

    async def _check(self, call: Call, answers: Answers, failing: list[str]) -> bool:
        """Whether to stop waiting for the servers that fail, since the layout has changed."""
        for answer in answers:
            if isinstance(answer, Error) and answer.code == "resized":
                self.servers.learn(answer.problem, self.sender())
        if not call.is_outdated():
            await self.servers.ask_others(failing, self.sender())
        return call.is_outdated()

    def _note_features(self, info: Message) -> None:
        self._lead_has_answered = info["rank"] == LEAD
        # Users never ask for groups, so an older server must never have to refuse one.
        unsure = () if self._lead_has_answered else ("groups",)
        self._features = frozenset(info.get("features", ())).difference(unsure)

    def _process_state(self) -> _ProcessState:
        process = self._process
        if process is None or process.pid != os.getpid():
            io = self.mode(self._transport, self._ca)
            sender = RetryingSender(io, self._credentials, self._connect_timeout)
            sender.routes.learn(self.servers.layout.copies)
            process = self._process = _ProcessState(sender, WriteTracker(self.mode.drive))
        return process
