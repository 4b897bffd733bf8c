"""The memory of requests that wait at a barrier, with reads to follow."""

from collections.abc import Iterator
from contextlib import contextmanager

from ..tables.refusals import Refusal
from .context import RequestContext
from .limiter import RequestLimiter


class WaitingRequests:
    """They wait for other workers' pushes, so they must never keep those out."""

    def __init__(self, limiter: RequestLimiter) -> None:
        self._limiter = limiter
        self._bytes = 0

    @contextmanager
    def hold(self, request: RequestContext) -> Iterator[None]:
        """Its bytes are in flight meanwhile, but it is no large request that others must await."""
        limiter, size = self._limiter, request.reserved
        if self._bytes + size > (limit := limiter.limits.max_in_flight // 2):
            # Not `overloaded`: trying again would not help, since room comes when the round ends.
            raise Refusal(
                "limit_exceeded",
                f"the bytes of reads that wait at barriers would be over the limit of {limit:,}; "
                "call barrier by itself and read after it, or raise the server's --max-in-flight",
                limit=limit,
                flag="--max-in-flight",
            )
        limiter.release(request)
        self._bytes += size
        limiter.in_flight += size
        try:
            yield
        finally:
            self._bytes -= size
            limiter.in_flight -= size
