"""A request's way to the engine and back."""

from collections.abc import Callable

import numpy as np
from starlette.responses import Response

from paramserver.protocol.keys import RetryKey
from paramserver.protocol.precision import narrowed
from paramserver.protocol.wire import JSON, Buffer, Message

from ..engine import Call, Service
from ..engine.idempotency import parse_key
from ..tables.plan import Result
from . import authentication, encoding
from .context import RequestContext
from .limiter import RequestLimiter

# Work per byte, in the scheduler's unit of one updated value.
_JSON_COST, _BINARY_BYTES_PER_COST = 4, 32
# A float32 takes up to this many bytes as JSON, its comma included.
_JSON_VALUE_SIZE = 16
_PULLS = ("pull_dense", "pull_sparse")


class OperationHandler:
    def __init__(self, service: Service, limiter: RequestLimiter) -> None:
        self.service = service
        self.engine = service.engine
        self.limiter = limiter

    async def run(
        self,
        request: RequestContext,
        parse: Callable[[Message], list[Call]],
        present: Callable[[list[Result]], Message] = lambda results: results[0],
    ) -> Response:
        """Decode the request, have `parse` make calls of it, run them, and encode the reply."""
        sent = encoding.request_type(request)
        wanted = encoding.reply_type(request, sent)
        key = retry_key(request)
        body = await self.limiter.read_body(request, sent)

        compute, decode = self.engine.scheduler.compute, self.limiter.decode
        calls = await compute(lambda: parse(decode(body, sent)), decoding_cost(body, sent))
        max_values = self.admit(request, calls, _JSON_VALUE_SIZE if wanted == JSON else 4)
        results, replayed = await self.service.executor.execute(calls, key, max_values)

        if wanted != JSON:
            results = await self.in_wanted_precision(request, results)
        message = present(results) | ({"replayed": True} if replayed else {})
        cost = _count_values(results) * _JSON_VALUE_SIZE if wanted == JSON else 0
        pieces = await compute(lambda: encoding.encode(message, wanted), cost)
        return encoding.PiecesResponse(pieces, wanted, 201 if message.get("created") else 200)

    async def in_wanted_precision(
        self, request: RequestContext, results: list[Result]
    ) -> list[Result]:
        """Only pulls are narrowed: a scan or an export must be exact."""
        if (half := encoding.reply_precision(request)) is None:
            return results

        def narrow() -> list[Result]:
            return [
                narrowed(result, "values", half) if call.operation.op in _PULLS else result
                for call, result in zip(request.calls, results, strict=True)
            ]

        return await self.engine.scheduler.compute(narrow, _count_values(results))

    def admit(self, request: RequestContext, calls: list[Call], value_size: int) -> int:
        """Make sure of the right to run these, and of room for the reply. Gives its most values."""
        request.calls = calls
        if not request.may_write:
            authentication.check_only_reads(calls)
        max_values = self.limiter.limits.max_reply_size // value_size
        if 0 < (values := self.engine.validator.values_wanted(calls, max_values)) <= max_values:
            self.limiter.reserve(request, value_size * values)
        return max_values


def decoding_cost(body: Buffer, media_type: str) -> int:
    return len(body) * _JSON_COST if media_type == JSON else len(body) // _BINARY_BYTES_PER_COST


def retry_key(request: RequestContext) -> RetryKey | None:
    header = request.headers.get("idempotency-key")
    return None if header is None else parse_key(header)


def _count_values(results: list[Result]) -> int:
    values = (value for result in results for value in result.values())
    return sum(value.size for value in values if isinstance(value, np.ndarray))
