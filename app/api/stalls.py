"""Finds the large requests whose callers have stopped sending the body or reading the reply."""

import asyncio
from dataclasses import dataclass

from .context import RequestContext, TransferProgress

# A transfer that moves less than this in a period is as good as stalled.
LEAST_PROGRESS = 4096
# Room is reserved for a whole body at once, so an upload must also bring this share of it.
_LEAST_SHARE = 1 / 64
# Checks are counted, not seconds, so that a pause of the server's own is blamed on no caller.
_CHECKS_IN_A_PERIOD = 4


@dataclass(slots=True)
class _Mark:
    progress: TransferProgress
    checks_since: int = 0


class LargeRequests:
    """The large requests under way. One timer checks them all, so a quick one pays for none."""

    def __init__(self, period: float) -> None:
        self._interval = period / _CHECKS_IN_A_PERIOD
        self._marks: dict[RequestContext, _Mark | None] = {}
        self._is_checking = False

    def add(self, request: RequestContext) -> None:
        self._marks.setdefault(request)
        if not self._is_checking:
            self._is_checking = True
            asyncio.get_running_loop().call_later(self._interval, self._check)

    def discard(self, request: RequestContext) -> None:
        self._marks.pop(request, None)

    def any_besides(self, request: RequestContext) -> bool:
        return len(self._marks) > (request in self._marks)

    def stalled(self) -> list[RequestContext]:
        """Those that made too little progress for a whole period, and have made none since."""
        return [
            request
            for request, mark in self._marks.items()
            if mark and mark.checks_since >= _CHECKS_IN_A_PERIOD
            if _updated(mark, request) is mark
        ]

    def _check(self) -> None:
        for request, mark in self._marks.items():
            if mark:
                mark.checks_since += 1
            self._marks[request] = _updated(mark, request)
        self._is_checking = bool(self._marks)
        if self._is_checking:
            asyncio.get_running_loop().call_later(self._interval, self._check)


def _updated(mark: _Mark | None, request: RequestContext) -> _Mark | None:
    """Keep the mark until the caller is well past it. None if we are not waiting for the caller."""
    connection = request.hooks.connection
    if connection is None or request.is_control or (now := connection.progress()) is None:
        return None
    if mark is None or mark.progress.is_upload != now.is_upload:
        return _Mark(now)
    declared = int(request.headers.get("content-length", 0)) if now.is_upload else 0
    least = max(LEAST_PROGRESS, declared * _LEAST_SHARE)
    return mark if abs(now.position - mark.progress.position) < least else _Mark(now)
