"""Sending and waiting: with blocking calls, or on an event loop.

`Blocking` never suspends, so a coroutine that uses only it runs to its end with no event loop.
"""

import asyncio
import threading
import time
from collections.abc import Callable, Coroutine, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import aclosing, closing
from pathlib import Path
from typing import Any, TypeVar

import httpx

from .awaiting import AsyncArrayTransport
from .blocking import ArrayTransport
from .messages import HttpRequest, HttpResponse
from .watching import WATCH_SECONDS, drive, in_thread, watch_of

T = TypeVar("T")
SendResult = HttpResponse | httpx.TransportError


class Blocking:
    def __init__(self, transport: httpx.BaseTransport | None, ca: str | Path | None) -> None:
        self._transport = transport or ArrayTransport(ca)

    drive = staticmethod(drive)

    @classmethod
    def spawn(cls, work: Coroutine[Any, Any, None]) -> object:
        thread = threading.Thread(target=cls.drive, args=[work], name="paramserver")
        thread.start()
        return thread

    @staticmethod
    async def wait(future: Future[T], timeout: float | None = None) -> T:
        return future.result(timeout)

    async def send(self, requests: Sequence[HttpRequest]) -> list[SendResult]:
        """Send the requests concurrently, and return each one's response or error."""
        if not isinstance(self._transport, ArrayTransport):
            if len(requests) == 1:
                return [self._send_with_httpx(requests[0])]
            with ThreadPoolExecutor(len(requests)) as threads:
                return list(threads.map(self._send_with_httpx, requests))
        # Sending every request before reading any response needs no threads.
        exchanges = [self._transport.exchange(request) for request in requests]
        results: dict[int, SendResult] = {}
        for _ in ("send", "read"):
            for n, exchange in enumerate(exchanges):
                try:
                    if response := next(exchange, None):
                        results[n] = response
                except httpx.TransportError as error:
                    results[n] = error
        return [results[n] for n in range(len(requests))]

    def _send_with_httpx(self, request: HttpRequest) -> SendResult:
        def exchange() -> HttpResponse:
            with closing(self._transport.handle_request(request.to_httpx())) as response:
                return HttpResponse.from_httpx(response, response.read())

        try:
            return in_thread(exchange, watch_of(request), lambda _: None)
        except httpx.TransportError as error:
            return error

    async def sleep(self, seconds: float) -> None:
        time.sleep(seconds)  # noqa: ASYNC251

    async def close(self) -> None:
        self._transport.close()


class Awaiting:
    def __init__(self, transport: httpx.AsyncBaseTransport | None, ca: str | Path | None) -> None:
        self._transport = transport or AsyncArrayTransport(ca)

    @staticmethod
    def drive(work: Coroutine[Any, Any, T]) -> Coroutine[Any, Any, T]:
        return work

    @staticmethod
    def spawn(work: Coroutine[Any, Any, None]) -> object:
        return asyncio.create_task(work)

    @staticmethod
    async def wait(future: Future[T], timeout: float | None = None) -> T:
        return await asyncio.wait_for(asyncio.shield(asyncio.wrap_future(future)), timeout)

    async def send(self, requests: Sequence[HttpRequest]) -> list[SendResult]:
        if len(requests) == 1:
            return [await self._send(requests[0])]
        return await asyncio.gather(*map(self._send, requests))

    async def _send(self, request: HttpRequest) -> SendResult:
        if request.should_abandon is None:
            return await self._exchange(request)
        try:
            async with asyncio.timeout(None) as limit:
                watch = asyncio.create_task(_expire_when(request.should_abandon, limit))
                try:
                    return await self._exchange(request)
                finally:
                    watch.cancel()
        except TimeoutError:
            return httpx.ReadTimeout("timed out")

    async def _exchange(self, request: HttpRequest) -> SendResult:
        try:
            if isinstance(self._transport, AsyncArrayTransport):
                return await self._transport.exchange(request)
            response = await self._transport.handle_async_request(request.to_httpx())
            async with aclosing(response):
                return HttpResponse.from_httpx(response, await response.aread())
        except httpx.TransportError as error:
            return error

    async def sleep(self, seconds: float) -> None:
        await asyncio.sleep(seconds)

    async def close(self) -> None:
        await self._transport.aclose()


async def _expire_when(
    should_abandon: Callable[[], Coroutine[Any, Any, bool]], limit: asyncio.Timeout
) -> None:
    while True:
        await asyncio.sleep(WATCH_SECONDS)
        if await should_abandon():
            limit.reschedule(0)
            return
