"""Decodes a request, has its calls executed, and encodes the reply."""

from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import NamedTuple

from starlette.responses import Response

from paramserver.protocol.precision import narrowed
from paramserver.protocol.retry_keys import RetryKey
from paramserver.protocol.text_keys import COLUMNS, Keys
from paramserver.protocol.wire import JSON, Message

from ..engine import Call, Execution, Service
from ..engine.calls import after_barrier
from ..engine.engine import Reserve
from ..engine.idempotency import parse_key
from ..standby import Pair
from ..tables.dense.operations import PullDense
from ..tables.plan import Result
from ..tables.refusals import Refusal
from ..tables.sparse.operations import PullSparse
from . import authentication, encoding
from .context import RequestContext
from .limiter import RequestLimiter
from .waiting import WaitingRequests

# Work per byte, in the scheduler's unit of one updated value.
_JSON_COST, _BINARY_BYTES_PER_COST = 4, 32
# A float32 takes up to this many bytes as JSON, its comma included.
_JSON_VALUE_SIZE = 16

Execute = Callable[[Sequence[Call], RetryKey | None, int, Reserve], Awaitable[Execution]]


class Endpoint(NamedTuple):
    """All that differs between the routes that run operations."""

    parse: Callable[[Message], list[Call]]
    is_batch: bool = False  # whether the reply lists `results`, or is the one result
    execute: Execute | None = None  # in place of the service's executor
    max_body_size: int = 0  # in place of the limit on callers


class OperationHandler:
    def __init__(self, served: Service | Pair, limiter: RequestLimiter) -> None:
        self._served = served
        self.limiter = limiter
        self._waiting = WaitingRequests(limiter)

    @property
    def service(self) -> Service:
        """Do not keep it: a copy of a pair gets a new one when it stops being primary."""
        return self._served.service if isinstance(self._served, Pair) else self._served

    async def handle(self, request: RequestContext, endpoint: Endpoint) -> Response:
        service = self.service
        compute = service.engine.scheduler.compute  # in a thread, if the work is long
        limiter, sent = self.limiter, encoding.request_type(request)
        wanted, key = encoding.reply_type(request, sent), retry_key(request)
        body = await limiter.read_body(request, sent, endpoint.max_body_size)
        cost = len(body) * _JSON_COST if sent == JSON else len(body) // _BINARY_BYTES_PER_COST
        calls = await compute(lambda: endpoint.parse(limiter.decode(body, sent)), cost)
        if not request.may_write:
            authentication.check_only_reads(calls, service.engine.settings.follow)

        value_size = _JSON_VALUE_SIZE if wanted == JSON else 4
        execute = endpoint.execute or service.executor.execute
        if len(calls) > 1 and calls[0].operation.op == "barrier":
            execute = partial(self._wait_then_read, service, request)
        results, replayed = await execute(
            calls,
            key,
            limiter.limits.max_reply_size // value_size,
            lambda values: limiter.reserve(request, value_size * values),
        )

        if wanted != JSON and (half := encoding.reply_precision(request)):
            results = await compute(lambda: _narrowed(calls, results, half), _size(results))
        message = {"results": results} if endpoint.is_batch else results[0]
        message = message | {"replayed": True} if replayed else message
        cost = _size(results) * _JSON_VALUE_SIZE if wanted == JSON else 0
        pieces = await compute(lambda: encoding.encode(message, wanted), cost)
        return encoding.PiecesResponse(pieces, wanted, 201 if message.get("created") else 200)

    async def _wait_then_read(
        self,
        service: Service,
        request: RequestContext,
        calls: Sequence[Call],
        key: RetryKey | None,
        max_values: int,
        reserve: Reserve,
    ) -> Execution:
        """As two requests would: the reads are checked, and get memory, only after the wait."""
        execute, body_size = service.executor.execute, request.reserved
        request.route = "barrier"  # Waiting for other workers is not the latency of a batch.
        with self._waiting.hold(request):
            arrival = await execute(calls[:1], key, max_values, reserve)
        try:
            self.limiter.reserve(request, body_size)
            reads = await execute(calls[1:], None, max_values, reserve)
        except Refusal as refusal:
            raise after_barrier(refusal) from None
        return Execution(arrival.results + reads.results)

    async def read_message(self, request: RequestContext, max_size: int = 0) -> Message:
        """For the routes that run no operations."""
        sent = encoding.request_type(request)
        return self.limiter.decode(await self.limiter.read_body(request, sent, max_size), sent)


def retry_key(request: RequestContext) -> RetryKey | None:
    header = request.headers.get("idempotency-key")
    return None if header is None else parse_key(header)


def _narrowed(calls: list[Call], results: list[Result], half: str) -> list[Result]:
    """Only pulls are narrowed: a scan or an export must be exact."""
    return [
        narrowed(result, "values", half, call.operation.fields())
        if isinstance(call.operation, PullDense | PullSparse)
        else result
        for call, result in zip(calls, results, strict=False)
    ]


def _size(results: list[Result]) -> int:
    values = (value for result in results for value in result.values())
    sized = (value for value in values if isinstance(value, COLUMNS))
    return sum(value.nbytes // 4 if isinstance(value, Keys) else value.size for value in sized)
